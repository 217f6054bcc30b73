"""Tools that are methods of a module's instances, called by a workflow."""

import threading

import pytest

from callboard import TurnFailed, tool, workflow


class Bank:
    def __init__(self, name, lock=None):
        self.name, self.lock = name, lock

    @tool
    def pay(self) -> str:
        return f"{self.name} paid"


live, sandbox = Bank("live", threading.Lock()), Bank("sandbox", threading.Lock())
first, second = Bank("first"), Bank("second")


@workflow(
    tools=[
        live.pay,
        tool(sandbox.pay, name="try_out"),
        tool(first.pay, name="pay_first"),
        tool(second.pay, name="pay_second"),
    ]
)
async def settle(ctx, which):
    return await ctx.call({"live": live.pay, "sandbox": sandbox.pay, "second": second.pay}.get(which, which))


@pytest.mark.parametrize("address", ["inline", None])
async def test_a_method_never_runs_on_another_instance(start, address):
    chat = (await start(settle, address=address)).conversation()
    answers = [(await chat.send(which)).text for which in ("live", "sandbox", "pay_second")]
    assert answers == ["live paid", "sandbox paid", "second paid"]
    if address:
        assert (await chat.send("second")).text == "second paid"
    else:  # This instance was copied, so the module's own is another.
        with pytest.raises(TurnFailed, match=r"several instances\. Call one by name"):
            await chat.send("second")
