"""Dialogue with workers and large results, set against the features that were there before them."""

import json

import pytest
from dialogue_kit import Crew, Held, ask, message
from helpers import collect, echo
from pydantic import BaseModel

from callboard import Agent, Context, LimitReached, Limits, Worker, tool
from callboard.testing import assign, call

LOG = "PRIVATE " * 80_000 + "needle 7 " + "PRIVATE " * 80_000
FIND = call("read_result", id="result-1", find="needle")


def kept_in(store):
    return b"".join(file.read_bytes() for file in store.parent.glob("store.db*"))


def members():
    return Agent("lead", workers=[Worker("coder", supervise=True)]), Agent("coder")


def dialogue(request):
    step = len(request.texts("call"))
    if request.agent == "coder":
        return echo(request) or ask(f"PRIVATE question of {request.seen[0].text}")
    return [assign("coder", "fix"), message("coder-1", request.seen[0].text), echo(request)][step]


async def test_each_item_of_a_batch_has_its_own_dialogue(start):
    runtime = await start(*members(), play=dialogue)
    outcomes = await collect(runtime.map(["one", "two"], name="rows"))
    assert {one.index: one.reply.text for one in outcomes} == {
        0: "coder-1 answered: one",
        1: "coder-1 answered: two",
    }


async def test_a_dialogue_is_exported_and_purged(start, store):
    runtime = await start(*members(), play=dialogue)
    await (chat := runtime.conversation(owner="ann")).send("go")
    first, second = json.loads(json.dumps(await chat.export()))["assignments"]
    assert (first["result"], second["follows"], second["task"]) == (
        "PRIVATE question of go",
        first["id"],
        "go",
    )
    await runtime.purge(owner="ann")
    assert b"PRIVATE" not in kept_in(store)


async def test_a_large_result_that_was_approved_is_read_after_a_limit_and_a_retry(start):
    ran = []
    dump = tool(lambda: ran.append(1) or LOG, name="dump", approval=True)
    crew = Crew(desk=[call("dump"), FIND])
    chat = (await start(Agent("desk", tools=[dump]), play=crew, limits=Limits(model_calls=2))).conversation()
    (approval,) = (await chat.send("go")).approvals
    with pytest.raises(LimitReached):
        await chat.decide(approval.id, approve=True)
    assert "needle 7" in (await chat.retry()).text and ran == [1]


async def test_a_large_result_outlives_a_cancel_is_exported_whole_and_is_purged(start, store):
    crew = Crew(desk=[call("dump"), held := Held("never"), FIND])
    runtime = await start(Agent("desk", tools=[tool(lambda: LOG, name="dump")]), play=crew)
    await (chat := runtime.conversation(owner="ann")).post("go")
    await held.asked()
    await chat.cancel()
    held.release()
    assert "needle 7" in (await chat.send("again")).text
    assert sum(one.get("text") == LOG for one in (await chat.export())["events"]) == 1
    await runtime.purge(owner="ann")
    assert b"PRIVATE" not in kept_in(store)


async def test_each_item_of_a_batch_reads_its_own_large_result(start):
    def dump(word: str) -> str:
        return LOG.replace("7", word)

    def play(request):
        return [call("dump", word=request.seen[0].text), FIND, echo(request)][len(request.texts("call"))]

    runtime = await start(Agent("desk", tools=[dump]), play=play)
    outcomes = await collect(runtime.map(["0", "1"], name="rows"))
    assert [f"needle {one.index}" in one.reply.text for one in outcomes] == [True, True]


class Order(BaseModel):
    number: int


async def test_a_workers_tools_keep_its_typed_input_through_an_answer_and_a_follow_up(start):
    seen = []

    def refund(ctx: Context) -> None:
        seen.append(ctx.input)

    crew = Crew(
        lead=[
            call("assign_to_clerk", number=7),
            message("clerk-1", "Yes."),
            message("clerk-1", "Once more."),
        ],
        clerk=[ask("All of it?"), call("refund"), "done", call("refund"), "done"],
    )
    lead = Agent("lead", workers=[Worker("clerk", input=Order, supervise=True)])
    await (await start(lead, Agent("clerk", tools=[refund]), play=crew)).conversation().send("go")
    assert seen == [{"number": 7}] * 2
