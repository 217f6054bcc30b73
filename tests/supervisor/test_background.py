import asyncio

import pytest
from helpers import asked, collect, everything, outline, until
from later_kit import at_rest, events_of
from workflow_kit import effect, reach

from callboard import (
    Agent,
    Attachment,
    Conflict,
    Context,
    Handoff,
    Limits,
    OutcomeUnknown,
    ToolCall,
    Worker,
    filters,
    tool,
    workflow,
)
from callboard.messages import bounds
from callboard.testing import assign, call, transfer

AUDIT = Worker("audit", background=True)


@pytest.fixture
def auditing(start, planner):
    async def open_chat(edge=AUDIT, task="?books", worker=None, **options):
        planner.plans["audit"] = assign("audit", task)
        front = Agent("front", workers=[edge], handoffs=["back"])
        runtime = await start(front, Agent("back"), worker or Agent("audit"), **options)
        return runtime.conversation("case")

    return open_chat


async def test_the_user_talks_on_and_the_outcome_starts_a_turn(auditing, planner, emulator, mode):
    chat = await auditing(mode=mode)
    first = await chat.send("audit")
    (work,) = await chat.assignments()
    assert (first.status, work.background, work.status, work.turn) == ("done", True, "running", first.id)
    assert first.text.startswith(f"Started in the background, as {work.id}.")
    assert (await chat.send("hello")).text == "re hello"
    summary = await chat.summary()
    assert (summary.status, summary.background) == ("idle", 1)
    planner.release("?books")
    reply = await chat.wait(work.id)
    note = f"The background assignment to audit ({work.id}) is done: did ?books"
    assert (reply.text, reply.started_by, first.started_by) == (f"heard {note}", "note", "user")
    assert outline(asked(emulator, "front")[-1])[-3:] == [
        ("user", "hello"),
        ("assistant", "re hello"),
        ("user", f"[Note from audit]\n{note}"),
    ]
    assert [entry.text for entry in await chat.transcript() if entry.role != "assistant"] == [
        "audit",
        "hello",
    ]
    assert (await chat.summary()).usage.model_calls == 5 and reply.usage.model_calls == 1


async def test_an_outcome_waits_for_a_tool_loop_and_an_open_approval(start, planner, emulator, mode):
    planner.plans = {"audit": assign("audit", "?books"), "pay": call("act", what="pay")}
    front = Agent("front", workers=[AUDIT], tools=[effect([], approval=True)])
    chat = (await start(front, Agent("audit"), mode=mode)).conversation()
    await chat.send("audit")
    (approval,) = (await chat.send("pay")).approvals
    planner.release("?books")
    await reach(chat, done=1)
    (work,) = await chat.assignments()
    assert (await chat.wait(work.id)).status == "waiting"
    assert (await chat.decide(approval.id, approve=True)).text == "acted pay"
    await chat.wait(work.id)
    kinds = [kind for kind, _ in outline(asked(emulator, "front")[-1])]
    assert kinds == ["user", "call", "result", "assistant"] * 2 + ["user"]


async def test_after_a_handoff_the_member_in_control_hears_it_without_the_task(
    auditing, planner, emulator, mode
):
    planner.plans["front", "move"] = transfer("back")
    planner.replies["?secret"] = ["all is well"]
    chat = await auditing(task="?secret", mode=mode)
    await chat.send("audit")
    await chat.send("move")
    planner.release("?secret")
    reply = await chat.wait((await chat.assignments())[0].id)
    assert reply.agent == "back" and reply.text.endswith("is done: all is well")
    assert "secret" not in everything(asked(emulator, "back")[-1])


async def test_it_has_a_budget_of_its_own(auditing, planner):
    planner.replies["many"] = [call("act", what="once")]
    worker = Agent("audit", tools=[effect([])])
    chat = await auditing(task="many", worker=worker, limits=Limits(model_calls=2))
    await chat.send("audit")
    assert (await at_rest(chat))[-1].endswith("is done: acted once")


@pytest.mark.parametrize(
    ("own", "team", "words"),
    [
        (Limits(model_calls=1), None, "model_calls=1"),
        (Limits(seconds=0.3), None, "seconds=0.3"),
        (None, Limits(tokens=1, model_calls=9), "tokens=1"),
    ],
)
async def test_a_limit_fails_only_the_work(start, planner, own, team, words):
    @workflow(workers=[Worker("audit", background=True, limits=own)])
    async def front(ctx, message):
        return await ctx.assign("audit", task) if message == "go" else message

    task = "?slow" if "seconds" in words else "many"
    planner.replies["many"] = [call("act", what="once")]
    chat = (await start(front, Agent("audit", tools=[effect([])]), limits=team)).conversation()
    work = (await chat.send("go")).text
    assert "did not succeed" in (text := (await chat.wait(work)).text) and words in text
    assert "Worker(limits=...), or else in Team(limits=...)" in text


async def test_its_own_limits_may_be_wider_than_the_teams(auditing, planner):
    edge = Worker("audit", background=True, limits=Limits(depth=2, seconds=60))
    planner.replies["deep"] = [assign("back", "?below")]
    worker = Agent("audit", workers=["back"])
    chat = await auditing(edge, "deep", worker, limits=Limits(depth=1, seconds=1.5))
    await chat.send("audit")
    await planner.asked("?below")
    await asyncio.sleep(1.7)
    planner.release("?below")
    assert (await at_rest(chat))[-1].endswith("is done: did ?below")


async def test_cancelling_a_turn_leaves_it_running_and_cancelling_it_is_heard(auditing, planner):
    chat = await auditing()
    turn = await chat.send("audit")
    await chat.cancel()
    await chat.cancel(turn.id)
    (work,) = await chat.assignments()
    assert work.status == "running"
    await chat.cancel(assignment=work.id)
    assert "was cancelled" in (await chat.wait(work.id)).text


@pytest.mark.parametrize("end", ["close", "delete", "cancel"])
async def test_ending_it_from_outside_starts_no_turn(auditing, planner, emulator, end):
    chat = await auditing()
    await chat.send("audit")
    await planner.asked("?books")
    (work,) = await chat.assignments()
    await (chat.cancel(work.id) if end == "cancel" else getattr(chat, end)())
    planner.release("?books")
    if end != "delete":
        assert (await chat.wait(work.id)).status == "cancelled"
        assert [one.status for one in await chat.assignments()] == ["cancelled"]
        assert (await chat.summary()).turns == 1
    assert len(asked(emulator, "front")) == 2


async def test_the_model_lists_and_cancels_its_own_work_alone(start, planner, emulator):
    planner.plans = {"audit": assign("audit", "?books"), "list": call("list_background_work")}
    planner.plans["front", "move"], planner.plans["back", "return"] = transfer("back"), transfer("front")
    agents = [Agent(a, workers=[AUDIT], handoffs=[b]) for a, b in (("front", "back"), ("back", "front"))]
    chat = (await start(*agents, Agent("audit"))).conversation()
    await chat.send("audit")
    (work,) = await chat.assignments()
    planner.plans["stop"] = call("cancel_background_work", id=work.id)
    assert (await chat.send("list")).text == f"{work.id}: audit (?books) is running"
    await chat.send("move")
    assert (await chat.send("list")).text == "You have no work in the background."
    assert (await chat.send("stop")).text.startswith("Error: you have no background work")
    await chat.send("return")
    assert "was cancelled" in (await chat.send("stop")).text
    assert len(await at_rest(chat)) == 7
    assert [e.outcome for e in await events_of(chat, "tool_result")] == ["ok", "ok", "error", "ok"]
    assert "list_background_work" not in asked(emulator, "audit")[0].tools


async def test_past_the_bound_the_model_is_refused(start, planner):
    runs, most = [], bounds.BACKGROUND_WORK
    planner.plans["go"] = [call("act", what=str(n)) for n in range(most + 1)]
    runtime = await start(Agent("a", tools=[effect(runs, background=True, approval=True)]))
    chat = runtime.conversation()
    *started, refused = (await chat.send("go")).text.split(" | ")
    assert len(started) == len(await runtime.approvals()) == len(await events_of(chat, "approval")) == most
    assert refused == f"Not run: A conversation may have only {most} pieces of background work at once."
    assert [event.outcome for event in await events_of(chat, "tool_result")] == ["not_run"]


async def test_turns_that_start_one_another_are_stopped_until_the_user_writes(start, monkeypatch):
    def play(request):
        return request.results[0].text if request.results else call("act", what="again")

    monkeypatch.setattr(bounds, "UNPROMPTED_TURNS", 3)
    runs = []
    chat = (await start(Agent("a", tools=[effect(runs, background=True)]), play=play)).conversation()
    for rounds in (1, 2):
        await chat.send("go")
        assert "3 turns have started one another with no user" in (await at_rest(chat))[-1]
        assert len(runs) == 3 * rounds


async def test_background_work_that_only_begets_more_is_stopped_too(start, monkeypatch):
    def play(request):
        is_outcome = "The background" in request.last.text
        return "fine" if request.results or is_outcome else assign("a", "again")

    monkeypatch.setattr(bounds, "UNPROMPTED_TURNS", 6)
    chat = (await start(Agent("a", workers=[Worker("a", background=True)]), play=play)).conversation()
    await chat.send("go")
    await at_rest(chat)
    assert 3 <= len(await chat.assignments()) <= 7


async def test_a_fork_repeats_none_of_it(start, planner):
    runs = []
    planner.plans["go"] = [assign("audit", "?books"), call("act", what="pay")]
    front = Agent("front", workers=[AUDIT], tools=[effect(runs, background=True, approval=True)])
    runtime = await start(front, Agent("audit"))
    chat = runtime.conversation()
    await chat.post("go")
    await chat.note("later", delay=1)
    (approval,) = (await chat.wait()).approvals
    await chat.send("more")
    fork = await chat.fork()
    assert [one.status for one in await fork.assignments()] == ["cancelled"] * 2
    assert await runtime.approvals() == [approval]
    with pytest.raises(Conflict, match="lapsed"):
        await fork.decide(approval.id, approve=True)
    planner.release("?books")
    await chat.decide(approval.id, approve=True)
    assert len(await at_rest(chat)) == 5 and len(await at_rest(fork)) == 2
    assert (runs, planner.tasks) == (["pay"], ["?books"])
    assert {event.conversation for event in await collect(runtime.events(follow=False))} == {chat.id}


async def test_the_next_runtime_goes_on_with_it_unasked(auditing, planner, emulator):
    await (await auditing()).send("audit")
    await planner.asked("?books")
    await auditing()
    planner.release("?books")
    await until(lambda: len(asked(emulator, "front")) == 3)


async def test_a_worker_that_has_left_the_team_fails_it(auditing, start, planner):
    await (await auditing()).send("audit")
    chat = (await start(Agent("front"))).conversation("case")
    assert "audit is no longer in the team" in (await at_rest(chat))[-1]


async def test_a_filter_that_fails_in_the_background_fails_that_work_and_no_turn(auditing, planner):
    planner.replies["deep"] = [assign("back", "below")]
    worker = Agent("audit", workers=[Worker("back", filter=lambda entries: 1 / 0)])
    chat = await auditing(task="deep", worker=worker)
    await chat.send("audit")
    assert "ZeroDivisionError" in (await at_rest(chat))[-1]
    assert not await events_of(chat, "failed")


async def test_a_retry_in_the_background_keeps_its_session_across_other_turns(start, planner):
    @workflow(workers=["w"])
    async def audit(ctx, task):
        return await ctx.assign("w", "step")

    def play_w(request):
        return call("act", what="once") if not request.texts("result") else "" if broken else "mended"

    async def play(request):
        return play_w(request) if request.agent == "w" else await planner(request)

    runs, broken = [], True
    planner.plans["audit"] = assign("audit", "books")
    front = Agent("front", workers=[Worker("audit", background=True, retries=5)])

    async def act(what: str):
        runs.append(what)
        raise ValueError("half done")

    worker = Agent("w", tools=[act])
    chat = (await start(front, audit, worker, play=play)).conversation()
    await chat.send("audit")
    await until(lambda: events_of(chat, "retry"))
    await chat.send("hello")
    broken = False
    assert (await at_rest(chat))[-1].endswith("is done: mended")
    assert runs == ["once"]


# Tools


async def test_a_tool_runs_beside_the_turn_with_its_context(start, planner):
    gate, seen = asyncio.Event(), []

    @tool(background=True, timeout=60)
    async def export(ctx: Context, rows: int):
        await gate.wait()
        seen.append(([entry.text for entry in ctx.transcript], bool(ctx.key)))
        ctx.data["rows"] = rows
        return ["ready", Attachment(kind="image", url="https://example.com/chart.png")]

    planner.plans = {"go": call("export", rows=3), "bad": call("export", rows="many")}
    chat = (await start(Agent("a", tools=[export]), limits=Limits(seconds=1))).conversation()
    assert (await chat.send("go")).text.startswith("Started in the background")
    assert "invalid arguments" in (await chat.send("bad")).text
    (work,) = await chat.assignments()
    assert (work.tool, work.task) == ("export", '{"rows": 3}')
    await asyncio.sleep(1.2)  # The tool's own timeout bounds it, and not the team's seconds.
    gate.set()
    assert f"The background call to export ({work.id}) is done" in (await chat.wait(work.id)).text
    assert (seen, await chat.data()) == ([(["go"], True)], {"rows": 3})
    (note,) = await events_of(chat, "note")
    assert [file.url for file in note.entry.attachments] == ["https://example.com/chart.png"]
    calls, results = await events_of(chat, "tool_call"), await events_of(chat, "tool_result")
    assert sorted(event.call for event in calls) == sorted(event.call for event in results)


@pytest.mark.parametrize(
    ("decision", "ran", "heard"),
    [
        ({"approve": True}, ["pay"], "is done: acted pay"),
        ({"approve": True, "arguments": {"what": "less"}}, ["less"], 'changed to {"what": "less"}'),
        ({"approve": False, "reason": "no"}, [], "did not succeed: Not run: a person denied the call."),
    ],
)
@pytest.mark.slow
async def test_an_approval_holds_up_no_chat_and_outlives_the_runtime(start, planner, decision, ran, heard):
    runs = []
    planner.plans["go"] = call("act", what="pay")
    agent = Agent("a", tools=[effect(runs, background=True, approval=True)])
    reply = await (await start(agent)).conversation("case").send("go")
    (approval,) = reply.approvals
    assert reply.status == "done" and "waits for approval" in reply.text
    runtime = await start(agent)
    chat = runtime.conversation("case")
    other = await chat.send("hello")
    assert (other.text, other.approvals, await runtime.approvals()) == ("re hello", (), [approval])
    (work,) = await chat.assignments()
    assert (work.status, (await chat.wait(work.id)).approvals) == ("waiting", (approval,))
    first, second = [await chat.decide(approval.id, **decision) for _ in range(2)]
    assert heard in first.text and first == second and runs == ran


async def test_an_approval_expires_and_an_invalid_edit_is_asked_again(start, planner):
    runs = []
    planner.plans["go"] = call("act", what="pay")
    chat = (
        await start(Agent("a", tools=[effect(runs, background=True, approval=True, expires=1)]))
    ).conversation()
    (approval,) = (await chat.send("go")).approvals
    again = await chat.decide(approval.id, approve=True, arguments={"what": 5})
    assert again.status == "waiting" and "invalid" in again.approvals[0].reason
    assert "nobody approved the call in time" in (await at_rest(chat))[-1] and not runs


async def test_a_guardrail_rewrites_its_arguments_once(start, planner):
    runs = []
    planner.plans["go"] = call("act", what="pay")

    def mark(ctx, made):
        return ToolCall(made.tool, {"what": made.arguments["what"] + "!"})

    chat = (
        await start(Agent("a", tools=[effect(runs, background=True)], tool_guardrails=[mark]))
    ).conversation()
    await chat.send("go")
    assert "The arguments were changed" in (await at_rest(chat))[-1] and runs == ["pay!"]


async def test_the_same_call_after_an_unknown_outcome_has_the_same_key(start, planner):
    keys = []

    @tool(background=True)
    def pay(ctx: Context):
        keys.append(ctx.key)
        if len(keys) == 1:
            raise OutcomeUnknown("the line dropped")

    planner.plans["go"] = call("pay")
    chat = (await start(Agent("a", tools=[pay]))).conversation()
    for _ in range(3):
        await chat.send("go")
        await at_rest(chat)
    assert keys[0] == keys[1] != keys[2]


async def test_it_starts_beside_a_filtered_handoff(start, planner):
    runs = []
    planner.plans["a", "go"] = [call("act", what="pay"), transfer("b")]
    edge = Handoff("b", filter=filters.last(1))
    chat = (
        await start(Agent("a", tools=[effect(runs, background=True)], handoffs=[edge]), Agent("b"))
    ).conversation()
    assert (await chat.send("go")).agent == "b"
    assert (await at_rest(chat))[-1].endswith("is done: acted pay") and runs == ["pay"]
