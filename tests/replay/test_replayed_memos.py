"""What tools and toolkits wrote to `ctx.memo` is there again for the code that a replay runs."""

import pytest

from callboard import Agent, Context, Toolkit, tool
from callboard.testing import call


@tool(when=lambda ctx: "signed in" in ctx.memo)
def refund() -> str:
    return "refunded"


def play(request):
    if "refund" in request.tools:
        return "Done." if request.results and request.last.name == "refund" else call("refund")
    return "I cannot." if request.results or "sign_in" not in request.tools else call("sign_in")


@pytest.mark.parametrize("kind", ["plain", "with data", "deferred"])
async def test_a_condition_sees_what_a_tool_noted(start, replayed, kind):
    @tool(deferred=kind == "deferred")
    def sign_in(ctx: Context) -> str:
        ctx.memo["signed in"] = "yes"
        if kind == "with data":
            ctx.data["user"] = "ann"
        return "ok"

    desk = Agent("desk", tools=[sign_in, refund])
    chat = (await start(desk, play=play)).conversation("c")
    turn = await chat.post("Refund me")
    for pending in (await chat.wait(turn)).pending:
        await chat.resolve(pending.id, "ok")
    assert (await chat.wait(turn)).text == "Done."
    await replayed(desk)


@pytest.mark.parametrize("note", ["Ann is signed in.", None])
async def test_a_condition_sees_what_a_toolkit_noted_at_the_opening(start, replayed, note):
    visitors = ["ann"]

    class Door(Toolkit):
        async def opening(self, ctx):
            if visitors:
                ctx.memo["signed in"] = visitors.pop()
            return note

    desk = Agent("desk", tools=[Door(), refund])
    assert (await (await start(desk, play=play)).conversation("c").send("Refund me")).text == "Done."
    await replayed(desk)
