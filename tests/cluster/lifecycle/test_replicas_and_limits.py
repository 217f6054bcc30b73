"""The manager and the endpoint limits, with the actors in this process."""

import asyncio
import threading
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from helpers import restart_supervisors, until

from callboard import Agent, Busy, ClusterError, Context, NotFound, Supervision, TeamError
from callboard.actors.drivers import rate_limit_client
from callboard.cluster.hosts import Unreachable
from callboard.cluster.inline import InlineHost
from callboard.cluster.lifecycle import managed_actor, scaling
from callboard.cluster.lifecycle.processes import AgentProcess
from callboard.cluster.lifecycle.scaling import Demand
from callboard.supervisor import rate_limiter
from callboard.supervisor.dispatch import ABSENT_SECONDS
from callboard.testing import assign, call, transfer


class Till:
    """A tool that says which replica ran it, once the gate is open."""

    def __init__(self):
        self.gate, self.runs = asyncio.Event(), []

    def agent(self, **options):
        numbers = iter(range(100))

        async def serve(ctx: Context) -> str:
            self.runs.append(ctx.resources["replica"])
            await self.gate.wait()
            return f"replica {ctx.resources['replica']}"

        return Agent("clerk", tools=[serve], resources={"replica": lambda: next(numbers)}, **options)


def serve(request):
    return request.last.text if request.results else call("serve")


async def states(runtime):
    return [actor.state for actor in (await runtime.status()).actors if actor.role == "agent"]


async def has(runtime, *wanted):
    return await states(runtime) == list(wanted)


async def linked(runtime):
    """A replica serves a moment before its links are up, and until then the others get its share."""
    await runtime.ready()
    manager = runtime._open.manager
    dispatchers = [shard.handle._actor._supervisor.dispatcher for shard in manager.shards]
    await until(lambda: all(len(one.peers) == len(manager.pool.replicas) for one in dispatchers))


async def test_session_stays_on_its_replica_and_moves_with_its_history(start, emulator):
    till = Till()
    till.gate.set()
    runtime = await start(till.agent(replicas=3), play=serve)
    await linked(runtime)
    chats = [runtime.conversation() for _ in range(6)]
    homes = [(await chat.send("one")).text for chat in chats]
    assert sorted(Counter(homes).values()) == [2, 2, 2]
    assert [(await chat.send("two")).text for chat in reversed(chats)] == homes[::-1]

    await runtime.scale("clerk", 1)
    for chat, home in zip(chats, homes, strict=True):
        assert (await chat.send("three")).text == "replica 0"
        assert emulator.requests[-1].texts("result") == [home, home, "replica 0"]


async def test_drain_waits_for_running_tools_even_if_its_caller_leaves(start):
    till = Till()
    runtime = await start(till.agent(replicas=2), play=serve)
    await linked(runtime)
    turns = [asyncio.create_task(runtime.conversation().send("go")) for _ in range(2)]
    await until(lambda: len(till.runs) == 2)
    assert sorted(till.runs) == [0, 1]
    shrinking = asyncio.create_task(runtime.scale("clerk", 1))
    await until(lambda: has(runtime, "serving", "draining"))
    turns += [asyncio.create_task(runtime.conversation().send("go")) for _ in range(2)]
    await until(lambda: len(till.runs) == 4)
    assert shrinking.cancel()

    till.gate.set()
    assert sorted([(await turn).text for turn in turns]) == ["replica 0"] * 3 + ["replica 1"]
    await until(lambda: has(runtime, "serving"))


async def test_a_draining_replica_does_not_count_against_the_room_for_a_new_one(start, monkeypatch):
    def spawn(host, name, kind, placement, replicas=1, spawn=InlineHost.spawn, **options):
        if replicas > 2:
            raise ClusterError("There is room for 2.")
        return spawn(host, name, kind, placement)

    monkeypatch.setattr(InlineHost, "spawn", spawn)
    till = Till()
    runtime = await start(till.agent(replicas=2), play=serve)
    await linked(runtime)
    for _ in range(2):
        await runtime.conversation().post("one")
    await until(lambda: len(set(till.runs)) == 2)
    shrinking = asyncio.create_task(runtime.scale("clerk", 1))
    await until(lambda: has(runtime, "serving", "draining"))
    await runtime.scale("clerk", 2)
    with pytest.raises(ClusterError, match="room for 2"):
        await runtime.scale("clerk", 3)
    till.gate.set()
    await shrinking
    assert await states(runtime) == ["serving", "serving"]


async def test_drain_waits_for_a_replica_that_has_yet_to_find_a_restarted_supervisor(start, monkeypatch):
    monkeypatch.setattr(scaling, "STOP_GRACE_SECONDS", 0)
    till = Till()
    runtime = await start(till.agent(replicas=2), play=serve)
    await linked(runtime)
    turns = [asyncio.create_task(runtime.conversation().send("go")) for _ in range(2)]
    await until(lambda: len(till.runs) == 2)
    manager = runtime._open.manager
    shard, leaving = manager.shards[0].handle, manager.pool.replicas[1].handle._actor._actor

    async def manager_only(method, *args, call=shard.call):
        if not till.gate.is_set() and method not in ("start", "heartbeat", "set_membership"):
            raise Unreachable
        return await call(method, *args)

    monkeypatch.setattr(shard, "call", manager_only)
    await restart_supervisors(runtime)
    shrinking = asyncio.create_task(runtime.scale("clerk", 1))
    await until(lambda: has(runtime, "serving", "draining"))
    assert [actor.jobs for actor in (await runtime.status()).actors if actor.role == "agent"] == [1, 1]
    assert not leaving._replica.stopping

    till.gate.set()
    assert sorted([(await turn).text for turn in turns]) == ["replica 0", "replica 1"]
    await shrinking


async def test_drain_does_not_wait_for_a_frozen_replica(start, monkeypatch):
    runtime = await start(Agent("clerk", replicas=2), runtime={"supervision": Supervision(frozen_after=0.1)})
    await runtime.ready()
    frozen, killed = runtime._open.manager.pool.replicas[1].handle, asyncio.Event()

    async def call(*_):
        await killed.wait()
        raise Unreachable

    monkeypatch.setattr(frozen, "call", call)
    monkeypatch.setattr(frozen, "restart", killed.set)
    await frozen._actor.stop(0)  # Nothing else would end its links.
    await runtime.scale("clerk", 1)
    await until(lambda: has(runtime, "serving"))


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        (Unreachable, "died while starting, 5 times in a row. It"),
        (Unreachable("Traceback\nOSError: no room"), r"5 times in a row \(OSError: no room\)"),
        (ZeroDivisionError, "cannot be run: ZeroDiv"),
    ],
)
async def test_agent_that_never_gets_through_its_start_is_an_error(start, monkeypatch, failure, said):
    async def fail(*_):
        raise failure

    monkeypatch.setattr(AgentProcess, "start", fail)
    monkeypatch.setattr(managed_actor, "_FIRST_PAUSE", 0.01)
    # As for an agent whose every start takes long, the bound on restarts is never reached.
    with pytest.raises(ClusterError, match=said):
        await start(Agent("clerk"), runtime={"supervision": Supervision(within=0.1)})


async def test_scale_that_fails_leaves_what_was_there(start):
    licences = [1]
    runtime = await start(Agent("clerk", resources={"licence": licences.pop}), play=lambda _: "Hello.")
    with pytest.raises(TeamError, match="'licence'"):
        await runtime.scale("clerk", 3)
    with pytest.raises(NotFound, match="Did you mean 'clerk'"):
        await runtime.scale("clark", 2)
    assert await states(runtime) == ["serving"]
    assert (await runtime.conversation().send("Hi")).text == "Hello."


@pytest.fixture
def quick_to_scale(monkeypatch):
    monkeypatch.setattr("callboard.cluster.lifecycle.scaling._BURST_SECONDS", 0.1)
    monkeypatch.setattr(scaling, "HEARTBEAT_SECONDS", 0.02)
    return {"supervision": Supervision(jobs_per_replica=2, shrink_after=0.2)}


async def test_replicas_follow_the_load(start, quick_to_scale):
    till = Till()
    runtime = await start(till.agent(replicas=(1, 3)), play=serve, runtime=quick_to_scale)
    turns = [asyncio.create_task(runtime.conversation().send("go")) for _ in range(10)]
    await until(lambda: has(runtime, "serving", "serving", "serving"))
    till.gate.set()
    assert {(await turn).status for turn in turns} == {"done"}
    await until(lambda: has(runtime, "serving"))


async def test_load_gets_the_replicas_that_can_be_had(start, quick_to_scale, caplog):
    gate, licences = asyncio.Event(), [1, 2]

    async def serve_later() -> None:
        await gate.wait()

    clerk = Agent("clerk", tools=[serve_later], resources={"licence": licences.pop}, replicas=(1, 3))
    runtime = await start(
        clerk,
        play=lambda request: "Done." if request.results else call("serve_later"),
        runtime=quick_to_scale,
    )
    await asyncio.gather(*(runtime.conversation().post("go") for _ in range(10)))
    await until(lambda: "cannot have 3 replicas" in caplog.text)
    assert await states(runtime) == ["serving", "serving"]
    gate.set()


def test_demand_ignores_bursts_and_shrinks_late():
    demand, present, counts = Demand(Supervision(jobs_per_replica=10, shrink_after=5), 1, 4), 1, []
    for second, jobs in enumerate([0, 0, 99, 0, 25, 25, 25, 99, 99, 99, 0, 0, 0, 15, 0, 0, 0, 0, 0, 0]):
        counts.append(present := demand.replicas(second, jobs, present))
    assert counts == [1, 1, 1, 1, 1, 1, 3, 3, 3, 4, 4, 4, 4, 4, 4, 2, 2, 2, 2, 1]


async def test_first_turn_in_a_team_of_thirty_waits_only_for_those_it_needs(start, monkeypatch):
    monkeypatch.setattr(InlineHost, "parallel_starts", 1)
    slow = [Agent(f"slow{n}", resources={"never": asyncio.Event().wait}) for n in range(28)]
    runtime = await start(
        Agent("triage", handoffs=["last"]),
        *slow,
        Agent("last"),
        play=lambda request: transfer("last") if request.agent == "triage" else "Here.",
    )
    assert (await runtime.conversation().send("Hello")).agent == "last"
    assert Counter(await states(runtime)) == {"serving": 2, "starting": 1, "pending": 27}


class Server:
    """Plays a model that holds every request until it is told to answer."""

    def __init__(self):
        self.answer, self.inside, self.most, self._lock = threading.Event(), 0, 0, threading.Lock()

    def __call__(self, _):
        with self._lock:
            self.inside += 1
            self.most = max(self.most, self.inside)
        self.answer.wait(60)
        with self._lock:
            self.inside -= 1
        return "Done."


async def queued(runtime, number):
    return (await runtime.status()).queued == number


@pytest.mark.slow
async def test_concurrency_holds_over_replicas_shards_and_a_restart(start, emulator):
    server, model = Server(), emulator.model(max_concurrent=3)
    runtime = await start(Agent("clerk", replicas=3), play=server, model=model, runtime={"shards": 2})
    await linked(runtime)
    turns = [asyncio.create_task(runtime.conversation().send("go")) for _ in range(12)]
    await until(lambda: queued(runtime, 9))
    await restart_supervisors(runtime)
    await until(lambda: queued(runtime, 9))
    await asyncio.sleep(1.5)  # So that a slot too many would have been given.
    await until(lambda: server.inside >= 3)

    server.answer.set()
    assert {(await turn).text for turn in turns} == {"Done."}
    assert (server.most, len(emulator.requests)) == (3, 12)


async def test_a_restarted_shard_does_not_wait_for_a_replica_that_is_starting(start, emulator):
    async def connect():
        connecting.set()
        await asyncio.Event().wait()

    connecting = asyncio.Event()
    slow = Agent("slow", resources={"pool": connect}, replicas=(0, 1))
    model = emulator.model(max_concurrent=1)
    runtime = await start(
        Agent("clerk", handoffs=["slow"]), slow, play=lambda _: transfer("slow"), model=model
    )
    await runtime.conversation().post("go")
    await connecting.wait()
    emulator.play = lambda _: "Done."
    await restart_supervisors(runtime)
    assert (await asyncio.wait_for(runtime.conversation().send("go"), ABSENT_SECONDS / 2)).text == "Done."


@pytest.mark.slow
async def test_a_restarted_shard_does_not_wait_for_a_replica_that_was_drained(start, emulator):
    @asynccontextmanager
    async def connect():
        is_slow = next(numbers) == 2
        yield
        if is_slow:
            await may_close.wait()

    numbers, may_close = iter(range(3)), asyncio.Event()
    clerk = Agent("clerk", resources={"pool": connect})
    runtime = await start(clerk, play=lambda _: "Done.", model=emulator.model(max_concurrent=1))
    await runtime.scale("clerk", 3)
    leaving = runtime._open.manager.pool.replicas[1:]
    shrinking = asyncio.create_task(runtime.scale("clerk", 1))
    await until(lambda: any(one._task.done() for one in leaving))
    await restart_supervisors(runtime)
    try:
        reply = await asyncio.wait_for(runtime.conversation().send("go"), ABSENT_SECONDS / 2)
    finally:
        may_close.set()
    await shrinking
    assert (reply.text, await states(runtime)) == ("Done.", ["serving"])


async def test_two_models_at_one_server_have_a_limit_each(start, emulator):
    server = Server()
    agents = [Agent(name, model=emulator.model(name, max_concurrent=1)) for name in ("big", "small")]
    lead = Agent("lead", workers=["big", "small"])
    tasks = [assign(name, "Go.") for name in ("big", "big", "small")]

    def play(request):
        return server(request) if request.agent != "lead" else "Done." if request.results else tasks

    runtime = await start(lead, *agents, play=play)
    turn = asyncio.create_task(runtime.conversation().send("go"))
    await until(lambda: server.inside == 2)
    await until(lambda: queued(runtime, 1))
    assert sorted(request.model for request in emulator.requests[1:]) == ["big", "small"]
    server.answer.set()
    await turn


@pytest.mark.slow
async def test_requests_per_minute_hold_over_replicas_and_a_restart(start, emulator, monkeypatch):
    model = emulator.model(requests_per_minute=4)
    monkeypatch.setattr(rate_limiter, "MINUTE", 3_600)
    monkeypatch.setattr(rate_limit_client, "_MINUTE", 3_600)
    runtime = await start(Agent("clerk", replicas=2), play=lambda _: "Done.", model=model)
    await linked(runtime)
    turns = [asyncio.create_task(runtime.conversation().send("go")) for _ in range(6)]
    await until(lambda: sum(turn.done() for turn in turns) == 4)
    await restart_supervisors(runtime)
    await until(lambda: queued(runtime, 2))
    await asyncio.sleep(1.5)
    assert len(emulator.requests) == 4

    monkeypatch.setattr(rate_limiter, "MINUTE", 0.2)
    await asyncio.gather(runtime.conversation().send("go"), *turns)
    assert len(emulator.requests) == 7


async def test_overload_waits_in_a_bounded_queue_and_is_then_refused(start, emulator, monkeypatch):
    monkeypatch.setattr(rate_limiter, "QUEUED_CALLS", 2)
    server = Server()
    runtime = await start(Agent("clerk"), play=server, model=emulator.model(max_concurrent=1))
    turns = [asyncio.create_task(runtime.conversation().send("go")) for _ in range(3)]
    await until(lambda: queued(runtime, 2))
    refused = runtime.conversation()
    with pytest.raises(Busy, match="2 model calls already wait"):
        await refused.send("go")

    server.answer.set()
    assert {(await turn).text for turn in turns} == {"Done."}
    assert (await refused.send("again")).text == "Done."
