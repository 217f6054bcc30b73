import asyncio

import pytest
from dialogue_kit import Crew, Held, ask, check, message, times_seen
from helpers import asked, collect, everything, outline
from later_kit import at_rest, events_of
from pydantic import BaseModel
from workflow_kit import effect, reach

from callboard import (
    Agent,
    Blocked,
    Busy,
    Conflict,
    InvalidInput,
    Limits,
    NotFound,
    Person,
    Team,
    TeamError,
    TurnFailed,
    Worker,
    WorkerAsked,
    filters,
    tool,
    workflow,
)
from callboard.messages import bounds
from callboard.supervisor.routing.state import EventLog
from callboard.testing import Answer, assign, call, faults, transfer


@pytest.fixture
def leading(start):
    async def open_chat(crew, coder=None, mode=None, team=None, **edge):
        lead = Agent("lead", workers=[Worker("coder", supervise=True, **edge)])
        coder = coder or Agent("coder", tools=[effect([])])
        return (await start(lead, coder, play=crew, mode=mode, **(team or {}))).conversation("job")

    return open_chat


def standing(assignments):
    return [(one.handle, one.status) for one in assignments]


async def test_a_team_that_does_not_supervise_gets_no_new_tools(start, emulator):
    crew = Crew(lead=[assign("coder", "fix")], coder=["fixed"])
    reply = (
        await (await start(Agent("lead", workers=["coder"]), Agent("coder"), play=crew))
        .conversation()
        .send("go")
    )
    assert reply.text == "fixed"
    assert [request.tools for request in emulator.requests] == [
        ("assign_to_coder",),
        (),
        ("assign_to_coder",),
    ]


async def test_a_worker_that_is_sent_back_remembers_its_work(leading, emulator, mode):
    crew = Crew(
        lead=[[assign("coder", "fix a"), assign("coder", "fix b")], message("coder-2", "add a test")],
        coder=[lambda request: call("act", what=request.last.text[-1])] * 2 + ["fixed"] * 2 + ["tested"],
    )
    chat = await leading(crew, mode=mode)
    assert (await chat.send("go")).text == "coder-2 answered: tested"
    assert [one.text for one in asked(emulator, "lead")[1].results] == [
        "coder-1 answered: fixed",
        "coder-2 answered: fixed",
    ]
    assert outline(asked(emulator, "coder")[-1]) == [
        ("user", "go"),
        ("user", "[Note from lead]\nYour task: fix b"),
        ("call", "act"),
        ("result", "acted b"),
        ("assistant", "fixed"),
        ("user", "[Note from lead]\nYour task: add a test"),
    ]
    _, second, third = await chat.assignments()
    assert (third.handle, third.follows, third.status) == ("coder-2", second.id, "done")
    calls, results = await events_of(chat, "tool_call"), await events_of(chat, "tool_result")
    assert {one.call for one in calls} == {one.call for one in results}


async def test_a_question_is_answered_in_a_later_turn_after_a_restart(leading, emulator, mode):
    crew = Crew(
        lead=[assign("coder", "fix"), "Tabs or spaces?"], coder=[[call("act", what="x"), ask("tabs?")]]
    )
    chat = await leading(crew, mode=mode)
    assert (await chat.send("go")).status == "done"
    assert asked(emulator, "lead")[-1].last.text.startswith("coder-1 asks: tabs?")
    assert standing(await chat.assignments()) == [("coder-1", "asked")]
    crew.add("lead", message("coder-1", "tabs"))
    chat = await leading(crew, mode=mode)
    assert (await chat.send("tabs, please")).text == "coder-1 answered: acted x | tabs"
    assert [kind for kind, _ in outline(asked(emulator, "coder")[-1])][2:] == [
        "call",
        "call",
        "result",
        "result",
    ]
    assert standing(await chat.assignments()) == [("coder-1", "asked"), ("coder-1", "done")]


async def test_a_correction_is_answered_at_once_and_seen_once_before_the_next_call(leading, emulator, mode):
    step = Held(call("act", what="x"))
    crew = Crew(lead=[assign("coder", "fix")], coder=[step, call("act", what="y"), "fixed"])
    chat = await leading(crew, mode=mode, background=True)
    assert (await chat.send("go")).text.startswith("Started in the background, as coder-1.")
    await step.asked()
    crew.add("lead", message("coder-1", "use tabs"))
    assert (await chat.send("tell it")).text.startswith("Sent. coder-1 is still at work")
    step.release()
    assert "(coder-1, " in (await at_rest(chat))[-1]
    assert [times_seen(one, "use tabs") for one in asked(emulator, "coder")] == [0, 1, 1]
    assert outline(asked(emulator, "coder")[1])[-2:] == [
        ("result", "acted x"),
        ("user", "[Note from lead]\nA message about your task: use tabs"),
    ]
    assert standing(await chat.assignments()) == [("coder-1", "done")]
    (event,) = await events_of(chat, "correction")
    delivery = await chat.delivery(event.envelope)
    assert (delivery.kind, delivery.sender, delivery.recipient, delivery.text) == (
        "correction",
        "lead",
        "coder",
        "use tabs",
    )


async def test_a_correction_that_comes_during_the_last_answer_is_still_read(leading, emulator, mode):
    last = Held("fixed")
    chat = await leading(Crew(lead=[assign("coder", "fix")], coder=[last, "fixed, with tabs"]), mode=mode)
    await chat.post("go")
    await last.asked()
    await chat.tell("coder-1", "use tabs", by="ada")
    last.release()
    assert (await chat.wait()).text == "coder-1 answered: fixed, with tabs"
    assert [times_seen(one, "use tabs") for one in asked(emulator, "coder")] == [0, 1]
    assert len(await events_of(chat, "return")) == 1
    assert [(one.by, one.sender) for one in await events_of(chat, "correction")] == [("ada", "user")]
    assert (await chat.summary()).usage.model_calls == 4
    with pytest.raises(Conflict, match="has ended as 'done'"):
        await chat.tell("coder-1", "too late")


async def test_a_correction_that_comes_first_takes_the_place_of_a_question(leading, emulator):
    question = Held(ask("tabs?"))
    chat = await leading(Crew(lead=[assign("coder", "fix")], coder=[question, "fixed"]))
    await chat.post("go")
    await question.asked()
    await chat.tell("coder-1", "use tabs")
    question.release()
    assert (await chat.wait()).text == "coder-1 answered: fixed"
    assert "Not asked: a message for you came first" in everything(asked(emulator, "coder")[-1])


async def test_two_messages_at_once_are_a_follow_up_and_a_correction(leading, emulator):
    crew = Crew(
        lead=[assign("coder", "fix"), [message("coder-1", "first"), message("coder-1", "second")]],
        coder=["fixed", "again"],
    )
    reply = await (await leading(crew)).send("go")
    assert reply.text.startswith("coder-1 answered: again | Sent.")
    assert [text.rpartition(": ")[2] for _, text in outline(asked(emulator, "coder")[-1])[-2:]] == [
        "first",
        "second",
    ]


async def test_a_message_reaches_a_worker_that_waits_on_its_own_worker(start, emulator):
    slow = Held("tested")
    crew = Crew(lead=[assign("coder", "fix")], coder=[assign("tester", "test"), "fixed"], tester=[slow])
    agents = Agent("lead", workers=["coder"]), Agent("coder", workers=["tester"]), Agent("tester")
    chat = (await start(*agents, play=crew)).conversation()
    await chat.post("go")
    await slow.asked()
    await chat.tell((await chat.assignments())[0].id, "use tabs")
    slow.release()
    assert (await chat.wait()).text == "fixed"
    assert [times_seen(one, "use tabs") for one in emulator.requests] == [0, 0, 0, 1, 0]


async def test_a_message_is_no_approval(leading, emulator):
    runs = []
    crew = Crew(lead=[assign("coder", "fix")], coder=[call("act", what="pay"), "paid"])
    chat = await leading(crew, Agent("coder", tools=[effect(runs, approval=True)]))
    (approval,) = (await chat.send("go")).approvals
    await chat.tell("coder-1", "approved")
    assert ((await chat.summary()).status, runs) == ("waiting", [])
    await chat.decide(approval.id, approve=False)
    assert (runs, times_seen(asked(emulator, "coder")[-1], ": approved")) == ([], 1)


async def test_what_a_cancelled_worker_had_not_read_comes_with_the_follow_up(leading, emulator, mode):
    step = Held("never")
    crew = Crew(lead=[assign("coder", "fix")], coder=[["halfway", call("act", what="x")], step, "fixed"])
    chat = await leading(crew, mode=mode)
    await chat.post("go")
    await step.asked()
    await chat.tell("coder-1", "use tabs")
    crew.add("lead", message("coder-1", "go on"))
    await chat.cancel(assignment=(await chat.assignments())[0].id)
    assert (await chat.wait()).text == "coder-1 answered: fixed"
    told = asked(emulator, "lead")[1].last.text
    assert "will read with the next one: 1." in told and "Its last text: halfway" in told
    assert [text.rpartition(": ")[2] for _, text in outline(asked(emulator, "coder")[-1])[-2:]] == [
        "use tabs",
        "go on",
    ]


async def test_a_follow_up_has_the_first_task_although_that_was_cancelled_unread(start, emulator):
    blocked = asyncio.Event()

    async def slow_once(ctx, text):
        if not blocked.is_set():
            blocked.set()
            await asyncio.Future()

    crew = Crew(lead=[assign("coder", "fix"), message("coder-1", "go on")], coder=["fixed"])
    lead = Agent("lead", workers=[Worker("coder", supervise=True)])
    chat = (await start(lead, Agent("coder", input_guardrails=[slow_once]), play=crew)).conversation()
    await chat.post("go")
    await blocked.wait()
    await chat.cancel(assignment=(await chat.assignments())[0].id)
    await chat.wait()
    assert [text.rpartition(": ")[2] for _, text in outline(asked(emulator, "coder")[0])] == [
        "go",
        "fix",
        "go on",
    ]


async def test_a_worker_at_its_limit_returns_its_last_text_and_gets_the_same_limit_again(leading, emulator):
    steps = [[f"step {number}", call("act", what="x")] for number in range(4)]
    crew = Crew(lead=[assign("coder", "fix"), message("coder-1", "go on")], coder=steps)
    chat = await leading(crew, limits=Limits(model_calls=2))
    reply = await chat.send("go")
    assert "limit of model_calls=2" in reply.text and "Its last text: step 3" in reply.text
    assert "Its last text: step 1" in asked(emulator, "lead")[1].last.text
    assert times_seen(asked(emulator, "coder")[-1], "acted x") == 3


async def test_a_correction_is_seen_once_across_a_retry(leading, emulator):
    stuck = Held("never")
    chat = await leading(Crew(lead=[assign("coder", "fix")], coder=[stuck, "fixed"]), timeout=1, retries=1)
    await chat.post("go")
    await stuck.asked()
    await chat.tell("coder-1", "use tabs")
    assert (await chat.wait()).text == "coder-1 answered: fixed"
    assert times_seen(asked(emulator, "coder")[-1], "use tabs") == 1


async def test_a_correction_outlives_a_restart(leading, emulator, mode):
    stuck = Held("never")
    crew = Crew(lead=[assign("coder", "fix")], coder=[stuck, "fixed"])
    chat = await leading(crew, mode=mode)
    await chat.post("go")
    await stuck.asked()
    await chat.tell("coder-1", "use tabs")
    assert (await (await leading(crew, mode=mode)).wait()).text == "coder-1 answered: fixed"
    assert times_seen(asked(emulator, "coder")[-1], "use tabs") == 1


async def test_messages_pass_the_edges_redaction_and_the_workers_guardrails(leading, emulator):
    def guard(ctx, text):
        if "forbidden" in text:
            raise Blocked("no")
        return text.replace("darn", "gosh")

    step = Held(call("act", what="x"))
    crew = Crew(lead=[assign("coder", "fix")], coder=[step, ask("which?"), "fixed"])
    coder = Agent("coder", tools=[effect([])], input_guardrails=[guard])
    chat = await leading(crew, coder, background=True, filter=filters.redact(r"\d{4}"))
    await chat.send("go")
    await step.asked()
    crew.add("lead", message("coder-1", "darn card 1111"), "sent", message("coder-1", "darn card 3333"))
    await chat.send("tell it")
    told, blocked = await chat.tell("coder-1", "darn card 2222"), await chat.tell("coder-1", "forbidden")
    step.release()
    await at_rest(chat)
    last = asked(emulator, "coder")[-1]
    assert times_seen(last, "gosh card [redacted]") == 3
    assert not any(word in everything(last) for word in ("1111", "2222", "3333", "darn", "forbidden"))
    assert (await chat.delivery(told)).received.text == "gosh card [redacted]"
    assert (await chat.delivery(blocked)).received.text is None
    assert (await chat.delivery((await events_of(chat, "correction"))[0].envelope)).is_text_redacted


async def test_a_question_passes_the_output_guardrails(leading):
    coder = Agent("coder", output_guardrails=[lambda ctx, text: text.replace("hunter2", "***")])
    chat = await leading(Crew(lead=[assign("coder", "fix")], coder=[ask("is it hunter2?")]), coder)
    assert (await chat.send("go")).text.startswith("coder-1 asks: is it ***?")
    assert "hunter2" not in str(await chat.export())


async def test_questions_have_a_bound(leading, emulator):
    most = bounds.QUESTIONS
    crew = Crew(
        lead=[assign("coder", "fix"), *[message("coder-1", "yes")] * most], coder=[ask("sure?")] * (most + 1)
    )
    assert "used up your questions" in (await (await leading(crew)).send("go")).text


async def test_a_handle_works_only_for_its_assigner(start, emulator):
    edge = Worker("coder", supervise=True)
    crew = Crew(
        lead=[assign("coder", "fix"), transfer("other")],
        other=[[message("coder-1", "hi"), check("coder-1"), message("nobody", "hi")]],
        coder=["fixed"],
    )
    agents = Agent("lead", workers=[edge], handoffs=["other"]), Agent("other", workers=[edge]), Agent("coder")
    reply = await (await start(*agents, play=crew)).conversation().send("go")
    assert reply.text.count("Error: you have no worker") == 3
    assert len(asked(emulator, "coder")) == 1


async def test_checking_and_listing_tell_the_same_story(leading, emulator):
    step = Held(ask("tabs?"))
    crew = Crew(lead=[assign("coder", "fix")], coder=[["reading the code", call("act", what="x")], step])
    chat = await leading(crew, background=True)
    await chat.send("go")
    await step.asked()
    for stands in ("is running", "has asked a question"):
        crew.add("lead", [check("coder-1"), call("list_background_work")])
        checked, listed = (await chat.send("how is it?")).text.split(" | ")
        assert checked == listed and checked.startswith(f"coder-1: coder (fix) {stands}")
        assert "Last tools: act (ok)." in checked
        assert checked.endswith("reading the code" if stands == "is running" else "tabs?")
        step.release()
        await at_rest(chat)
    assert len(asked(emulator, "coder")) == 2


async def test_a_handle_cancels_background_work_which_can_then_go_on(leading):
    stuck = Held("never")
    crew = Crew(lead=[assign("coder", "fix")], coder=[stuck, "fixed"])
    chat = await leading(crew, background=True)
    await chat.send("go")
    await stuck.asked()
    crew.add("lead", call("cancel_background_work", id="coder-1"), message("coder-1", "go on after all"))
    await chat.send("stop")
    assert (await at_rest(chat))[-1].endswith("is done: fixed")
    assert standing(await chat.assignments()) == [("coder-1", "cancelled"), ("coder-1", "done")]


async def test_the_users_steering_leaves_background_workers_alone(leading):
    work, thinking = Held("fixed"), Held("never")
    chat = await leading(Crew(lead=[assign("coder", "fix"), thinking], coder=[work]), background=True)
    await chat.post("go")
    await thinking.asked()
    await chat.send("no, wait", when_busy="interrupt")
    work.release()
    assert (await at_rest(chat))[-1].endswith("is done: fixed")


async def test_a_worker_supervises_background_workers_of_its_own(start, emulator):
    waits = [Held(call("act", what="x")), Held(call("act", what="y"))]
    crew = Crew(
        lead=[assign("senior", "ship")],
        senior=[assign("coder", "fix"), waits[0], message("coder-1", "tabs"), waits[1], "shipped"],
        coder=[ask("tabs?"), "fixed"],
    )
    senior = Agent("senior", tools=[effect([])], workers=[Worker("coder", supervise=True, background=True)])
    chat = (await start(Agent("lead", workers=["senior"]), senior, Agent("coder"), play=crew)).conversation()
    await chat.post("go")
    for wait, ended in zip(waits, ({"asked": 1}, {"done": 1}), strict=True):
        await reach(chat, **ended)
        wait.release()
    assert await at_rest(chat) == ["shipped"]
    last = asked(emulator, "senior")[-1]
    assert (times_seen(last, "asks: tabs?"), times_seen(last, "is done: fixed")) == (1, 1)
    assert (await chat.wait((await chat.assignments())[-1].id)).status == "done"


async def test_a_follow_up_past_the_fan_out_is_not_sent(leading, emulator):
    crew = Crew(
        lead=[
            assign("coder", "fix a"),
            [assign("coder", "fix b"), assign("coder", "fix c"), message("coder-1", "refused")],
            message("coder-1", "again"),
        ]
    )
    chat = await leading(crew, team={"limits": Limits(fan_out=1)})
    await chat.send("go")
    assert asked(emulator, "lead")[2].last.text.startswith("Not run: only 1")
    assert times_seen(asked(emulator, "coder")[-1], "refused") == 0
    assert [one.handle for one in await chat.assignments()] == ["coder-1", "coder-2", None, "coder-1"]


async def test_a_closed_edge_takes_no_follow_up(leading):
    crew = Crew(lead=[assign("coder", "fix")], coder=["fixed"])
    chat = await leading(crew, when=lambda ctx: not ctx.data.get("closed"))
    await chat.send("go")
    crew.add("lead", message("coder-1", "more"))
    assert (await chat.send("more", data={"closed": True})).text.startswith("Not sent: coder-1 has ended")


async def test_a_fork_answers_the_question_in_its_own_way(leading):
    crew = Crew(lead=[assign("coder", "fix"), "?"], coder=[ask("tabs?")])
    chat = await leading(crew)
    await chat.send("go")
    fork = await chat.fork()
    for one, answer in ((chat, "tabs"), (fork, "spaces")):
        crew.add("lead", message("coder-1", answer))
        assert (await one.send("answer")).text == f"coder-1 answered: {answer}"


class Ticket(BaseModel):
    number: int


@pytest.mark.parametrize("session", [None, "mine"])
async def test_a_workflow_answers_a_question(start, emulator, mode, session):
    @workflow(workers=[Worker("coder", supervise=True, input=Ticket)], tools=[effect([], approval=True)])
    async def flow(ctx, text):
        try:
            return await ctx.assign("coder", Ticket(number=7), session=session)
        except WorkerAsked as asking:
            await ctx.call("act", what=asking.question)
            return await ctx.assign("coder", "tabs", session=asking.session)

    crew = Crew(coder=[ask("tabs?")])
    chat = (await start(flow, Agent("coder"), play=crew, mode=mode)).conversation("job")
    (approval,) = (await chat.send("go")).approvals
    chat = (await start(flow, Agent("coder"), mode=mode)).conversation("job")
    assert (await chat.decide(approval.id, approve=True)).text == "tabs"
    assert approval.arguments == {"what": "tabs?"}
    assert standing(await chat.assignments()) == [("coder-1", "asked"), ("coder-1", "done")]


async def test_a_workflow_corrects_its_background_worker(start, emulator):
    @workflow(workers=[Worker("coder", supervise=True, background=True)])
    async def flow(ctx, text):
        return (
            "noted" if text.startswith("The background") else await ctx.assign("coder", text, session="one")
        )

    step = Held("fixed")
    chat = (await start(flow, Agent("coder"), play=Crew(coder=[step, "tabs"]))).conversation()
    started = await chat.send("fix")
    await step.asked()
    assert (await chat.send("use tabs")).text == started.text
    step.release()
    await at_rest(chat)
    assert [one.result for one in await chat.assignments()] == ["tabs"]


async def test_an_assignment_that_waits_for_its_session_gets_its_own_corrections(start, emulator):
    @workflow(workers=["coder"])
    async def flow(ctx, text):
        return str(await asyncio.gather(*(ctx.assign("coder", task, session="one") for task in "ab")))

    first = Held("did a")
    chat = (await start(flow, Agent("coder"), play=Crew(coder=[first, "did b"]))).conversation()
    await chat.post("go")
    await first.asked()
    await chat.tell((await chat.assignments())[1].id, "use tabs")
    first.release()
    assert (await chat.wait()).text == "['did a', 'did b']"
    assert [times_seen(one, "use tabs") for one in emulator.requests] == [0, 1]


async def test_a_message_that_cannot_be_read_is_refused(start):
    stuck = Held("never")
    crew = Crew(lead=[[assign("coder", "fix"), assign("ada", "look")]], coder=[stuck])
    agents = Agent("lead", workers=["coder", "ada"]), Agent("coder"), Person("ada")
    runtime = await start(*agents, play=crew)
    chat = runtime.conversation("job", owner="one")
    await chat.post("go")
    await stuck.asked()
    coder, person = await chat.assignments()
    for error, arguments in (
        (NotFound, ("coder-1", "hi")),
        (Conflict, (person.id, "hi")),
        (InvalidInput, (coder.id, " ")),
        (InvalidInput, (coder.id, "x" * (bounds.MESSAGE_CHARACTERS + 1))),
    ):
        with pytest.raises(error):
            await chat.tell(*arguments)
    with pytest.raises(NotFound):
        await runtime.conversation("job", owner="another").tell(coder.id, "hi")
    for _ in range(bounds.QUEUED_MESSAGES):
        await chat.tell(coder.id, "hi")
    with pytest.raises(Busy):
        await chat.tell(coder.id, "hi")
    await chat.cancel()
    assert not [one for one in await collect(chat.events(view="user")) if one.type == "correction"]


async def test_a_correction_does_not_withdraw_the_text_being_streamed(leading):
    crew = Crew(lead=[assign("coder", "fix")], coder=[Answer("word " * 30, chunk_delay=0.02), "again"])
    chat, events = await leading(crew), []
    async for event in chat.stream("go"):
        if event.type == "text" and not any(one.type == "text" for one in events):
            await chat.tell("coder-1", "use tabs")
        events.append(event)
    assert "text_reset" not in [one.type for one in events]


@pytest.mark.parametrize(
    ("edge", "remark"),
    [
        ({"limits": Limits(model_calls=100)}, "model_calls=100: the whole turn ends at 50"),
        ({"limits": Limits(seconds=3600)}, "seconds=3600"),
        ({"timeout": 900}, "timeout=900"),
    ],
)
def test_a_limit_that_a_worker_cannot_reach_is_pointed_out(edge, remark, recwarn):
    def team(**more):
        return Team(Agent("lead", workers=[Worker("coder", **edge, **more)]), Agent("coder"), model="gpt-5.4")

    team(background=True)
    assert not recwarn
    with pytest.warns(UserWarning, match=remark):
        team()


def test_a_tool_cannot_have_the_name_of_a_built_in_one():
    coder = Agent("coder", tools=[tool(lambda: None, name="ask_assigner")])
    with pytest.raises(TeamError, match="'ask_assigner'"):
        Team(Agent("lead", workers=[Worker("coder", supervise=True)]), coder, model="gpt-5.4")


@pytest.mark.slow
async def test_a_dialogue_on_ray(start, emulator):
    step = Held(call("act", what="x"))
    crew = Crew(lead=[assign("coder", "fix"), message("coder-1", "tabs")], coder=[step, ask("tabs?")])
    agents = Agent("lead", workers=[Worker("coder", supervise=True)]), Agent("coder", tools=[effect([])])
    chat = (await start(*agents, play=crew, address=None)).conversation()
    await chat.post("go")
    await step.asked()
    await chat.tell("coder-1", "be brief")
    step.release()
    assert (await chat.wait()).text == "coder-1 answered: tabs"
    assert times_seen(asked(emulator, "coder")[-1], "be brief") == 1


async def test_what_was_said_beside_a_worker_comes_after_its_work(leading, emulator, mode):
    step = Held(call("act", what="x"))
    crew = Crew(lead=[assign("coder", "fix"), "started", "noted"], coder=[step, "fixed", "again"])
    chat = await leading(crew, mode=mode, background=True)
    await chat.send("go")
    await chat.send("meanwhile")
    crew.add("lead", message("coder-1", "more"))
    step.release()
    await at_rest(chat)
    crew.add("lead", message("coder-1", "once more"))
    chat = await leading(crew, mode=mode, background=True)  # The session is built anew, from the journal.
    await chat.send("and now")
    await at_rest(chat)
    *_, worked, sent_back, restored = map(outline, asked(emulator, "coder"))
    assert sent_back[: len(worked)] == worked and restored[: len(sent_back)] == sent_back
    assert ("user", "meanwhile") in sent_back[len(worked) :]


async def test_a_question_that_a_retry_cuts_short_is_answered_once(start, emulator, mode):
    crew = Crew(
        lead=[assign("coder", "fix"), message("coder-1", "tabs")],
        coder=[ask("tabs?"), [ask("how wide?"), call("hang")], "fixed"],
    )

    async def hang():
        await asyncio.Future()

    lead = Agent("lead", workers=[Worker("coder", supervise=True, timeout=1, retries=1)])
    chat = (await start(lead, Agent("coder", tools=[hang]), play=crew, mode=mode)).conversation()
    assert (await chat.send("go")).text == "coder-1 answered: fixed"
    assert asked(emulator, "coder")[-1].results[0].text == "No answer came to this question."


def with_senior(**edge):
    senior = Agent("senior", tools=[effect([])], workers=[Worker("coder", supervise=True, background=True)])
    lead = Agent("lead", workers=[Worker("senior", **edge), Worker("coder", supervise=True)])
    return lead, senior, Agent("coder")


async def test_a_lead_is_not_asked_to_answer_under_anothers_handle(start):
    question = Held(ask("tabs?"))
    crew = Crew(lead=[assign("senior", "ship")], senior=[assign("coder", "fix"), "begun"], coder=[question])
    chat = (await start(*with_senior(), play=crew)).conversation()
    await chat.send("go")
    question.release()
    note = (await at_rest(chat))[-1]
    assert "(senior's coder-1, " in note and "Only senior can answer" in note and "you answer" not in note


async def test_an_outcome_that_its_assigner_never_read_goes_to_the_member_in_control(start):
    stuck = Held("never")
    crew = Crew(lead=[assign("senior", "ship")], senior=[assign("coder", "fix"), stuck], coder=["fixed"])
    chat = (await start(*with_senior(), play=crew)).conversation()
    await chat.post("go")
    await stuck.asked()
    await reach(chat, done=1)
    await chat.cancel(assignment=(await chat.assignments())[0].id)
    assert " ".join(await at_rest(chat)).count("is done: fixed") == 1


async def test_an_assigner_hears_of_messages_that_will_never_be_read(start):
    stuck = Held("never")
    crew = Crew(lead=[assign("coder", "fix")], coder=[stuck])
    chat = (await start(Agent("lead", workers=["coder"]), Agent("coder"), play=crew)).conversation()
    await chat.post("go")
    await stuck.asked()
    (worker,) = await chat.assignments()
    await chat.tell(worker.id, "use tabs")
    await chat.cancel(assignment=worker.id)
    assert "Messages that it did not get to read: 1." in (await chat.wait()).text


async def test_a_tell_to_a_queued_assignment_outlives_a_retry_of_the_turn(start, emulator):
    fails = [True]
    trigger = Held("now")

    @workflow(workers=["coder", "timer"])
    async def flow(ctx, text):
        both = asyncio.gather(*(ctx.assign("coder", task, session="one") for task in "ab"))
        await ctx.assign("timer", "wait")
        if fails:
            raise RuntimeError("a bug")
        return str(await both)

    stuck = Held("never")
    crew = Crew(coder=[stuck, "did a", "did b"], timer=[trigger])
    chat = (await start(flow, Agent("coder"), Agent("timer"), play=crew)).conversation()
    await chat.post("go")
    await stuck.asked()
    for one in (await chat.assignments())[1:]:
        await chat.tell(one.id, f"mind {one.task}")
    trigger.release()
    with pytest.raises(TurnFailed):
        await chat.wait()
    fails.clear()
    assert (await chat.retry()).text == "['did a', 'did b']"
    last = asked(emulator, "coder")[-1]
    assert [times_seen(last, "mind a"), times_seen(last, "mind b")] == [1, 1]


async def test_a_correction_that_is_repeated_under_its_id_is_read_once(leading, emulator, monkeypatch):
    step = Held(call("act", what="a"))
    chat = await leading(Crew(lead=[assign("coder", "fix")], coder=[step, "fixed"]))
    await chat.post("go")
    await step.asked()
    envelopes = {await chat.tell("coder-1", "use tabs", id="go") for _ in range(2)}
    with pytest.raises(Conflict, match="another correction"):
        await chat.tell("coder-1", "use spaces", id="go")
    step.release()
    await chat.wait()
    with monkeypatch.context() as patch:
        patch.delattr(EventLog, "__iter__")  # A repeat must not cost more in a long conversation.
        assert envelopes == {await chat.tell("coder-1", "use tabs", id="go")}
    assert times_seen(asked(emulator, "coder")[-1], "use tabs") == 1


@pytest.mark.slow
async def test_an_answer_is_given_once_when_the_leads_turn_is_retried(leading, emulator):
    crew = Crew(
        lead=[assign("coder", "fix"), message("coder-1", "tabs"), faults.quota()],
        coder=[ask("how?"), "fixed"],
    )
    chat = await leading(crew)
    with pytest.raises(TurnFailed):
        await chat.send("go")
    assert (await chat.retry()).text == "coder-1 answered: fixed"
    assert standing(await chat.assignments()) == [("coder-1", "asked"), ("coder-1", "done")]
