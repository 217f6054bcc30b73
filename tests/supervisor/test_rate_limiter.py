"""Giving way to live conversations, slowing down together, and whose time a queue takes."""

import asyncio
import copy
import time

import pytest
from helpers import collect, until

from callboard import Agent, LimitReached, Limits, Retries, TurnFailed, Worker
from callboard.messages.slot_frames import (
    AcquireSlot,
    GrantSlot,
    ReleaseSlot,
    SlotsDeclared,
    Throttle,
    Throttled,
)
from callboard.supervisor import rate_limiter
from callboard.supervisor.quotas import Quotas
from callboard.supervisor.rate_limiter import RateLimiter
from callboard.testing import Answer, assign, faults, transfer

both_hosts = pytest.mark.parametrize("address", ["inline", None])


class Replica:
    """One end of a link to a limiter whose clock the test turns."""

    def __init__(self, monkeypatch, earlier=()):
        self.id, self.alive = "replica", {"replica", "other"}
        self.granted, self.notices, self.now = [], [], 0.0
        quotas = Quotas(None, self.time)
        self.limiter = RateLimiter({self.id: self}, quotas, earlier=earlier, is_alive=self.alive.__contains__)
        monkeypatch.setattr(self.limiter, "_loop", self)

    def linked_as(self, id):
        """Another link to the same limiter."""
        link = copy.copy(self)
        link.id = id
        return link

    def declare(self, *slots):
        self.ask(*slots, held=True, max_concurrent=2)
        self.limiter.receive(self, SlotsDeclared())

    def time(self):
        return self.now

    def call_at(self, *_):
        return None

    def send(self, frame):
        (self.granted if isinstance(frame, GrantSlot) else self.notices).append(getattr(frame, "slot", frame))

    def ask(self, *slots, **limits):
        for slot in slots:
            self.limiter.receive(
                self,
                AcquireSlot(slot=slot, endpoint="e", rank="batch" if slot[0] == "b" else "live", **limits),
            )

    def release(self, slot="", *, at=None, **how):
        self.now = self.now if at is None else at
        self.limiter.receive(self, ReleaseSlot(slot=slot, endpoint="e", **how))


@pytest.fixture
async def replica(monkeypatch):
    return Replica(monkeypatch)


async def test_a_live_call_takes_the_next_slot_and_one_then_stays_free(replica):
    replica.ask("b1", "b2", "b3", "b4", "live1", max_concurrent=2)
    assert replica.granted == ["b1", "b2"]
    replica.release("b1")
    replica.release("live1")
    assert replica.granted == ["b1", "b2", "live1"]
    replica.ask("live2", max_concurrent=2)
    replica.release("b2")
    assert replica.granted[3:] == ["live2", "b3"]


async def test_of_many_slots_a_share_is_free_from_the_start(replica):
    replica.ask(*(f"b{n}" for n in range(30)), "live1", "live2", "live3", max_concurrent=20)
    assert replica.granted[17:] == ["b17", "live1", "live2"]


async def test_a_batch_spreads_over_the_minute_and_leaves_a_share(replica):
    replica.now = 100
    replica.ask(*(f"b{n}" for n in range(30)), requests_per_minute=10)
    for tenth in range(1000, 1599):
        replica.release(at=tenth / 10)
    assert len(replica.granted) == 9
    replica.ask("live", requests_per_minute=10)
    assert replica.granted[-1] == "live"


async def test_after_429_the_window_is_what_the_server_took_and_later_grows(replica):
    replica.release(at=1, throttle=Throttle(first_wait=0.5, longest_wait=60, retry_after=2))
    assert replica.notices == [Throttled(endpoint="e", is_on=True)]
    replica.ask("taken1", "taken2", held=True)
    replica.ask(*(f"live{n}" for n in range(9)))
    replica.release("taken1", succeeded=True)
    replica.release("taken2", at=2.9, succeeded=True)
    assert replica.granted == []
    replica.release(at=3)
    assert len(replica.granted) == 2
    replica.release("live0", at=9, succeeded=True)
    assert len(replica.granted) == 4
    replica.release(at=64)
    assert len(replica.granted) == 9 and replica.notices[1:] == [Throttled(endpoint="e", is_on=False)]


async def test_a_batchs_429_pauses_no_live_call(replica):
    replica.release(at=1, throttle=Throttle(first_wait=5, longest_wait=60, gives_way=True))
    replica.ask("b1", "live")
    assert replica.granted == ["live"]


async def test_slots_count_until_a_new_link_has_declared_which_are_held(replica):
    (old := replica.linked_as("other")).ask("kept", "ended", max_concurrent=2)
    replica.limiter.leave(old)
    replica.limiter.join(new := replica.linked_as("other"))
    replica.ask("live1", "live2", max_concurrent=2)
    replica.now = 1_000
    replica.limiter.forget_dead_replicas()
    replica.release()
    assert replica.granted == ["kept", "ended"]
    new.declare("kept")
    assert replica.granted[2:] == ["live1"]


async def test_a_dead_replicas_slots_are_free(replica):
    (other := replica.linked_as("other")).ask("lost", max_concurrent=1)
    replica.ask("live", max_concurrent=1)
    replica.limiter.leave(other)
    replica.alive.remove("other")
    replica.limiter.forget_dead_replicas()
    assert replica.granted == ["lost", "live"]


@pytest.mark.parametrize(("is_dead", "granted"), [(False, ["live1"]), (True, ["live1", "live2"])])
async def test_a_restarted_shard_waits_to_hear_of_every_replicas_slots(monkeypatch, is_dead, granted):
    replica = Replica(monkeypatch, earlier=["replica", "other"])
    replica.declare()
    replica.ask("live1", "live2", max_concurrent=2)
    replica.limiter.forget_dead_replicas()
    assert replica.granted == []
    if is_dead:
        replica.alive.remove("other")
        replica.limiter.forget_dead_replicas()
    else:
        replica.linked_as("other").declare("kept")
    assert replica.granted == granted


@both_hosts
async def test_a_person_is_answered_while_a_batch_fills_the_limit(start, emulator, address):
    def play(request):
        return faults.hang() if request.last.text.startswith("row") else "Hello."

    runtime = await start(Agent("clerk"), play=play, model=emulator.model(max_concurrent=4), address=address)
    chat = runtime.conversation()
    await chat.send("Hi")
    batch = asyncio.create_task(collect(runtime.map([f"row {n}" for n in range(20)], name="n")))
    await until(lambda: len(emulator.requests) == 4)
    assert (await chat.send("Hi again")).text == "Hello." and len(emulator.requests) == 5
    batch.cancel()


@both_hosts
@pytest.mark.slow
async def test_rows_do_not_fail_at_a_server_that_takes_few_at_once(start, emulator, address):
    inside = 0

    async def play(request):
        nonlocal inside
        if inside >= 3:
            return faults.rate_limit()
        inside += 1
        await asyncio.sleep(0.02)
        inside -= 1
        return "Done."

    model = emulator.model(retries=Retries(attempts=1, first_wait=0.05))
    runtime = await start(Agent("clerk", replicas=2), play=play, model=model, address=address)
    outcomes = await collect(runtime.map([f"row {n}" for n in range(80)], name="n", concurrency=30))
    assert [one.error for one in outcomes] == [None] * 80
    assert 80 < len(emulator.requests) < 200


async def test_another_agent_sits_out_the_pause_too(start, emulator):
    times = {}

    def play(request):
        if request.agent not in times:
            times[request.agent] = time.monotonic()
            return faults.rate_limit(retry_after=1) if request.agent == "lead" else "Done."
        return "Done."

    lead = Agent("lead", handoffs=["other"])
    runtime = await start(
        lead, Agent("other"), play=lambda _: transfer("other") if len(emulator.requests) == 1 else "Hi."
    )
    chat = runtime.conversation()
    await chat.send("Go to the other")
    emulator.play = play
    await runtime.conversation().post("Meet the limit")
    await until(lambda: times)
    await asyncio.sleep(0.3)
    await chat.send("And you?")
    assert times["other"] - times["lead"] >= 1


async def test_a_server_that_never_relents_stops_the_batch(start, monkeypatch):
    monkeypatch.setattr(rate_limiter, "HOPELESS_SECONDS", 0.2)
    runtime = await start(Agent("clerk"), play=lambda _: faults.rate_limit())
    with pytest.raises(TurnFailed, match="nothing but 429"):
        await collect(runtime.map(["a", "b"], name="n"))


@both_hosts
@pytest.mark.slow
async def test_time_in_the_queue_is_not_the_turns(start, emulator, address):
    model = emulator.model(max_concurrent=2)
    runtime = await start(Agent("clerk"), model=model, limits=Limits(seconds=2.5), address=address)
    await runtime.ready()
    emulator.play = lambda request: Answer("Done.", delay=0.25)
    replies = await asyncio.gather(*(runtime.conversation().send("Go") for _ in range(30)))
    assert {reply.text for reply in replies} == {"Done."}


@pytest.mark.slow
async def test_time_in_the_queue_is_not_a_workers_and_time_after_it_is(start, emulator):
    def play(request):
        if request.agent == "worker":
            return faults.hang() if "stuck" in request.last.text else Answer("Done.", delay=0.3)
        return "All." if request.results else [assign("worker", task) for task in [*"abcdefg", "stuck"]]

    worker = Agent("worker", model=emulator.model("small", max_concurrent=1))
    runtime = await start(Agent("lead", workers=[Worker("worker", timeout=1.2)]), worker, play=play)
    chat = runtime.conversation()
    await chat.send("Go")
    assert [one.status for one in await chat.assignments()] == ["done"] * 7 + ["failed"]


async def test_a_turns_time_runs_again_after_the_queue(start, emulator):
    model = emulator.model(max_concurrent=1)
    runtime = await start(
        Agent("clerk"), play=lambda _: faults.hang(), model=model, limits=Limits(seconds=0.5)
    )
    turns = (runtime.conversation().send("Go") for _ in range(2))
    assert [type(one) for one in await asyncio.gather(*turns, return_exceptions=True)] == [LimitReached] * 2
    assert len(emulator.requests) == 2
