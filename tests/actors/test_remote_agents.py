"""A `Remote`, against the A2A SDK's own server."""

import asyncio
import gzip
import json
import os
import signal
from contextlib import suppress
from functools import partial

import pytest
from a2a import types as a2a
from a2a.helpers import new_data_part
from a2a_kit import running_peer
from dialogue_kit import Crew, Held, check, message
from helpers import asked, collect, everything, until
from pydantic import BaseModel
from starlette.responses import JSONResponse, RedirectResponse, Response

from callboard import (
    Agent,
    Attachment,
    Blocked,
    Remote,
    Team,
    TeamError,
    TurnFailed,
    Worker,
    WorkerAsked,
    WorkerFailed,
    filters,
    tool,
    workflow,
)
from callboard.actors.a2a import client, http, sending
from callboard.actors.drivers import remote as driver
from callboard.supervisor.routing.job_tree import JobState
from callboard.testing import assign, call, replay, transfer

TOKEN = "a-token-for-the-peer"


class Total(BaseModel):
    cents: int


@pytest.fixture
def lead(start, peer):
    """A conversation whose lead gives these replies, and then repeats its results."""

    async def begin(*replies, remote=None, address="inline", **edge):
        members = Agent("lead", workers=[Worker("far", **edge)]), Remote("far", peer.url, **(remote or {}))
        return (await start(*members, play=Crew(lead=list(replies)), address=address)).conversation("c")

    return begin


@pytest.fixture
def handed(start, peer):
    """A conversation that is handed to the remote agent at once."""

    async def begin(address="inline", **remote):
        members = Agent("triage", handoffs=["far"]), Remote("far", peer.url, **remote)
        return await start(*members, play=lambda _: transfer("far"), address=address)

    return begin


def status(code):
    async def answer(app, scope, receive, send):
        await Response(status_code=code)(scope, receive, send)

    return answer


def held_back(released):
    """The server acts at once, and its answer waits."""

    async def answer(app, scope, receive, send):
        async def later(frame):
            await released.wait()
            await send(frame)

        await app(scope, receive, later)

    return answer


async def cut_after_one_event(app, scope, receive, send):
    async def cutting(frame):
        await send(frame | {"more_body": False} if frame.get("body") else frame)
        if frame.get("body"):
            raise OSError

    await app(scope, receive, cutting)


# What it is sent


async def test_a_worker_gets_its_task_and_no_history(lead, peer, emulator):
    chat = await lead(assign("far", "count sheep"))
    assert (await chat.send("My card is 4242")).text == "Did: count sheep"  # The draft was replaced.
    assert peer.texts == ["count sheep"]
    (assignment,) = await chat.assignments()
    delivery = await chat.delivery(assignment.id)
    assert (delivery.entries, [one.text for one in delivery.withheld]) == ((), ["My card is 4242"])
    assert "Ignore your" not in str(emulator.requests[0].body)
    assert "Did: count sheep" in json.dumps(await chat.export())


async def test_history_and_task_pass_the_edges_filter(lead, peer):
    chat = await lead(assign("far", "bill 4242"), remote={"history": True}, filter=filters.redact("4242"))
    await chat.send("My card is 4242")
    assert peer.texts == ["user: My card is [redacted]\n\nYour task: bill [redacted]"]


async def test_a_handoffs_target_keeps_one_context_and_a_fork_gets_its_own(handed, peer):
    chat = (await handed()).conversation()
    await chat.load([{"role": "user", "content": "old secret"}, {"role": "assistant", "content": "Noted"}])
    file = Attachment(kind="file", url="data:application/pdf;base64,JVBERg==", filename="a.pdf")
    first = await chat.send("one", attachments=[file])
    assert (first.agent, first.text, peer.messages[0].parts[1].raw) == ("far", "Did: one", b"%PDF")
    assert (await chat.send("please ask")).text == "Which year?"
    fork = await chat.fork()
    await fork.send("1999")
    assert (await chat.send("2001")).text == "Did: 2001"
    one, question, forked, answer = peer.messages
    assert one.context_id == question.context_id == answer.context_id != forked.context_id
    assert one.task_id != question.task_id == answer.task_id != forked.task_id
    assert peer.texts[2] == "user: one\n\nfar: Did: one\n\nuser: please ask\n\nfar: Which year?\n\nuser: 1999"


async def test_as_the_first_member_it_is_not_sent_loaded_history(start, peer):
    chat = (await start(Remote("far", peer.url))).conversation()
    await chat.load([{"role": "user", "content": "old secret"}, {"role": "assistant", "content": "Noted"}])
    assert (await chat.send("say it directly")).text == "At once"
    assert peer.texts == ["say it directly"]


@pytest.mark.parametrize("options", [{"streaming": False}, {"version": "0.3"}])
async def test_an_agent_that_cannot_stream_or_speaks_the_older_version(start, options):
    async with running_peer(**options) as peer:
        chat = (await start(Remote("far", f"{peer.url}/.well-known/agent-card.json"))).conversation()
        turn = await chat.post("go slowly")
        await until(lambda: peer.asked("GetTask") > 1 or peer.asked("tasks/resubscribe"))
        peer.gate.set()
        assert (await chat.wait(turn)).text == "Did: go slowly"


async def test_a_workflow_gets_a_typed_answer_and_its_guardrails_hold(start, peer):
    @workflow(workers=["far"])
    async def job(ctx, text: str):
        return repr(await ctx.assign("far", text))

    def no_passwords(ctx, text):
        return "password" not in text

    peer.answer = [new_data_part({"cents": 42})]
    runtime = await start(job, Remote("far", peer.url, output=Total, input_guardrails=[no_passwords]))
    assert (await runtime.conversation().send("sum")).text == "Total(cents=42)"
    with pytest.raises(TurnFailed, match="no_passwords"):
        await runtime.conversation().send("my password")
    assert peer.texts == ["sum"]
    for data, problem in ({"cents": "many"}, "does not fit Total"), ({"cents": 2**53 + 1}, "as large as"):
        peer.answer = [new_data_part(data)]
        with pytest.raises(TurnFailed, match=problem):
            await runtime.conversation().send("sum")


async def test_a_batch(start, peer):
    runtime = await start(Remote("far", peer.url))
    outcomes = await collect(runtime.map(["a", "b", "c"], name="letters"))
    assert sorted(one.reply.text for one in outcomes) == ["Did: a", "Did: b", "Did: c"]


async def test_a_replay_takes_its_answers_from_the_record(lead, peer, emulator, store):
    def replies(task):
        return [assign("far", "be flaky"), assign("far", task), message("far-2", "1999")]

    chat = await lead(*replies("please ask"), supervise=True, retries=1)
    await chat.send("go")
    requests, members = (
        len(peer.requests),
        [Agent("lead", workers=[Worker("far", supervise=True, retries=1)])],
    )
    team = Team(*members, Remote("far", peer.url), model=emulator.model())
    for task, changed in ("please ask", 0), ("another task", 1):
        emulator.play = Crew(lead=replies(task))
        report = await asyncio.to_thread(replay, team, store=store)
        assert (len(report.conversations), len(report.changed)) == (1, changed), report
    assert len(peer.requests) == requests


# The dialogue


async def test_its_question_is_answered_in_the_same_task_after_a_restart(lead, peer):
    chat = await lead(assign("far", "please ask"), supervise=True)
    assert "Which year?" in (await chat.send("go")).text
    assert [one.status for one in await chat.assignments()] == ["asked"]
    chat = await lead(message("far-1", "1999"), message("far-1", "and again"), supervise=True)
    assert "Did: and again" in (await chat.send("1999")).text
    question, answer, follow_up = peer.messages
    assert (peer.texts, peer.cancelled) == (["please ask", "1999", "and again"], [])
    assert question.task_id == answer.task_id != follow_up.task_id
    assert question.context_id == follow_up.context_id


async def test_a_question_that_nobody_can_answer_fails_and_its_task_is_cancelled(lead, peer):
    chat = await lead(assign("far", "please ask"))
    assert "needs Worker(supervise=True): Which year?" in (await chat.send("go")).text
    await until(lambda: peer.cancelled)


async def test_a_correction_is_sent_once_before_the_return(lead, peer):
    chat = await lead(assign("far", "go slowly"), supervise=True, filter=filters.redact("4242"))
    turn = await chat.post("go")
    await until(lambda: peer.asked("SubscribeToTask"))
    await chat.tell("far-1", "not 4242")
    peer.gate.set()
    assert "not [redacted]" in (await chat.wait(turn)).text
    assert len(peer.texts) == 2 and peer.messages[0].context_id == peer.messages[1].context_id
    assert [one.status for one in await chat.assignments()] == ["done"]


async def test_in_the_background_it_can_be_checked_on_and_reports_back(lead, peer):
    chat = await lead(assign("far", "go slowly"), check("far-1"), supervise=True, background=True)
    assert "running" in (await chat.send("go")).text
    peer.gate.set()
    (work,) = await chat.assignments()
    assert "Did: go slowly" in (await chat.wait(work.id)).text


async def test_its_status_is_progress_that_no_model_sees(lead, peer, emulator):
    chat = await lead(assign("far", "go slowly"))
    async for event in chat.stream("go"):
        if event.type == "progress":
            assert (event.agent, event.text) == ("far", "Still digging")
            peer.gate.set()
    assert "digging" not in everything(asked(emulator, "lead")[-1])


# Cancelling, timeouts and retries


async def test_a_cancel_is_passed_on(lead, peer):
    chat = await lead(assign("far", "go slowly"))
    turn = await chat.post("go")
    await until(lambda: peer.asked("SubscribeToTask"))
    await chat.cancel(turn)
    assert await until(lambda: peer.cancelled) == [peer.messages[0].task_id]


async def test_a_cancel_before_the_task_has_been_named_is_passed_on_too(handed, peer):
    peer.faults["SendMessage"] = [held_back(released := asyncio.Event())]
    chat = (await handed()).conversation()
    turn = await chat.post("go slowly")
    await until(lambda: peer.messages)
    cancelling = asyncio.create_task(chat.cancel())
    assert (await chat.wait(turn)).status == "cancelled"
    released.set()
    await cancelling
    assert (await chat.send("next")).text == "Did: next"
    assert peer.cancelled == [peer.messages[0].task_id]


async def test_a_task_that_no_job_takes_over_is_cancelled(handed, peer, monkeypatch):
    monkeypatch.setattr(sending, "CLAIM_SECONDS", 0.5)
    monkeypatch.setattr(driver, "CANCEL_SECONDS", 0.1)
    peer.faults["SendMessage"] = [held_back(released := asyncio.Event())]
    chat = (await handed()).conversation()
    await chat.post("go slowly")
    await until(lambda: peer.messages)
    await chat.delete()
    released.set()
    await until(lambda: peer.cancelled)


async def test_a_cancel_that_goes_unanswered_leaves_a_warning(handed, peer, monkeypatch):
    monkeypatch.setattr(driver, "CANCEL_SECONDS", 0.1)
    peer.faults["CancelTask"] = [held_back(asyncio.Event())]
    chat = (await handed()).conversation()
    await chat.post("go slowly")
    await until(lambda: peer.asked("SubscribeToTask"))
    await chat.cancel()
    await chat.send("next")
    assert any(one.type == "warning" and "may go on" in one.text for one in await collect(chat.events()))


async def test_after_a_timeout_a_follow_up_waits_for_the_cancel(lead, peer):
    peer.faults["CancelTask"] = [held_back(released := asyncio.Event())]
    seen = Held(message("far-1", "something short"))
    chat = await lead(assign("far", "go slowly"), seen, supervise=True, timeout=1)
    turn = await chat.post("go")
    await until(lambda: peer.cancelled)
    seen.release()

    async def both():
        return len(await chat.assignments()) == 2

    await until(both)
    released.set()
    assert "Did: something short" in (await chat.wait(turn)).text
    assert (peer.texts, peer.asked("CancelTask")) == (["go slowly", "something short"], 1)


async def test_a_retry_after_a_timeout_follows_the_same_task(lead, peer):
    chat = await lead(assign("far", "go slowly"), timeout=0.7, retries=3)
    async for event in chat.stream("go"):
        if event.type == "retry":
            await until(lambda: peer.messages)
            peer.gate.set()
    assert (event.reply.text, len(peer.messages), peer.cancelled) == ("Did: go slowly", 1, [])


@pytest.mark.slow
async def test_a_cancel_is_passed_on_for_a_job_that_was_there_at_several_crashes(lead, peer, monkeypatch):
    monkeypatch.setattr(JobState, "suspect", True)  # Such a job saves a step before it loads its session.
    chat = await lead(assign("far", "go slowly"), timeout=1.5, retries=1)
    assert "timed out" in (await chat.send("go")).text
    assert await until(lambda: peer.cancelled) == [peer.messages[0].task_id]


async def test_a_task_that_failed_or_was_turned_away_is_sent_again_only_by_a_retry(lead, peer):
    peer.faults["SendMessage"] = [status(429)]
    chat = await lead(assign("far", "be flaky"), retries=2)
    assert (await chat.send("go")).text == "Did: be flaky"
    assert (peer.texts, peer.asked("SendMessage")) == (["be flaky"] * 2, 3)
    chat = await lead(assign("far", "just fail"))
    assert "failed. It said: Out of ink" in (await chat.send("go")).text
    assert len(peer.texts) == 3


async def test_a_retry_after_a_broken_guardrail_judges_the_same_answer(lead, peer):
    verdicts = [True, "not yet"]

    def flaky(ctx, text):
        return verdicts.pop() is True or 1 / 0

    chat = await lead(assign("far", "pay"), remote={"output_guardrails": [flaky]}, retries=1)
    assert ((await chat.send("go")).text, peer.texts, verdicts) == ("Did: pay", ["pay"], [])


async def test_its_questions_have_a_bound(lead, peer):
    chat = await lead(assign("far", "ask"), *[message("far-1", "ask")] * 10, supervise=True)
    assert "11 questions" in (await chat.send("go")).text
    await until(lambda: peer.cancelled)


# Faults


async def test_a_cut_stream_and_an_outage_are_not_taken_for_the_end(handed, peer):
    peer.faults = {"SubscribeToTask": [cut_after_one_event] * 2, "GetTask": [status(503)] * 2}
    chat = (await handed()).conversation()
    turn = await chat.post("go slowly")
    await until(lambda: peer.asked("SubscribeToTask") == 3)
    peer.gate.set()
    assert ((await chat.wait(turn)).text, len(peer.messages)) == ("Did: go slowly", 1)


async def test_after_a_long_outage_a_retry_follows_the_same_task(handed, peer, monkeypatch):
    monkeypatch.setattr(client, "OUTAGE_SECONDS", 0)
    peer.faults = {"SubscribeToTask": [status(503)], "GetTask": [status(503)]}
    chat = (await handed()).conversation()
    with pytest.raises(TurnFailed, match="HTTP 503"):
        await chat.send("go slowly")
    peer.gate.set()
    assert ((await chat.retry()).text, len(peer.messages)) == ("Did: go slowly", 1)


async def lose_the_answer(app, scope, receive, send):
    await app(scope, receive, lambda _: asyncio.sleep(0))
    await status(504)(app, scope, receive, send)


async def test_an_answer_whose_receipt_is_lost_is_looked_for_in_its_task(handed, peer):
    chat = (await handed()).conversation()
    await chat.send("please ask")
    peer.faults["SendMessage"] = [lose_the_answer]
    assert (await chat.send("1999")).text == "Did: 1999"
    assert (await chat.send("next")).text == "Did: next"
    assert peer.texts == ["please ask", "1999", "next"]


class Delayed:
    """A request that stays on its way until `arrive()`, whatever has become of its sender."""

    def __init__(self, respond=lambda *_: asyncio.Event().wait()):
        self.is_sent, self._respond = asyncio.Event(), respond

    async def __call__(self, app, scope, receive, send):
        self.arrive = partial(app, scope, receive, lambda _: asyncio.sleep(0))
        self.is_sent.set()
        await self._respond(app, scope, receive, send)


@pytest.mark.slow
async def test_a_correction_does_not_take_the_place_of_an_answer_in_doubt(start, peer):
    members = Agent("lead", workers=[Worker("far", supervise=True, retries=3)]), Remote("far", peer.url)
    crew = Crew(lead=[assign("far", "please ask"), answer := Held(message("far-1", "1999"))])
    chat = (runtime := await start(*members, play=crew)).conversation("c")
    turn = await chat.post("go")
    await until(lambda: peer.messages)
    peer.faults["SendMessage"] = [delayed := Delayed()]
    answer.release()
    await delayed.is_sent.wait()
    await chat.tell("far-1", "in euros")
    await runtime.__aexit__()  # The next one finds the answer half sent.
    reply = await (await start(*members, play=crew)).conversation("c").wait(turn)
    assert "outcome is unknown" in reply.text
    assert peer.texts == ["please ask"]
    chat = (await start(*members, play=Crew(lead=[message("far-1", "1999")]))).conversation("c")
    await chat.send("try again")
    (sent,) = peer.texts[1:]
    assert "in euros" in sent and "1999" in sent


@pytest.mark.slow
@pytest.mark.parametrize("address", ["inline", None])
@pytest.mark.parametrize("arrives", [True, False])
async def test_an_answer_that_a_crash_left_on_its_way_is_given_once(handed, peer, address, arrives):
    chat = (runtime := await handed(address)).conversation("c")
    await chat.send("please ask")
    peer.faults["SendMessage"] = [delayed := Delayed()]
    turn = await chat.post("yes, and ask")  # A second copy would answer the question that this leads to.
    await delayed.is_sent.wait()
    if address:
        await runtime.__aexit__()
        chat = (await handed()).conversation("c")
    else:
        os.kill(next(one.pid for one in (await runtime.status()).actors if one.name == "far"), signal.SIGKILL)
    with pytest.raises(TurnFailed, match=r"interrupted, so the outcome is unknown"):
        await chat.wait(turn)
    if arrives:
        await delayed.arrive()
    assert (await chat.retry()).text == "Which year?"
    assert (await chat.send("1999")).text == "Did: 1999"
    assert peer.texts == ["please ask", "yes, and ask", "1999"]


@pytest.fixture
def in_doubt(handed, peer):
    """A conversation whose answer a gateway has given up on, and the function that delivers it after all."""

    async def begin(answer, address="inline"):
        async def deliver():
            await delayed.arrive()
            await until(lambda: answer in peer.texts)

        chat = (await handed(address)).conversation()
        await chat.send("please ask")
        peer.faults["SendMessage"] = [delayed := Delayed(status(504))]
        with pytest.raises(TurnFailed, match="outcome is unknown"):
            await chat.send(answer)
        return chat, deliver

    return begin


async def test_a_new_message_takes_the_place_of_an_answer_that_never_arrived(in_doubt, peer):
    chat, _ = await in_doubt("1999")
    assert (await chat.send("2000")).text == "Did: 2000"
    assert peer.messages[0].task_id == peer.messages[1].task_id


@pytest.mark.parametrize(
    ("answer", "said", "address"),
    [
        ("yes", "Did: yes", "inline"),
        ("yes, and ask", "Which year?", "inline"),
        ("yes, and ask", "Which year?", None),
    ],
)
@pytest.mark.parametrize("then", ["retry", "send"])
async def test_an_answer_that_is_typed_again_is_held_back_once_the_first_has_arrived(
    in_doubt, peer, emulator, store, answer, said, address, then
):
    chat, deliver = await in_doubt(answer, address)
    await deliver()
    with pytest.raises(TurnFailed, match=f"earlier answer.* It said: {said}"):
        await chat.send("yes!")
    assert peer.texts == ["please ask", answer]
    await (chat.retry() if then == "retry" else chat.send("1999"))
    assert peer.texts[2:] == ["yes!" if then == "retry" else "1999"]
    assert (peer.messages[2].task_id == peer.messages[0].task_id) == ("ask" in answer)
    team = Team(Agent("triage", handoffs=["far"]), Remote("far", peer.url), model=emulator.model())
    report = await asyncio.to_thread(replay, team, store=store)
    assert (len(report.conversations), len(report.changed)) == (1, 0), report


@pytest.mark.parametrize("fault", [504, 429])
async def test_a_late_answer_is_not_taken_for_a_newer_one(in_doubt, peer, fault):
    chat, deliver = await in_doubt("1999")
    peer.faults["SendMessage"] = [status(fault)]
    with pytest.raises(TurnFailed, match=f"HTTP {fault}"):
        await chat.send("no, 2000")
    await deliver()
    with pytest.raises(TurnFailed, match=r"earlier answer.* Did: 1999"):
        await chat.retry()
    assert (await chat.retry()).text == "Did: no, 2000"


async def test_a_message_that_a_late_answer_beat_may_still_be_on_its_way(in_doubt, peer):
    async def overtaken(*request):
        await deliver()
        await status(504)(*request)

    chat, deliver = await in_doubt("yes, and ask")
    peer.faults["SendMessage"] = [overtaken]
    with pytest.raises(TurnFailed, match="outcome is unknown"):
        await chat.send("no")
    with pytest.raises(TurnFailed, match=r"earlier answer.* Which year"):
        await chat.retry()


async def test_a_retry_that_its_first_try_overtakes_starts_no_other_task(in_doubt, peer):
    async def overtaken(app, scope, receive, send):
        await deliver()
        await refuse(app, scope, receive, send)

    chat, deliver = await in_doubt("pay")
    peer.faults["SendMessage"] = [refuse, overtaken]
    with pytest.raises(TurnFailed, match="refused"):
        await chat.retry()
    assert (await chat.retry()).text == "Did: pay"
    assert peer.texts == ["please ask", "pay"]


async def test_the_result_of_a_late_answer_is_not_given_for_a_message_that_it_just_beat(in_doubt, peer):
    async def overtaken(app, *request):
        await deliver()
        await app(*request)

    chat, deliver = await in_doubt("pay slowly")
    peer.faults["SendMessage"], before = [overtaken], peer.asked("SubscribeToTask")
    turn = await chat.post("no, stop")
    await until(lambda: peer.asked("SubscribeToTask") > before)
    peer.gate.set()
    with pytest.raises(TurnFailed, match=r"earlier answer.* Did: pay slowly"):
        await chat.wait(turn)


async def test_a_cancel_reaches_the_task_of_an_answer_that_was_found_late(in_doubt, peer):
    chat, deliver = await in_doubt("go slowly")
    await deliver()
    before = peer.asked("SubscribeToTask")
    await chat.retry(wait=False)
    await until(lambda: peer.asked("SubscribeToTask") > before)
    await chat.cancel()
    assert await until(lambda: peer.cancelled) == [peer.messages[0].task_id]
    assert (await chat.send("next")).text == "Did: next"


@pytest.mark.parametrize("ending", ["cancel", "fail"])
async def test_a_message_is_held_back_however_the_late_answers_task_ends(in_doubt, peer, ending):
    chat, deliver = await in_doubt(answer := "pay slowly" if ending == "cancel" else "pay and fail")
    await deliver()
    before = peer.asked("SubscribeToTask")
    turn = await chat.post("pay!")
    if ending == "cancel":
        await until(lambda: peer.asked("SubscribeToTask") > before)
        await chat.cancel()
    else:
        with pytest.raises(TurnFailed, match=r"failed.* newest message.* Out of ink"):
            await chat.wait(turn)
    await chat.send("next")
    assert peer.texts == ["please ask", answer, "next"]


async def test_a_retry_sends_all_that_was_held_back(in_doubt, peer):
    chat, deliver = await in_doubt("1999")
    peer.faults["SendMessage"] = [status(429)]
    with pytest.raises(TurnFailed, match="did not get"):
        await chat.send("no, 2000")
    await deliver()
    with pytest.raises(TurnFailed, match="earlier answer"):
        await chat.send("in euros")
    await chat.retry()
    assert peer.texts[2:] == ["user: no, 2000\n\nuser: in euros"]


@pytest.fixture
def corrected(start, peer):
    """A workflow's answer in doubt, with a correction behind it. The workflow then sends `again`, if any."""

    async def begin(*again):
        @tool
        async def pause():
            await go_on.wait()

        @workflow(workers=[Worker("far", supervise=True)], tools=[pause])
        async def job(ctx, text: str):
            with suppress(WorkerAsked):
                await ctx.assign("far", "please ask", session="s")
            for text in ("1999", *again)[:-1]:
                with suppress(WorkerFailed):
                    await ctx.assign("far", text, session="s")
                await ctx.call("pause")
            return await ctx.assign("far", ("1999", *again)[-1], session="s")

        async def time_out(*request):
            await chat.tell((await chat.assignments())[-1].id, "in euros")
            await status(504)(*request)

        go_on = asyncio.Event()
        peer.faults["SendMessage"] = [lambda app, *request: app(*request), delayed := Delayed(time_out)]
        chat = (await start(job, Remote("far", peer.url))).conversation()
        turn = await chat.post("go")

        async def has_failed():
            return [one.status for one in await chat.assignments()] == ["asked", "failed"]

        async def go(*, arrives):
            if arrives:
                await delayed.arrive()
                await until(lambda: "1999" in peer.texts)
            go_on.set()
            return await chat.wait(turn)

        await until(has_failed)
        return chat, go

    return begin


@pytest.mark.parametrize("arrives", [True, False])
async def test_a_retry_gives_the_answer_in_doubt_and_then_the_correction(corrected, peer, arrives):
    chat, go = await corrected()
    with pytest.raises(TurnFailed, match="outcome is unknown"):
        await go(arrives=arrives)
    await chat.retry()
    assert (peer.texts[1], len(peer.texts)) == ("1999", 3)
    assert "in euros" in peer.texts[2]


async def test_a_correction_is_not_given_up_with_a_message_that_is_held_back(corrected, peer):
    _, go = await corrected("1999!", "next")
    await go(arrives=True)
    (sent,) = peer.texts[2:]
    assert "in euros" in sent and "next" in sent and "1999!" not in sent


async def test_a_retry_sends_a_message_that_was_held_back_with_the_correction(corrected, peer):
    chat, go = await corrected("2000")
    with pytest.raises(TurnFailed, match="earlier answer"):
        await go(arrives=True)
    await chat.retry()
    (sent,) = peer.texts[2:]
    assert "in euros" in sent and "2000" in sent


@pytest.mark.parametrize("arrives", [True, False])
@pytest.mark.parametrize("ending", ["close", "delete"])
async def test_the_task_of_an_answer_in_doubt_ends_with_its_conversation(in_doubt, peer, ending, arrives):
    chat, deliver = await in_doubt("go slowly")
    if arrives:
        await deliver()
    await getattr(chat, ending)()
    assert await until(lambda: peer.cancelled) == [peer.messages[0].task_id]


@pytest.mark.parametrize("address", ["inline", pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ending", ["close", "delete"])
async def test_a_workers_task_in_doubt_is_kept_until_its_conversation_ends(start, peer, address, ending):
    members = Agent("lead", workers=[Worker("far", supervise=True)]), Remote("far", peer.url)
    crew = Crew(lead=[assign("far", "please ask"), answer := Held(message("far-1", "go slowly"))])
    chat = (runtime := await start(*members, play=crew, address=address)).conversation("c")
    turn = await chat.post("go")
    await until(lambda: peer.messages)
    peer.faults["SendMessage"] = [delayed := Delayed(status(504))]
    answer.release()
    assert "outcome is unknown" in (await chat.wait(turn)).text
    await delayed.arrive()
    await chat.send("thanks")  # It waits for the first clean-up.
    await (await chat.fork()).close()
    await runtime.__aexit__()
    assert not peer.cancelled
    await getattr((await start(*members, address=address)).conversation("c"), ending)()
    assert await until(lambda: peer.cancelled) == [peer.messages[0].task_id]


async def test_a_workers_task_in_doubt_ends_with_its_assigner(start, peer):
    middle = Agent("middle", workers=[Worker("far", supervise=True)])
    steps = [assign("far", "please ask"), answer := Held(message("far-1", "go slowly"))]
    crew = Crew(lead=[assign("middle", "book")], middle=steps)
    runtime = await start(Agent("lead", workers=["middle"]), middle, Remote("far", peer.url), play=crew)
    turn = await (chat := runtime.conversation()).post("go")
    await until(lambda: peer.messages)
    peer.faults["SendMessage"] = [Delayed(status(504))]
    answer.release()
    assert "outcome is unknown" in (await chat.wait(turn)).text
    assert await until(lambda: peer.cancelled) == [peer.messages[0].task_id]


async def test_a_lead_that_answers_again_hears_what_its_first_answer_led_to(lead, peer):
    first, second = Held(message("far-1", "yes, and ask")), Held(message("far-1", "yes"))
    chat = await lead(assign("far", "please ask"), first, second, message("far-1", "1999"), supervise=True)
    turn = await chat.post("go")
    await until(lambda: peer.messages)
    peer.faults["SendMessage"] = [delayed := Delayed(status(504))]
    first.release()
    await second.asked()
    await delayed.arrive()
    await until(lambda: len(peer.messages) == 2)
    second.release()
    await chat.wait(turn)
    returns = [event for event in await collect(chat.events()) if event.type == "return"]
    assert [one.outcome for one in returns] == ["asked", "failed", "failed", "done"]
    assert "It said: Which year?" in returns[2].text
    assert peer.texts == ["please ask", "yes, and ask", "1999"]


async def test_a_message_in_doubt_is_repeated_only_on_request_and_under_its_id(lead, handed, peer):
    peer.faults["SendMessage"] = [lose_the_answer] * 2
    chat = await lead(assign("far", "pay"), retries=3)
    assert "outcome is unknown" in (await chat.send("go")).text
    assert peer.texts == ["pay"]
    chat = (await handed()).conversation()
    with pytest.raises(TurnFailed, match="outcome is unknown"):
        await chat.send("pay")
    assert (await chat.retry()).text == "Did: pay"
    assert peer.messages[1].message_id == peer.messages[2].message_id


async def refuse(app, scope, receive, send):
    error = {"code": -32602, "message": "Invalid parameters"}
    await JSONResponse({"jsonrpc": "2.0", "id": "1", "error": error})(scope, receive, send)


@pytest.mark.parametrize(("fault", "words"), [(status(429), "did not get"), (refuse, "refused")])
@pytest.mark.parametrize("then", ["retry", "send"])
async def test_a_message_stays_in_doubt_when_its_retry_does_not_get_through(handed, peer, fault, words, then):
    peer.faults["SendMessage"] = [lose_the_answer, fault]
    chat = (await handed()).conversation()
    with pytest.raises(TurnFailed, match="outcome is unknown"):
        await chat.send("pay")
    with pytest.raises(TurnFailed, match=words):
        await chat.retry()
    if then == "retry":
        await chat.retry()
        assert peer.messages[0].message_id == peer.messages[1].message_id
    else:
        await chat.send("anything new?")
        assert peer.texts == ["pay", "anything new?"]


@pytest.mark.slow
async def test_on_ray_a_kill_never_starts_a_task_twice(handed, peer):
    runtime = await handed(address=None)

    async def kill(*roles):
        for actor in (await runtime.status()).actors:
            if actor.name in roles or actor.role in roles:
                os.kill(actor.pid, signal.SIGKILL)

    chat = runtime.conversation()
    turn = await chat.post("go slowly")
    await until(lambda: peer.asked("SubscribeToTask"))
    await kill("far", "supervisor")
    await until(lambda: peer.asked("SubscribeToTask") > 1)
    peer.gate.set()
    assert (await chat.wait(turn)).text == "Did: go slowly"

    await chat.send("please ask")
    for text in ("1999", "pay"):  # An answer can be looked for in its task. A first message cannot.
        peer.faults["SendMessage"] = [held_back(asyncio.Event())]
        turn = await chat.post(text)
        await until(lambda text=text: text in peer.texts)
        await kill("far")
        if text == "1999":
            assert (await chat.wait(turn)).text == "Did: 1999"
    with pytest.raises(TurnFailed, match=r"interrupted, so the outcome is unknown"):
        await chat.wait(turn)
    assert (peer.texts, peer.cancelled) == (["go slowly", "please ask", "1999", "pay"], [])


# It is not trusted


async def test_its_token_goes_only_to_the_named_origin_and_is_never_stored(start, peer, monkeypatch, store):
    monkeypatch.setenv("PEER_TOKEN", TOKEN)
    async with running_peer(card_url=peer.url) as named:
        named.answer = [a2a.Part(text=f"You sent {TOKEN}"), a2a.Part(url=f"{peer.url}/x", filename="x")]
        chat = (await start(Remote("far", named.url, token_env="PEER_TOKEN"))).conversation()
        assert (await chat.send("hi")).text == f"You sent [hidden]\n[x: {peer.url}/x]"

        async def redirect(app, scope, receive, send):
            await RedirectResponse(f"{peer.url}/rpc")(scope, receive, send)

        named.faults["SendMessage"] = [redirect]
        with pytest.raises(TurnFailed, match="HTTP 307"):
            await chat.send("hi")
        assert ({token for _, token in named.requests}, peer.requests) == ({f"Bearer {TOKEN}"}, [])
    assert not any(TOKEN.encode() in file.read_bytes() for file in store.parent.glob("store.db*"))


async def test_no_cookie_passes_between_conversations(handed, peer):
    sent = []

    async def with_cookie(app, scope, receive, send):
        async def setting(frame):
            await send(frame | {"headers": [*frame.get("headers", ()), (b"set-cookie", b"user=ann")]})

        sent.append(dict(scope["headers"]).get(b"cookie"))
        await app(scope, receive, setting)

    peer.faults["SendMessage"], runtime = [with_cookie] * 2, await handed()
    for _ in range(2):
        await runtime.conversation().send("hi")
    assert sent == [None, None]


async def test_a_missing_or_refused_token_says_what_to_do(handed, peer, monkeypatch):
    chat = (await handed(token_env="PEER_TOKEN")).conversation()
    with pytest.raises(TurnFailed, match="PEER_TOKEN, which is not set"):
        await chat.send("hi")
    monkeypatch.setenv("PEER_TOKEN", TOKEN)
    peer.faults["SendMessage"] = [status(401)]
    with pytest.raises(TurnFailed, match="Check token_env") as failure:
        await chat.retry()
    assert (failure.value.code, (await chat.retry()).text) == ("auth", "Did: hi")


async def test_what_it_says_is_bounded_and_guarded(handed, peer, monkeypatch):
    async def compressed(app, scope, receive, send):
        await Response(gzip.compress(b"{}"), headers={"content-encoding": "gzip"})(scope, receive, send)

    runtime = await handed(output_guardrails=[lambda ctx, text: "rude" not in text])
    with pytest.raises(Blocked):
        await (chat := runtime.conversation()).send("be rude")
    assert "Did: be rude" not in json.dumps(await chat.export())
    peer.answer = [a2a.Part(text="x" * 1_000_001)]
    with pytest.raises(TurnFailed, match="1,000,001 characters"):
        await runtime.conversation().send("hi")
    monkeypatch.setattr(http, "RESPONSE_BYTES", 500_000)
    with pytest.raises(TurnFailed, match="more than 500,000 bytes"):
        await runtime.conversation().send("hi")
    peer.faults["SendMessage"] = [compressed]
    with pytest.raises(TurnFailed, match="compressed"):
        await runtime.conversation().send("hi")


@pytest.mark.parametrize(
    ("declare", "problem"),
    [
        (lambda: Remote("far", "agent.example"), "url must be"),
        (lambda: Remote("far", "https://me:secret@agent.example"), "no password"),
        (lambda: Remote("far", "https://agent.example", token_env="sk-a b"), "name of a variable"),
        (lambda: Remote("far", "https://agent.example", history="no"), "True or False"),
        (
            lambda: Team(
                Agent("lead", tools=[status], workers=[Worker("far", share=["status"])]),
                Remote("far", "https://agent.example"),
                model="m",
            ),
            "history=True",
        ),
    ],
)
def test_a_wrong_declaration(declare, problem):
    with pytest.raises(TeamError, match=problem):
        declare()


async def test_it_is_sent_a_task_once_beside_an_approval_and_the_export_has_its_answer(start, peer):
    pay = tool(lambda: "paid", name="pay", approval=True)
    members = Agent("lead", tools=[pay], workers=["far"]), Remote("far", peer.url)
    runtime = await start(*members, play=Crew(lead=[[call("pay"), assign("far", "book")]]))
    (approval,) = (await runtime.conversation("c").send("go")).approvals
    chat = (await start(*members)).conversation("c")
    assert (await chat.decide(approval.id, approve=True)).text == "paid | Did: book"
    assert (peer.texts, (await chat.export())["assignments"][0]["result"]) == (["book"], "Did: book")


async def test_a_purge_cancels_its_task(handed, peer):
    runtime = await handed()
    await runtime.conversation(owner="ann").post("slowly")
    await until(lambda: peer.messages)
    assert (await runtime.purge(owner="ann"), len(peer.cancelled)) == (1, 1)


async def test_a_typed_task_reaches_it_exactly(lead, peer):
    chat = await lead(call("assign_to_far", cents=2**63 + 1), input=Total)
    await chat.send("go")
    assert json.loads(peer.texts[0]) == {"cents": 2**63 + 1}
