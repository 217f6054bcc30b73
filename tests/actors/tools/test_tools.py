import asyncio
import sys
import threading
import time

import pytest
from helpers import collect, echo, until
from pydantic import BaseModel, model_serializer

from callboard import Agent, Context, Runtime, Team, tool
from callboard.testing import Call, call, script


async def result_of(start, function, made=None):
    runtime = await start(Agent("a", tools=[function]), play=script(a=[made or call("act"), echo]))
    return (await runtime.conversation().send("go")).text


class Receipt(BaseModel):
    cents: int


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("as is", "as is"),
        (None, "Done."),
        ([Receipt(cents=5)], '[{"cents":5}]'),
        ("a\ud800\0", "a\ufffd\0"),
        (1j.__class__, "<class 'complex'>"),
    ],
)
async def test_any_result_reaches_the_model_as_text(start, value, text):
    assert (await result_of(start, tool(lambda: value, name="act"))).strip('"') == text


async def test_an_exception_goes_to_the_model_and_to_the_log_with_its_traceback(start, caplog):
    def act():
        raise KeyError("order 7")

    assert await result_of(start, act) == "Error: KeyError: 'order 7'"
    assert 'raise KeyError("order 7")' in caplog.text


async def test_a_tool_that_exits_or_stops_an_iteration_is_an_error_like_any_other(start):
    async def leave():
        sys.exit(3)

    assert "SystemExit" in await result_of(start, tool(leave, name="act"))
    assert "SystemExit" in await result_of(start, tool(lambda: sys.exit(3), name="act"))
    assert "StopIteration" in await result_of(start, tool(lambda: next(iter(())), name="act"))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ('{"cents": "many"}', "cents: Input should be a valid integer"),
        ("{}", "cents: Field required"),
        ('{"cents": 1, "extra": 2}', "extra: Extra inputs"),
        ('{"cents": ', "Invalid JSON"),
        ("[" * 5000, "Invalid JSON"),
        ('{"cents": ' + "[" * 600 + "]" * 600 + "}", "Invalid JSON"),
        ('{"cents": "\\ud800"}', "Invalid JSON"),
    ],
    ids=range(7),
)
async def test_bad_arguments_go_back_to_the_model(start, arguments, complaint):
    def act(cents: int):
        raise AssertionError

    assert complaint in await result_of(start, act, Call("act", arguments))


async def test_a_result_past_the_limit_is_refused(start):
    too_large = tool(lambda: "x" * (50 * 2**20 + 1), name="act")
    assert "the limit is 52,428,800" in await result_of(start, too_large)


async def test_sync_tools_that_block_hold_up_no_other_conversation(start):
    everyone = threading.Barrier(50)
    meet = tool(lambda: everyone.wait(60) >= 0, name="meet")
    runtime = await start(Agent("a", tools=[meet]), play=lambda request: echo(request) or call("meet"))
    replies = await asyncio.gather(*(runtime.conversation().send("go") for _ in range(50)))
    assert {reply.text for reply in replies} == {"true"}


async def test_after_a_timeout_the_models_identical_call_gets_the_same_key(start):
    keys = []

    @tool(timeout=0.05)
    async def pay(ctx: Context, order: str, cents: int):
        keys.append(ctx.key)
        if len(keys) == 1:
            await asyncio.Future()

    same, reordered = call("pay", order="7", cents=5), Call("pay", '{ "cents":5, "order":"7" }')
    play = script(a=[same, call("pay", order="8", cents=5), reordered, same, "done"])
    events = await collect((await start(Agent("a", tools=[pay]), play=play)).conversation().stream("go"))
    assert [event.outcome for event in events if event.type == "tool_result"] == ["unknown", "ok", "ok", "ok"]
    assert keys[0] == keys[2]
    assert len(set(keys)) == 3


async def test_closing_a_runtime_lets_a_running_tool_finish_and_the_next_runtime_ends_the_turn(
    emulator, store
):
    runs = []

    async def pay():
        runs.append("began")
        await asyncio.sleep(0.2)
        return "paid"

    emulator.play = lambda request: echo(request) or call("pay")
    team = Team(Agent("a", tools=[pay]), model=emulator.model())
    async with Runtime(team, address="inline", store=store) as runtime:
        await runtime.conversation("c").post("go")
        await until(lambda: runs)
    async with Runtime(team, address="inline", store=store) as runtime:
        assert (await runtime.conversation("c").wait()).text == "paid"
    assert runs == ["began"]


async def test_an_async_tool_that_blocks_is_named_once_and_those_that_wait_are_not(start, caplog):
    async def blocks():
        for _ in range(2):
            await asyncio.sleep(0)
            time.sleep(0.25)

    async def awaits():
        await asyncio.sleep(0.3)

    def on_a_thread():
        time.sleep(0.3)

    play = script(a=[[call("blocks"), call("awaits"), call("on_a_thread")], echo])
    runtime = await start(Agent("a", tools=[blocks, awaits, on_a_thread]), play=play)
    assert (await runtime.conversation().send("go")).text == "Done. | Done. | Done."
    (warning,) = caplog.messages
    assert warning.startswith("The async tool 'blocks' of agent 'a' blocked the event loop")


async def test_anthropic_is_told_which_results_are_failures(start, emulator):
    def pay(cents: int):
        return 100 // cents

    calls = [call("pay", cents=5), call("pay", cents=0), call("pay", cents="many"), call("missing")]
    runtime = await start(Agent("a", tools=[pay]), play=script(a=[calls, "No."]), mode={"api": "messages"})
    await runtime.conversation().send("Pay")
    blocks = emulator.requests[-1].body["messages"][-1]["content"]
    assert [block.get("is_error", False) for block in blocks] == [False, True, True, True]


@pytest.mark.slow
async def test_a_result_of_millions_of_rows_is_refused_before_any_is_converted(start):
    converted = []

    class Row(BaseModel):
        @model_serializer
        def count(self):
            converted.append(self)
            return {"state": "sent"}

    def returning(rows):
        return tool(lambda: rows, name="act")

    assert await result_of(start, returning([Row()])) == '[{"state":"sent"}]'
    assert converted
    converted.clear()
    for rows, limit in (
        ([Row()] * 5_000_001, "5,000,000 items"),
        ({"rows": [Row(), *[{"id": 7, "state": "sent" * 10}] * 1_500_000]}, "52,428,800 characters"),
    ):
        assert f"more than {limit}" in await result_of(start, returning(rows)) and converted == []
