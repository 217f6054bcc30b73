"""A worker that was cut off while it waited is cut off there again."""

import asyncio
from contextlib import suppress

import pytest
from helpers import until

from callboard import Agent, Person, Worker, tool, workflow
from callboard.journal.records import Saved
from callboard.messages.steps import Slept
from callboard.runtime.reading.stored_sessions import stored_records
from callboard.testing import assign, call

pytestmark = pytest.mark.slow


@tool(approval=True)
def pay() -> str:
    return "paid"


@tool(deferred=True)
def order() -> str:
    return "order-1"


@workflow(name="clerk", workers=["digger"])
async def delegating(ctx, text: str) -> str:
    return str(await asyncio.gather(*(ctx.assign("digger", one) for one in "ab"), return_exceptions=True))


@workflow(name="clerk", workers=["runner"])
async def sleeping(ctx, text: str) -> str:
    await ctx.sleep(0.01)
    await ctx.assign("runner", "run")
    await ctx.sleep(3_600)
    return "woke"


@workflow(name="clerk", tools=[pay, order], workers=["runner"])
async def impatient(ctx, text: str) -> str:
    with suppress(TimeoutError):
        await asyncio.wait_for(ctx.call(order), 0.2)
    await ctx.assign("runner", "run")
    return await ctx.call(pay)


CLERKS = {
    "an approval": [Agent("clerk", tools=[pay])],
    "a webhook": [Agent("clerk", tools=[order])],
    "a person's own answer": [Person("clerk")],
    "a person": [Agent("clerk", workers=["ann"]), Person("ann")],
    "a worker": [Agent("clerk", workers=["digger"]), Agent("digger")],
    "a worker's worker": [
        Agent("clerk", workers=["middle"]),
        Agent("middle", workers=["digger"]),
        Agent("digger"),
    ],
    "a worker's approval": [Agent("clerk", workers=["payer"]), Agent("payer", tools=[pay])],
    "a workflow's workers": [delegating, Agent("digger")],
    "an approval after giving up on a webhook": [impatient, Agent("runner")],
    "a timer": [sleeping, Agent("runner")],
}
CASES = [(what, "cancel") for what in CLERKS]
CASES += [(what, "timeout") for what in ("a worker", "a worker's worker", "a workflow's workers")]
CASES += [("a worker", "timeout and retry"), ("a worker", "timeout in the background")]
CASES += [("an approval", "cancel in the background"), ("a worker", "cancel in the background")]


@pytest.mark.parametrize(("what", "how"), CASES)
async def test_a_worker_that_waited_for(start, emulator, replayed, what, how):
    stuck, is_replay = [], []

    async def play(request):
        if request.agent == "lead":
            if request.last.text == "go":
                return assign("clerk", "work")
            return next((word for word in ("timed out", "cancelled") if word in request.last.text), "fine")
        if request.agent == "digger" and not (is_replay or ("retry" in how and stuck)):
            stuck.append(True)
            await until(lambda: is_replay)
        return call_of(request) if request.tools and not request.results else "done"

    def call_of(request):
        name = next(iter(request.tools))
        return assign(name.removeprefix("assign_to_"), "work") if "assign" in name else call(name)

    async def is_waiting():
        summary = await chat.summary()
        if what == "a timer":
            return await slept(chat) == 2
        return stuck or summary.approvals or (summary.pending and "giving up" not in what)

    async def has_reported():
        return len(await chat.transcript()) == 2 + edge.background

    timeout = 1 if "timeout" in how else None
    edge = Worker("clerk", timeout=timeout, retries=int("retry" in how), background="background" in how)
    members = Agent("lead", workers=[edge]), *CLERKS[what]
    chat = (await start(*members, play=play)).conversation()
    await chat.post("go")
    await until(is_waiting)
    if "cancel" in how:
        await chat.cancel(assignment=(await chat.assignments())[0].id)
    await until(has_reported)
    await chat.wait()
    is_replay.append(True)
    before = callers(emulator)
    emulator.requests.clear()
    (played,) = await replayed(*members)
    if how != "cancel in the background":  # Nobody saw what such work did, so it is not played.
        assert callers(emulator) == before
    ending = "fine" if "retry" in how else "timed out" if timeout else "cancelled"
    assert (played.turns[-1].before, played.turns[-1].after) == (ending, ending)


def callers(emulator):
    """Without the one whose call was cut, which a replay does not make."""
    return sorted(one.agent for one in emulator.requests if one.agent != "digger")


async def slept(chat):
    steps = (record for record in await stored_records(chat) if isinstance(record, Saved))
    return sum(isinstance(report, Slept) for step in steps for report in step.progress.reports)
