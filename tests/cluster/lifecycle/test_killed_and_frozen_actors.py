"""Real signals to real Ray actors. One runtime takes all the blows."""

import asyncio
import os
import signal

import pytest
import pytest_asyncio
from helpers import collect, until
from supervised_team import actor, attempts, model_of, obey, release, strike, team

from callboard import Runtime, Supervision, TurnFailed
from callboard.cluster.on_ray.host import RayHandle
from callboard.testing import Answer, Emulator, faults

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

FROZEN_AFTER = 3
SPEECH = " ".join(f"word{number}" for number in range(40))


@pytest.fixture(scope="module")
def server():
    with Emulator() as emulator:
        yield emulator


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(server, tmp_path_factory):
    store = tmp_path_factory.mktemp("supervision") / "store.db"
    supervision = Supervision(frozen_after=FROZEN_AFTER)
    async with Runtime(team(model_of(server)), store=store, supervision=supervision) as runtime:
        yield runtime


@pytest.fixture
def runtime(shared, server):
    server.play = obey
    server.requests.clear()
    return shared


async def begin(runtime, tool, folder):
    """Gives a conversation and its pending `send`, once the tool is running."""
    folder.mkdir(exist_ok=True)
    chat = runtime.conversation()
    sending = asyncio.create_task(chat.send(f"{tool} {folder}"))
    await until(lambda: attempts(folder))
    return chat, sending


async def outcomes(chat):
    return [event.outcome for event in await collect(chat.events()) if event.type == "tool_result"]


def shown(events):
    text = ""
    for event in events:
        text = "" if event.type == "text_reset" else text + (event.delta or "")
    return text


async def test_agent_killed_inside_tools_follows_each_on_crash(runtime, server, tmp_path):
    server.play = lambda request: (
        faults.hang(SPEECH, after=3) if request.last.text == "speak" else obey(request)
    )
    report, retry, ask, deny = (tmp_path / name for name in ("report", "retry", "ask", "deny"))
    reporting, reported = await begin(runtime, "pay_report", report)
    retrying, retried = await begin(runtime, "pay_retry", retry)
    asking, asked = await begin(runtime, "pay_ask", ask)
    denying, doubted = await begin(runtime, "pay_ask", deny)
    stream = runtime.conversation().stream("speak")
    events = [await anext(stream)]
    while events[-1].type != "text":
        events.append(await anext(stream))
    server.play = lambda request: SPEECH if request.last.text == "speak" else obey(request)

    victim = await strike(runtime, "agent")
    for folder in (report, retry, ask, deny):
        release(folder)

    assert "unknown" in (await reported).text
    assert (await outcomes(reporting), len(attempts(report))) == (["unknown"], 1)

    assert (await retried).text == "paid in attempt 2"
    (key, first), (same_key, second) = attempts(retry)
    assert (key, first) == (same_key, victim.pid) and second != first
    assert await outcomes(retrying) == ["ok"]

    (approval,) = (await asked).approvals
    assert len(attempts(ask)) == 1
    assert (await asking.decide(approval.id, approve=True)).text == "paid in attempt 2"
    assert len({key for key, _ in attempts(ask)}) == 1

    assert "unknown" in (await denying.decide((await doubted).approvals[0].id, approve=False)).text
    assert len(attempts(deny)) == 1

    events += await collect(stream)
    assert "text_reset" in [event.type for event in events]
    assert shown(events) == events[-1].reply.text == SPEECH
    assert (await actor(runtime, "agent")).restarts == victim.restarts + 1


async def test_supervisor_killed_in_mid_stream_and_while_a_tool_runs(runtime, server, tmp_path):
    server.play = lambda request: (
        Answer(SPEECH, chunk_delay=0.1) if request.last.text == "speak" else obey(request)
    )
    paying, paid = await begin(runtime, "pay_report", tmp_path)
    agent = await actor(runtime, "agent")
    events, victim = [], None
    async for event in runtime.conversation().stream("speak"):
        events.append(event)
        if event.type == "text" and not victim:
            victim = await strike(runtime, "supervisor")
            release(tmp_path)  # The result comes when there is nobody to save it.

    assert shown(events) == events[-1].reply.text == SPEECH
    assert [event.type for event in events if event.seq] == ["input", "message", "done"]
    assert (await paid).text == "paid in attempt 1"
    assert (await outcomes(paying), len(attempts(tmp_path))) == (["ok"], 1)
    assert len(server.requests) == 3
    assert (await actor(runtime, "supervisor")).restarts == victim.restarts + 1
    assert (await actor(runtime, "agent")).pid == agent.pid


async def test_stopped_supervisor_is_replaced(runtime, tmp_path):
    _, paid = await begin(runtime, "pay_report", tmp_path)
    victim = await strike(runtime, "supervisor", signal.SIGSTOP)
    release(tmp_path)

    assert (await runtime.conversation().send("hello")).text == "You said hello."
    assert (await paid).text == "paid in attempt 1"
    await runtime.ready()
    assert (await actor(runtime, "supervisor")).pid not in (victim.pid, None)


async def test_stopped_agent_is_replaced(runtime, tmp_path):
    _, paid = await begin(runtime, "pay_retry", tmp_path)
    victim = await strike(runtime, "agent", signal.SIGSTOP)
    release(tmp_path)

    assert (await paid).text == "paid in attempt 2"
    assert [pid == victim.pid for _, pid in attempts(tmp_path)] == [True, False]


async def test_tool_that_blocks_the_loop_costs_only_its_own_result(runtime, tmp_path):
    chat, blocked = await begin(runtime, "block", tmp_path)

    assert (await runtime.conversation().send("hello")).text == "You said hello."
    assert "unknown" in (await blocked).text
    assert (await outcomes(chat), len(attempts(tmp_path))) == (["unknown"], 1)


async def test_busy_agent_is_left_alone(runtime, tmp_path):
    before = await actor(runtime, "agent")
    _, ground = await begin(runtime, "grind", tmp_path)
    assert (await runtime.conversation().send("hello")).text == "You said hello."
    await asyncio.sleep(FROZEN_AFTER + 2)
    release(tmp_path)

    assert (await ground).text == "ground"
    after = await actor(runtime, "agent")
    assert (after.pid, after.restarts) == (before.pid, before.restarts)


async def test_conversation_that_always_crashes_its_agent_fails_alone(runtime, server, tmp_path):
    # The neighbours are in mid-call at the first two crashes, so they come under suspicion as well.
    def play(request):
        is_early = request.last.text == "hello" and len(attempts(tmp_path)) < 2
        return faults.hang("late") if is_early else obey(request)

    server.play = play
    neighbours = [asyncio.create_task(runtime.conversation().send("hello")) for _ in range(3)]
    await until(lambda: len(server.requests) == 3)
    chat = runtime.conversation()
    with pytest.raises(TurnFailed, match="'clerk' crashed or froze 5 times"):
        await chat.send(f"crash {tmp_path}")

    assert [(await neighbour).text for neighbour in neighbours] == ["You said hello."] * 3
    assert len(attempts(tmp_path)) == 5
    assert (await chat.send("again")).text == "You said again."


async def test_late_result_of_a_replaced_agent_is_refused(runtime, tmp_path, monkeypatch):
    await runtime.scale("clerk", 2)
    chat, paid = await begin(runtime, "pay_retry", tmp_path)
    ((_, stale),) = attempts(tmp_path)
    with monkeypatch.context() as patch:
        # As on a node that is cut off, Ray cannot end the old process.
        spared = []
        for method in ("restart", "kill"):
            patch.setattr(RayHandle, method, lambda handle: spared.append(handle))
        os.kill(stale, signal.SIGSTOP)
        await until(lambda: len(attempts(tmp_path)) == 2)
        successor = attempts(tmp_path)[1][1]
        os.kill(successor, signal.SIGSTOP)  # So that the stale result is the first to arrive.
        release(tmp_path)
        os.kill(stale, signal.SIGCONT)
        await asyncio.sleep(1)
        os.kill(successor, signal.SIGCONT)

        assert (await paid).text == "paid in attempt 2"
        assert (tmp_path / "finished-1").exists()
        assert await outcomes(chat) == ["ok"]
