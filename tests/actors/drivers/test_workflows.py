"""What a workflow can do, and where it meets the other features."""

import asyncio
import time
from datetime import date

import pytest
from helpers import asked, collect, everything, until
from pydantic import BaseModel
from workflow_kit import effect, reach, statuses

from callboard import (
    Agent,
    Blocked,
    Context,
    Handoff,
    LimitReached,
    Limits,
    Team,
    TeamError,
    ToolFailed,
    TurnFailed,
    Worker,
    WorkerFailed,
    WorkflowContext,
    filters,
    tool,
    workflow,
)
from callboard.supervisor.storage import eviction
from callboard.testing import assign, faults, script, transfer


class Plan(BaseModel):
    queries: list[str]


class Report(BaseModel):
    title: str
    day: date


async def test_a_plan_a_fan_out_and_a_typed_answer(start, workers, mode):
    planner = Agent("planner", output=Plan)

    @workflow(workers=["planner", "searcher"])
    async def research(ctx: WorkflowContext, question: str) -> Report:
        plan = await ctx.assign(planner, question)
        await ctx.say(f"Searching {len(plan.queries)} ways.")
        found = await asyncio.gather(*(ctx.assign("searcher", query) for query in plan.queries))
        return Report(title=" & ".join(found), day=date(2026, 1, 2))

    workers.replies["Why?"] = ['{"queries": ["a", "b"]}']
    chat = (await start(research, planner, Agent("searcher"), mode=mode)).conversation()
    events = await collect(chat.stream("Why?"))
    reply = events[-1].reply
    assert reply.output == Report(title="did a & did b", day=date(2026, 1, 2))
    assert {agent: usage.model_calls for agent, usage in reply.usage_by_agent.items()} == {
        "planner": 1,
        "searcher": 2,
    }
    assert [e.text for e in events if e.type == "message" and not e.assignment] == [
        "Searching 2 ways.",
        reply.text,
    ]
    assert any(e.type == "text" and e.agent == "searcher" for e in events)
    assert [entry.text for entry in await chat.transcript()] == ["Why?", reply.text]


async def test_a_model_assigns_a_workflow_its_typed_input_and_hands_off_to_one(start, emulator):
    @workflow
    async def count(ctx: WorkflowContext, plan: Plan) -> str:
        """Counts queries.

        The rest is for programmers.
        """
        return f"{len(plan.queries)} after {ctx.transcript[0].text}"

    @workflow(handoffs=[Handoff("desk", input=Plan)])
    async def route(ctx: WorkflowContext, message: str):
        if "back" in message:
            ctx.handoff("desk", Plan(queries=["returned"]))
            return None
        return f"routed {message}"

    play = script(desk=[assign("count", queries=["a", "b"]), transfer("route"), "Here again."])
    desk = Agent("desk", workers=["count"], handoffs=["route"])
    chat = (await start(desk, count, route, play=play)).conversation()
    assert [(await chat.send(text)).text for text in ("Go", "On", "back")] == [
        "routed Go",
        "routed On",
        "Here again.",
    ]
    assert count.description == "Counts queries."
    assert emulator.requests[1].last.text == "2 after Go"
    assert "routed On" in everything(emulator.requests[-1]) and "returned" in emulator.requests[-1].last.text


async def test_tools_give_their_annotated_type_and_write_the_data(start):
    def report(ctx: Context, day: date) -> Report:
        ctx.data["seen"] = ctx.data["seen"] + 1
        return Report(title="7", day=day)

    def digits():
        return "42"

    def nothing() -> None:
        pass

    @workflow(tools=[report, digits, nothing])
    async def flow(ctx, message):
        before = ctx.data["seen"]
        got = [
            await ctx.call(report, day=date(2026, 1, 2)),
            await ctx.call("digits"),
            await ctx.call(nothing),
        ]
        with pytest.raises(TypeError):
            ctx.data["seen"] = 0
        return repr([*got, before, ctx.data["seen"]])

    reply = await (await start(flow, model=None)).conversation().send("Go", data={"seen": 1})
    assert reply.text == repr([Report(title="7", day=date(2026, 1, 2)), "42", None, 1, 2])


async def test_a_denial_an_error_and_a_timeout_are_told_apart(start):
    def broken():
        raise OSError("no route")

    @tool(timeout=0.05)
    async def slow():
        await asyncio.sleep(60)

    gated = effect(runs := [], approval=True)

    @workflow(tools=[broken, slow, gated])
    async def flow(ctx, message):
        calls = (
            ctx.call(broken),
            ctx.call(slow),
            ctx.call(gated, what="no"),
            ctx.call(gated, what="yes"),
            ctx.call(gated, wrong=1),
        )
        results = await asyncio.gather(*calls, return_exceptions=True)
        return " ".join(one.outcome if isinstance(one, ToolFailed) else one for one in results)

    chat = (await start(flow)).conversation()
    no, yes = (await chat.send("Go")).approvals
    await chat.decide(no.id, approve=False)
    reply = await chat.decide(yes.id, approve=True, arguments={"what": "edited"})
    assert (reply.text, runs) == ("error unknown denied acted edited error", ["edited"])


async def test_there_is_no_barrier_and_assignments_past_the_fan_out_wait(start, workers):
    @workflow(workers=["w"])
    async def flow(ctx, message):
        async def branch(name):
            return await ctx.assign("w", f"after {await ctx.assign('w', name)}")

        return " | ".join(await asyncio.gather(*map(branch, ("?slow", "?quick", "?third"))))

    chat = (await start(flow, Agent("w"), limits=Limits(fan_out=2))).conversation()
    await chat.post("Go")
    await workers.asked("?slow", "?quick")
    assert await statuses(chat) == {"?slow": "running", "?quick": "running", "?third": "queued"}
    workers.release("?quick", "?third")
    await workers.asked("after did ?quick", "after did ?third")
    workers.release("?slow")
    assert (await chat.wait()).text == " | ".join(
        f"did after did ?{name}" for name in ("slow", "quick", "third")
    )


@pytest.mark.parametrize("filter", [None, filters.nothing()])
async def test_a_named_session_takes_its_tasks_in_order_and_remembers(start, workers, emulator, mode, filter):
    @workflow(workers=[Worker("w", filter=filter)])
    async def flow(ctx, message):
        await asyncio.gather(*(ctx.assign("w", f"{message} {n}", session="draft") for n in "12"))
        return await ctx.assign("w", "apart")

    await (await start(flow, Agent("w"), mode=mode)).conversation("case").send("one")
    assert "did one" not in everything(emulator.requests[-1])
    await (await start(flow, Agent("w"), mode=mode)).conversation("case").send("two")
    fourth = emulator.requests[-2]
    assert [text for text in fourth.texts("assistant") if text != "did apart"] == [
        "did one 1",
        "did one 2",
        "did two 1",
    ]
    assert ("two" in [line for text in fourth.texts("user") for line in text.splitlines()]) == (
        filter is None
    )


async def test_cancelling_a_task_cancels_its_call_and_so_does_returning(start, workers):
    runs, began = [], asyncio.Event()

    async def endless():
        began.set()
        await asyncio.Future()

    gated = effect(runs, approval=True)

    @workflow(workers=["w"], tools=[endless, gated])
    async def flow(ctx, message):
        calls = (
            ctx.assign("w", "?loser"),
            ctx.call(endless),
            ctx.call(gated, what="x"),
            ctx.sleep(3_600),
            ctx.assign("w", "?winner"),
        )
        (winner,), losers = await asyncio.wait(
            map(asyncio.create_task, calls), return_when=asyncio.FIRST_COMPLETED
        )
        for task in losers:
            task.cancel()
        left = asyncio.create_task(ctx.assign("w", "?left"))
        await ctx.assign("w", "?last")
        return winner.result() if left else ""

    runtime = await start(flow, Agent("w"))
    chat = runtime.conversation()
    await chat.post("Go")
    await began.wait()
    workers.release("?winner")
    await workers.asked("?left", "?last")
    assert (await statuses(chat))["?loser"] == "cancelled" and await runtime.approvals() == []
    workers.release("?last")
    assert (await chat.wait()).text == "did ?winner"
    assert (await statuses(chat))["?left"] == "cancelled" and runs == []
    outcomes = {e.tool: e.outcome for e in await collect(chat.events()) if e.type == "tool_result"}
    assert outcomes == {"endless": "unknown", "act": "not_run"}


async def test_asyncios_own_timeouts_and_task_groups_work(start, workers):
    @workflow(workers=["w"])
    async def flow(ctx, message):
        await asyncio.sleep(0.01)
        try:
            await asyncio.wait_for(ctx.assign("w", "?never"), 0.2)
        except TimeoutError:
            async with asyncio.timeout(3_600), asyncio.TaskGroup() as group:
                tasks = [group.create_task(ctx.assign("w", name)) for name in "ab"]
            return " ".join(task.result() for task in tasks)

    chat = (await start(flow, Agent("w"))).conversation()
    assert (await chat.send("Go")).text == "did a did b"
    assert (await statuses(chat))["?never"] == "cancelled"


@pytest.mark.slow
async def test_a_sleep_costs_no_time_and_no_memory_and_outlives_the_runtime(start, monkeypatch):
    @workflow
    async def flow(ctx, message):
        began = await ctx.now()
        await ctx.sleep(6)  # The last two seconds are spent in memory again.
        return f"{began} {await ctx.now()}"

    async def is_forgotten():
        return not any(actor.sessions for actor in (await runtime.status()).actors)

    monkeypatch.setattr(eviction, "WAITING_SECONDS", 0)
    runtime, before = await start(flow, limits=Limits(seconds=2)), time.time()
    await runtime.conversation("case").post("Go")
    await until(is_forgotten)
    assert (await runtime.conversation("case").summary()).status == "running"
    restarted = time.time()
    began, ended = map(
        float, (await (await start(flow, limits=Limits(seconds=2))).conversation("case").wait()).text.split()
    )
    assert before <= began <= restarted and ended >= began + 6


async def test_while_it_is_in_memory_the_function_runs_once(start, workers):
    calls = []

    @workflow(workers=["w"], tools=[effect([])])
    async def flow(ctx, message):
        calls.append(message)
        for number in range(5):
            await ctx.assign("w", await ctx.call("act", what=str(number)))
            await ctx.sleep(0.01)

    assert (await (await start(flow, Agent("w"))).conversation().send("Go")).text == ""
    assert calls == ["Go"]


async def test_filters_shared_results_guardrails_and_hooks_hold(start, workers, emulator):
    actions = []

    async def watch(ctx, action, proceed):
        actions.append(type(action).__name__)
        return await proceed()

    def censor(ctx, text):
        if "forbidden" in text:
            raise Blocked("No.")
        return text.replace("rude", "kind")

    @workflow(
        workers=[
            Worker("planner", share_result=True),
            Worker("writer", filter=filters.redact(r"\d{4}"), share=["act"]),
        ],
        tools=[effect([])],
        input_guardrails=[censor],
        output_guardrails=[censor],
        hooks=[watch],
    )
    async def flow(ctx, message):
        await ctx.say("rude progress")
        await ctx.assign("planner", message)
        await ctx.call("act", what="lookup")
        await ctx.assign("writer", "Write about 4242")
        return f"rude {[entry.role for entry in ctx.transcript]}"

    chat = (await start(flow, Agent("planner"), Agent("writer"))).conversation()
    events = await collect(chat.stream("rude 4242"))
    assert [e.text for e in events if e.type == "message" and not e.assignment] == [
        "kind progress",
        "kind ['user', 'note']",
    ]
    seen = everything(asked(emulator, "writer")[0])
    assert "planner answered: did kind [redacted]" in seen
    assert "acted lookup" in seen
    assert "4242" not in seen and "progress" not in seen
    assert actions == ["Transfer", "ToolCall", "Transfer"]
    for attempt in (lambda: chat.send("forbidden"), chat.retry):
        with pytest.raises(Blocked):
            await attempt()
    assert len(actions) == 3


async def test_workflows_nest_and_a_failure_comes_back_as_an_exception(start, workers):
    @workflow(workers=["w"])
    async def inner(ctx, task):
        return await ctx.assign("w", task)

    @workflow(workers=["inner"])
    async def outer(ctx, message):
        with pytest.raises(WorkerFailed) as failure:
            await ctx.assign(inner, "fail")
        error = failure.value
        return f"{error.worker} {error.outcome} {error.code} {await ctx.assign(inner, 'work')}"

    workers.replies["fail"] = [faults.quota()]
    chat = (await start(outer, inner, Agent("w"))).conversation()
    assert (await chat.send("Go")).text == "inner failed quota did work"
    first, below, *_ = await chat.assignments()
    assert (below.parent, below.assigner, first.parent) == (first.id, "inner", None)


async def test_cancelling_the_turn_runs_its_finally_before_the_next_turn_starts_afresh(start, workers):
    runs = []

    @workflow(workers=["w"], tools=[effect(runs)])
    async def flow(ctx, message):
        try:
            return await ctx.assign("w", message)
        finally:
            await ctx.call("act", what=f"after {message}")

    chat = (await start(flow, Agent("w"))).conversation()
    await chat.post("?first")
    await reach(chat, running=1)
    assert (await chat.send("second", when_busy="interrupt")).text == "did second"
    assert runs == ["after ?first", "after second"]


async def test_the_turns_budget_holds(start, workers):
    @workflow(workers=["w"])
    async def flow(ctx, message):
        await asyncio.gather(*(ctx.assign("w", str(n)) for n in range(5)))

    with pytest.raises(LimitReached, match="model_calls=3"):
        await (await start(flow, Agent("w"), limits=Limits(model_calls=3))).conversation().send("Go")
    assert len(workers.tasks) <= 3


def undeclared():
    pass


async def spin(ctx):
    while True:
        await ctx.now()


async def returning(value):
    return value


async def leave(ctx):
    raise SystemExit(3)


WRONG = {
    "does not have 'writr' among its workers.*'writer'": lambda ctx: ctx.assign("writr", "Go"),
    "does not have 'undeclared' among its tools": lambda ctx: ctx.call(undeclared),
    "must be text, not Plan": lambda ctx: ctx.assign("writer", Plan(queries=[])),
    "arguments of 'act' cannot be stored": lambda ctx: ctx.call("act", what=object()),
    "is object, not text or a pydantic model": lambda ctx: returning(object()),
    "cannot be stored. It has 1,000,001 characters": lambda ctx: returning("x" * 1_000_001),
    "number of seconds": lambda ctx: ctx.sleep(float("nan")),
    "cannot use threads": lambda ctx: asyncio.to_thread(print),
    "something that will never come": lambda ctx: asyncio.Event().wait(),
    "without waiting for anything": spin,
    "raised SystemExit: 3": leave,
}


@pytest.mark.parametrize("message", WRONG)
async def test_wrong_use_fails_one_turn_and_names_the_cause(start, message, monkeypatch):
    @workflow(workers=["writer"], tools=[effect([])])
    async def flow(ctx, text):
        return await WRONG[message](ctx) if text == "wrong" else "fine"

    monkeypatch.setattr("callboard.actors.drivers.workflow_loop._MOST_CALLBACKS", 100)
    chat = (await start(flow, Agent("writer"))).conversation()
    with pytest.raises(TurnFailed, match=message):
        await chat.send("wrong")
    assert (await chat.send("right")).text == "fine"


async def plain(ctx, message): ...
async def alone(ctx): ...
async def numeric(ctx, count: int): ...
async def typed(ctx, plan: Plan): ...


BADLY_DECLARED = {
    "'undeclared'.* is not an async function": lambda: workflow(undeclared),
    "must take two arguments": lambda: workflow(alone),
    "its second parameter, unless it is text": lambda: workflow(numeric),
    "no option model": lambda: workflow(plain, model="m"),
    "takes its options by name": lambda: workflow("research"),
    "write an `if`": lambda: workflow(plain, workers=[Worker("w", when=bool)]),
    "which is not in the team": lambda: Team(workflow(plain, workers=["w"])),
    "the input Report, but that takes Plan": lambda: Team(
        Agent("a", workers=[Worker("typed", input=Report)]), workflow(typed), model="m"
    ),
    "retries": lambda: Worker("w", retries=-1),
    "limits must be Limits": lambda: Worker("w", limits=5),
}


@pytest.mark.parametrize("message", BADLY_DECLARED)
def test_a_wrong_declaration_is_refused(message):
    with pytest.raises(TeamError, match=message):
        BADLY_DECLARED[message]()
