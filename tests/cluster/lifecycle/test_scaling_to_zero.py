"""Members with `replicas=(0, n)`, which have a process only while they have work."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import supervised_team
from helpers import until

from callboard import (
    Agent,
    CallboardError,
    InvalidInput,
    MCPServer,
    Person,
    Runtime,
    Supervision,
    Team,
    TeamError,
    WorkflowContext,
    tool,
    workflow,
)
from callboard.cluster.inline import InlineHost
from callboard.cluster.lifecycle import managed_actor, processes, scaling
from callboard.cluster.lifecycle.manager import ActorManager
from callboard.testing import assign, call, transfer

QUICK = {"supervision": Supervision(jobs_per_replica=2, shrink_after=0.3)}


@pytest.fixture(autouse=True)
def quick_clocks(monkeypatch, request):
    if "on_ray" not in request.node.name:
        monkeypatch.setattr("callboard.cluster.lifecycle.scaling._BURST_SECONDS", 0.1)
        for module in (scaling, processes, managed_actor):
            monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.03)


async def agents(runtime):
    return [actor for actor in (await runtime.status()).actors if actor.role == "agent"]


async def at_zero(runtime, *names):
    async def condition():
        return (await runtime.status()).scaled_to_zero == names

    await until(condition)


def counting(starts, name="clerk", **options):
    return Agent(name, replicas=(0, 1), resources={"start": lambda: starts.append(name)}, **options)


@pytest.mark.parametrize("replicas", [0, (0, 0), (-1, 1), (False, 1)])
def test_a_member_must_be_able_to_have_a_replica(replicas):
    with pytest.raises(TeamError, match="replicas must be a whole number"):
        Agent("clerk", replicas=replicas)


async def test_only_those_with_work_start_and_they_come_back_with_their_history(start):
    def play(request):
        return transfer("billing") if request.agent == "triage" else f"Heard {len(request.texts('user'))}."

    starts = []
    team = [counting(starts, "triage", handoffs=["billing", "legal"])]
    team += [counting(starts, "billing"), counting(starts, "legal")]
    runtime = await start(*team, play=play, runtime=QUICK | {"shards": 2})
    await runtime.ready()
    assert (starts, await agents(runtime)) == ([], [])
    chat = runtime.conversation()
    first = int((await chat.send("One")).text[6])
    for more in (1, 2):
        await at_zero(runtime, "triage", "billing", "legal")
        assert (await chat.send("More")).text == f"Heard {first + more}."
    assert starts == ["triage", "billing", "billing", "billing"]


@pytest.mark.slow
async def test_short_jobs_between_heartbeats_keep_the_replica(start):
    starts, lasting = [], {"supervision": Supervision(shrink_after=1.5)}
    runtime = await start(counting(starts), play=lambda _: "Hello.", runtime=lasting)
    for _ in range(15):
        await runtime.conversation().send("Hi")
        await asyncio.sleep(0.2)
    assert starts == ["clerk"]


async def test_load_takes_it_from_none_to_the_most_and_a_long_tool_keeps_one(start):
    gate = asyncio.Event()

    async def wait() -> None:
        await gate.wait()

    clerk = Agent("clerk", tools=[wait], replicas=(0, 3))
    runtime = await start(clerk, play=lambda r: "Done." if r.results else call("wait"), runtime=QUICK)
    turns = [asyncio.create_task(runtime.conversation().send("Go")) for _ in range(8)]

    async def grown():
        return [actor.state for actor in await agents(runtime)] == ["serving"] * 3

    await until(grown)
    await asyncio.sleep(0.6)
    assert await grown()
    gate.set()
    assert {(await turn).text for turn in turns} == {"Done."}
    await at_zero(runtime, "clerk")


async def test_work_that_comes_while_the_last_replica_is_leaving_gets_a_new_one(start):
    leaving, gone = asyncio.Event(), asyncio.Event()

    async def slow_to_close():
        yield
        leaving.set()
        await gone.wait()

    clerk = Agent("clerk", replicas=(0, 1), resources={"pool": slow_to_close})
    runtime = await start(clerk, play=lambda _: "Hello.", runtime=QUICK)
    await runtime.conversation().send("Hi")
    await leaving.wait()
    assert (await runtime.conversation().send("Hi")).text == "Hello."
    assert [actor.state for actor in await agents(runtime)] == ["draining", "serving"]
    gone.set()


async def test_an_approval_waits_without_a_process_and_outlives_the_runtime(start):
    @tool(approval=True)
    def refund() -> str:
        return "refunded"

    starts = []
    clerk = counting(starts, tools=[refund])
    runtime = await start(clerk, play=lambda r: r.last.text if r.results else call("refund"), runtime=QUICK)
    (approval,) = (await runtime.conversation("case").send("Refund")).approvals
    await at_zero(runtime, "clerk")
    runtime = await start(clerk, runtime=QUICK)
    assert (await runtime.conversation("case").decide(approval.id, approve=True)).text == "refunded"
    assert starts == ["clerk", "clerk"]


@pytest.mark.slow
async def test_a_sleeping_workflow_has_no_process_until_its_timer(start):
    starts, effects = [], []

    def note() -> str:
        effects.append("noted")
        return "noted"

    @workflow(replicas=(0, 1), tools=[note], resources={"start": lambda: starts.append("remind")})
    async def remind(ctx: WorkflowContext, message: str) -> str:
        noted = await ctx.call(note)
        await ctx.sleep(3)
        return noted

    runtime = await start(remind, runtime=QUICK)
    turn = asyncio.create_task(runtime.conversation().send("Later"))
    await until(lambda: effects)
    await at_zero(runtime, "remind")
    assert not turn.done()
    assert ((await turn).text, starts, effects) == ("noted", ["remind", "remind"], ["noted"])


async def test_a_note_that_falls_due_starts_the_member_in_control(start):
    starts = []
    runtime = await start(counting(starts), play=lambda request: request.last.text, runtime=QUICK)
    chat = runtime.conversation()
    await chat.send("Hi")
    note = await chat.note("The parcel has come.", delay=2)
    await at_zero(runtime, "clerk")
    assert "The parcel has come." in (await chat.wait(note)).text and starts == ["clerk", "clerk"]


async def test_a_person_has_no_process_while_the_conversation_waits_for_them(start):
    team = Agent("triage", handoffs=["staff"]), Person("staff", description="Staff.", replicas=(0, 1))
    runtime = await start(*team, play=lambda _: transfer("staff"), runtime=QUICK)
    chat = runtime.conversation()
    (pending,) = (await chat.send("Help")).pending
    await at_zero(runtime, "staff")
    assert (await chat.resolve(pending.id, "Here I am.")).text == "Here I am."


async def test_a_member_that_cannot_start_fails_its_turn_and_is_tried_for_the_next(start):
    licences = []
    clerk = Agent("clerk", replicas=(0, 1), resources={"licence": licences.pop})
    runtime = await start(clerk, play=lambda _: "Hello.", runtime=QUICK)
    with pytest.raises(CallboardError, match="'licence'"):
        await runtime.conversation().send("Hi")
    await at_zero(runtime, "clerk")
    licences.append(1)
    assert (await runtime.conversation().send("Hi")).text == "Hello."


async def test_scale_sets_a_floor_and_only_such_a_member_may_have_none(start):
    runtime = await start(Agent("desk", workers=["clerk"]), Agent("clerk", replicas=(0, 2)), runtime=QUICK)
    await runtime.scale("clerk", 1)
    await asyncio.sleep(0.6)
    assert (await runtime.status()).scaled_to_zero == ()
    await runtime.scale("clerk", 0)
    assert (await runtime.status()).scaled_to_zero == ("clerk",)
    with pytest.raises(InvalidInput, match=r"'desk' needs at least 1 replica.*replicas=\(0, n\)"):
        await runtime.scale("desk", 0)


async def test_a_manager_that_takes_over_finds_none_and_starts_none(emulator, store):
    team, host, checkpoints = Team(Agent("clerk", replicas=(0, 1)), model=emulator.model()), InlineHost(), []
    plan = await Runtime(team, store=store)._plan(host)
    first, second = ActorManager(host, plan, checkpoints.append), ActorManager(host, plan)
    try:
        await first.start()
        await first.stop()
        second.resume(checkpoints[-1])
        await second.ready()
        assert (await second.status()).scaled_to_zero == ("clerk",)
    finally:
        await second.stop()


@pytest.mark.slow
async def test_its_mcp_server_ends_with_it_and_starts_again(start):
    def servers():
        return [one for one in psutil.Process().children(recursive=True) if str(script) in one.cmdline()]

    script = Path(__file__).parents[2] / "actors/tools/echo_server.py"
    clerk = Agent("clerk", tools=[MCPServer(command=[sys.executable, str(script)])], replicas=(0, 1))
    runtime = await start(clerk, play=lambda request: request.tools[0], runtime=QUICK)
    for _ in range(2):
        assert not servers()
        assert (await runtime.conversation().send("Hi")).text == "echo"
        await at_zero(runtime, "clerk")


@pytest.mark.slow
async def test_on_ray_its_process_ends_and_kills_lose_nothing(start, tmp_path):
    clerk = Agent("clerk", tools=supervised_team.TOOLS, replicas=(0, 1))
    options = {"supervision": Supervision(shrink_after=2)}
    runtime = await start(clerk, play=supervised_team.obey, address=None, runtime=options)
    await supervised_team.strike(runtime, "supervisor")
    chat = runtime.conversation()
    await chat.post(f"pay_retry {tmp_path}")
    ((_, first),) = await until(lambda: supervised_team.attempts(tmp_path))
    os.kill(first, signal.SIGKILL)
    await until(lambda: len(supervised_team.attempts(tmp_path)) == 2)
    supervised_team.release(tmp_path)
    assert (await chat.wait()).text == "paid in attempt 2"
    await at_zero(runtime, "clerk")
    await until(lambda: not psutil.pid_exists(supervised_team.attempts(tmp_path)[1][1]))
    assert (await chat.send("Thanks")).text == "You said Thanks."


async def test_agents_that_start_from_zero_start_a_few_at_a_time(start, monkeypatch):
    starting, most = [], [0]

    async def pool():
        starting.append(1)
        most[0] = max(most[0], len(starting))
        await asyncio.sleep(0.1)
        starting.pop()

    monkeypatch.setattr(InlineHost, "parallel_starts", 1)
    clerks = [Agent(f"clerk{number}", replicas=(0, 1), resources={"pool": pool}) for number in range(8)]

    def play(request):
        is_first = request.agent == "lead" and not request.results
        return [assign(clerk.name, "Go.") for clerk in clerks] if is_first else "Done."

    runtime = await start(Agent("lead", workers=[clerk.name for clerk in clerks]), *clerks, play=play)
    assert (await runtime.conversation().send("Go.")).usage.model_calls == 10
    assert most == [2]
