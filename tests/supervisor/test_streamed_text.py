"""Text on its way from a model to those who listen, and to nobody else."""

import asyncio
import gc

import pytest
from helpers import collect, until

from callboard import Agent
from callboard.actors.channel import Channel
from callboard.models.transport import pacing
from callboard.supervisor.subscribers import Subscribers
from callboard.testing import Answer, call, faults, transfer

STORY = " ".join(f"word{number}" for number in range(40))


@pytest.fixture
def relayed(monkeypatch):
    """The deltas that reach a supervisor."""
    deltas, relay = [], Subscribers.relay

    def noted(self, state, job, text, replica):
        deltas.append(text.delta)
        relay(self, state, job, text, replica)

    monkeypatch.setattr(Subscribers, "relay", noted)
    return deltas


@pytest.fixture
def written(monkeypatch):
    """The deltas that a replica has read from its model."""
    deltas, text = [], Channel.text
    monkeypatch.setattr(Channel, "text", lambda self, delta: (deltas.append(delta), text(self, delta)))
    return deltas


def subscribers(runtime):
    return runtime._open.manager.shards[0].handle._actor._supervisor.subscribers


async def test_text_that_nobody_hears_stays_with_the_agent(start, relayed, written):
    runtime = await start(Agent("bard"), play=lambda _: Answer(STORY, chunk_delay=0.02))
    assert (await runtime.conversation().send("Tell")).text == STORY
    assert "".join(written) == STORY and len("".join(relayed)) < len(STORY) / 2
    assert not subscribers(runtime)._muted


async def test_each_late_listener_gets_the_text_so_far_while_the_model_is_silent(start, relayed, written):
    runtime = await start(
        Agent("bard"), play=lambda _: faults.hang(Answer(STORY, chunk_delay=0.02), after=None)
    )
    chat = runtime.conversation()
    await chat.post("Tell")
    await until(lambda: "".join(written) == STORY)
    assert "".join(relayed) != STORY
    for _ in range(2):
        heard = ""
        async for event in chat.events():
            if (heard := heard + (event.delta or "")) == STORY:
                break
    await chat.cancel()
    assert not subscribers(runtime)._muted


async def test_whoever_steers_a_turn_that_nobody_heard_gets_its_text(start):
    async def pause() -> None:
        await until(
            lambda: any(one.after is not None for one in subscribers(runtime)._subscribers.get(chat.id, ()))
        )

    answers = iter([Answer("Well.", calls=[call("pause")]), faults.hang(Answer(STORY), after=None)])
    runtime = await start(Agent("bard", tools=[pause]), play=lambda _: next(answers))
    chat, heard = runtime.conversation(), ""
    await chat.post("Tell")
    await until(lambda: subscribers(runtime)._muted)
    async for event in chat.stream("Louder", when_busy="steer"):
        if (heard := heard + (event.delta or "")).endswith("word39"):
            break
    assert heard.removeprefix("Well.") == STORY
    await chat.cancel()


async def test_a_late_listener_hears_nothing_of_an_attempt_that_broke_off(start, written):
    answers = iter(
        [
            faults.drop(Answer(STORY, chunk_delay=0.01), after=None),
            faults.hang(Answer("Second try."), after=None),
        ]
    )
    runtime = await start(Agent("bard"), play=lambda _: next(answers))
    chat, heard = runtime.conversation(), ""
    await chat.post("Tell")
    await until(lambda: "".join(written).endswith("Second try."))
    async for event in chat.events():
        if (heard := heard + (event.delta or "")).endswith("try."):
            break
    assert heard == "Second try."
    await chat.cancel()


@pytest.mark.parametrize(("streams", "is_paced"), [(1, False), (8, True)])
async def test_many_streams_are_read_together_but_no_first_text_waits(
    start, mode, monkeypatch, streams, is_paced
):
    ticks = []
    monkeypatch.setattr(
        pacing.ReadPacer,
        "_resume",
        lambda pacer, resume=pacing.ReadPacer._resume: ticks.append(lambda: resume(pacer)),
    )
    runtime = await start(Agent("bard"), play=lambda _: Answer(STORY, delay=0.2, chunk_delay=0.01), mode=mode)
    turns = [runtime.conversation().stream("Tell") for _ in range(streams)]

    async def first_text(events):
        async for event in events:
            if event.delta:
                return event.delta
        raise AssertionError("no text came")

    firsts = await asyncio.gather(*map(first_text, turns))  # No tick has been let through yet.
    rests = asyncio.gather(*map(collect, turns))
    await until(lambda: ticks or rests.done())
    assert bool(ticks) == is_paced
    monkeypatch.undo()
    for tick in ticks:
        tick()
    for first, rest in zip(firsts, await rests, strict=True):
        assert first + "".join(event.delta or "" for event in rest) == STORY


async def test_a_turn_leaves_nothing_that_only_the_garbage_collector_can_free(start, mode):
    """Its prompt and attachments would stay in memory until then, and collecting stalls the loop."""

    def look_up() -> str:
        return "Found."

    def play(request):
        return transfer("bard") if request.agent == "desk" else STORY if request.results else call("look_up")

    runtime = await start(
        Agent("desk", handoffs=["bard"]), Agent("bard", tools=[look_up]), play=play, mode=mode
    )
    await runtime.conversation().send("Tell")
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        await collect(runtime.conversation().stream("Tell"))
        gc.collect()
        modules = {type(one).__module__ for one in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not {name for name in modules if name.startswith("callboard.") and ".testing." not in name}
