"""A runtime inside a program that has threads, event loops, forks and context variables of its own."""

import asyncio
import contextvars
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from callboard import Agent, BlockingRuntime, CallboardError, Context, Runtime, Team
from callboard.testing import call

tenant = contextvars.ContextVar("tenant", default="nobody")


@pytest.fixture
def team_with(emulator):
    emulator.play = lambda request: request.last.text if request.results else call("act")
    return lambda act: Team(Agent("desk", tools=[act]), model=emulator.model())


def test_threads_that_run_one_team_overlap_and_leave_the_store_free(team_with, store):
    everyone = threading.Barrier(4)

    def act():
        return everyone.wait(30)

    team = team_with(act)
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(partial(team.run, address="inline", store=store), "abcd")
        assert {reply.text for reply in replies} == set("0123")
    with BlockingRuntime(team, address="inline", store=store) as runtime:
        assert len(runtime.conversations()) == 4


def test_threads_that_each_make_a_team_get_their_own_teams_answer(team_with, store):
    def run(name):
        def act():
            return name

        return team_with(act).run("go", address="inline", store=store).text

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, "abc")) == list("abc")


def test_a_tool_that_runs_another_team_on_its_own_store_does_not_wait_for_itself(team_with, store):
    def act():
        return team_with(act).run("go", address="inline", store=store)

    assert "Give this one its own store" in team_with(act).run("go", address="inline", store=store).text


def whose(ctx: Context):
    return tenant.get()


async def whose_async():
    return tenant.get()


@pytest.mark.parametrize("address", ["inline", pytest.param(None, marks=pytest.mark.slow)])
async def test_no_requests_context_variables_reach_the_teams_code(start, address):
    def play(request):
        said = [request.instructions, *request.texts("result")]
        return " ".join(said) if request.results else [call("whose"), call("whose_async")]

    tenant.set("opener")
    agent = Agent("a", instructions=whose, tools=[whose, whose_async])
    runtime = await start(agent, play=play, address=address)
    tenant.set("caller")
    await runtime.scale("a", 2)
    replies = await asyncio.gather(*(runtime.conversation().send("go") for _ in range(4)))
    assert {reply.text for reply in replies} == {"nobody nobody nobody"}
    assert tenant.get() == "caller"


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    told = context.SimpleQueue()

    def child():
        try:
            told.put(work())
        except CallboardError as error:
            told.put(str(error))

    process = context.Process(target=child, daemon=True)
    process.start()
    process.join(30)
    process.kill()
    return None if told.empty() else told.get()


def test_a_fork_cannot_use_or_close_its_parents_runtime_but_can_open_one_inline(emulator, store):
    emulator.play = lambda request: "Hello."
    team = Team(Agent("desk"), model=emulator.model())
    with BlockingRuntime(team, address="inline", store=store) as runtime:
        chat = runtime.conversation()
        assert "opened before its process forked" in in_a_fork(lambda: chat.send("Hi"))
        assert in_a_fork(lambda: runtime.__exit__() or "left") == "left"
        assert chat.send("Hi").text == "Hello."
    assert in_a_fork(lambda: team.run("Hi", address="inline", store=store).text) == "Hello."


async def test_a_runtime_refuses_another_event_loop_and_a_fork(emulator, store):
    async with Runtime(Team(Agent("a"), model=emulator.model()), address="inline", store=store) as runtime:

        def on_a_new_loop():
            return asyncio.run(runtime.conversation().send("Hi"))

        with pytest.raises(CallboardError, match="another event loop"):
            await asyncio.to_thread(on_a_new_loop)
        assert "process forked" in await asyncio.to_thread(in_a_fork, on_a_new_loop)
