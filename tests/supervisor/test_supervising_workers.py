"""Retries, limits and cancels for one assignment, and retrying a whole turn."""

import asyncio

import pytest
from helpers import asked, collect, echo, everything, outline, until
from pydantic import BaseModel
from workflow_kit import effect, reach, statuses

from callboard import (
    Agent,
    Blocked,
    Conflict,
    ConversationClosed,
    InvalidInput,
    Limits,
    NotFound,
    Retries,
    TurnFailed,
    Worker,
)
from callboard.supervisor.routing import transfers
from callboard.testing import assign, call, faults, script, transfer


@pytest.fixture
def desk(start, emulator, monkeypatch):
    monkeypatch.setattr(transfers, "FIRST_PAUSE", 0.02)

    async def open_desk(*agents, mode=None, limits=None, **replies):
        model = emulator.model(retries=Retries(attempts=1), **(mode or {}))
        return (
            await start(*agents, play=script(**replies) if replies else None, model=model, limits=limits)
        ).conversation("case")

    return open_desk


async def test_a_worker_goes_on_in_its_session_and_the_assigner_gets_one_return(desk, mode, emulator):
    lead, worker = Agent("lead", workers=[Worker("w", retries=2)]), Agent("w", tools=[effect(runs := [])])
    replies = [
        call("act", what="refund"),
        faults.server_error(503),
        faults.drop("Half an answer", after=2),
        "Refunded.",
    ]
    chat = await desk(lead, worker, mode=mode, lead=[assign("w", "Refund"), echo], w=replies)
    events = await collect(chat.stream("Go"))
    assert (events[-1].reply.text, runs) == ("Refunded.", ["refund"])
    assert outline(asked(emulator, "w")[-1])[-2:] == [("call", "act"), ("result", "acted refund")]
    first, second, back = (event for event in events if event.type in ("retry", "return"))
    assert (first.error.code, second.type, back.outcome) == ("unavailable", "retry", "done")
    (assignment,) = await chat.assignments()
    assert (assignment.attempts, assignment.usage.model_calls, assignment.result) == (3, 4, "Refunded.")
    assert assignment.ended_at - assignment.started_at >= 0.02 + 0.04


async def test_invalid_answers_and_timeouts_are_retried_until_the_retries_run_out(desk):
    class Count(BaseModel):
        number: int

    lead = Agent("lead", workers=[Worker("typed", retries=1), Worker("slow", retries=1, timeout=0.5)])
    chat = await desk(
        lead,
        Agent("typed", output=Count),
        Agent("slow"),
        lead=[[assign("typed", "Count"), assign("slow", "Wait")], echo],
        typed=["one", "two", "three", '{"number": 4}'],
        slow=[faults.hang(), faults.hang()],
    )
    assert (await chat.send("Go")).text == '{"number": 4} | Error: slow timed out after 0.5 seconds.'
    assert [(one.status, one.attempts) for one in await chat.assignments()] == [("done", 2), ("failed", 2)]


async def test_a_tool_that_a_timeout_cut_short_is_not_run_again(desk):
    runs = []

    async def pay():
        runs.append("pay")
        await asyncio.Future()

    lead = Agent("lead", workers=[Worker("w", retries=1, timeout=1)])
    chat = await desk(lead, Agent("w", tools=[pay]), lead=[assign("w", "Pay"), echo], w=[call("pay"), echo])
    assert "outcome of this call is unknown" in (await chat.send("Go")).text and runs == ["pay"]


async def test_a_pause_between_attempts_outlives_the_runtime(desk, monkeypatch):
    monkeypatch.setattr(transfers, "FIRST_PAUSE", 1)
    agents = Agent("lead", workers=[Worker("w", retries=1)]), Agent("w")
    chat = await desk(*agents, lead=[assign("w", "Go"), echo], w=[faults.server_error(), "Done."])
    async for event in chat.stream("Go"):
        if event.type == "retry":
            break
    assert (await (await desk(*agents)).wait()).text == "Done."


def refuse(ctx, text):
    raise Blocked("No.")


@pytest.mark.parametrize(
    ("worker", "limits", "replies", "cause"),
    [
        ({"output_guardrails": [refuse]}, None, ["Rude."], "blocked"),
        ({}, Limits(model_calls=2), [call("act", what="x")] * 2, "'w' reached its limit of model_calls=2"),
        ({}, Limits(tokens=1), [call("act", what="x")], "limit of tokens=1"),
        ({}, Limits(seconds=0.3), [faults.hang()], "limit of seconds=0.3"),
    ],
)
async def test_a_block_or_a_limit_fails_the_assignment_alone_and_is_not_retried(
    desk, worker, limits, replies, cause
):
    lead = Agent("lead", workers=[Worker("w", retries=3, limits=limits), "other"])
    agents = lead, Agent("w", tools=[effect([])], **worker), Agent("other")
    chat = await desk(
        *agents, lead=[[assign("w", "Go"), assign("other", "Go")], echo], w=replies, other=["Fine."]
    )
    failure, success = (await chat.send("Go")).text.split(" | ")
    assert cause in failure and success == "Fine."
    assert [one.attempts for one in await chat.assignments()] == [1, 1]


async def test_an_assignments_limits_cover_those_below_it(desk):
    lead = Agent("lead", workers=[Worker("middle", limits=Limits(model_calls=4, depth=1, fan_out=1))])
    chat = await desk(
        lead,
        Agent("middle", workers=["low"]),
        Agent("low", workers=["low"], tools=[effect([])]),
        lead=[assign("middle", "Go"), echo],
        middle=[[assign("low", "one"), assign("low", "too many")]],
        low=[assign("low", "too deep"), call("act", what="x"), call("act", what="y")],
    )
    assert "'middle' reached its limit of model_calls=4" in (await chat.send("Go")).text
    results = {one.task: (one.status, one.result[:28]) for one in await chat.assignments()}
    assert results["too many"] == ("failed", "Not run: only 1 assignments ")
    assert results["too deep"] == ("failed", "Not run: assignments may nes")
    assert results["one"][0] == "cancelled"
    assert (await chat.assignments())[0].usage.model_calls == 4


async def test_a_shared_answer_travels_with_a_later_handoff(desk, emulator, mode):
    lead = Agent("lead", workers=[Worker("planner", share_result=True)], handoffs=["writer"])
    agents = lead, Agent("planner"), Agent("writer")
    chat = await desk(
        *agents,
        mode=mode,
        lead=[assign("planner", "Plan"), transfer("writer")],
        planner=["Three parts."],
        writer=["Written."],
    )
    await chat.send("Go")
    assert "planner answered: Three parts." in everything(asked(emulator, "writer")[0])
    assert everything(asked(emulator, "lead")[1]).count("Three parts.") == 1
    assert [entry.text for entry in await chat.transcript()] == ["Go", "Written."]


async def test_one_assignment_is_cancelled_with_those_below_it_and_the_turn_goes_on(desk):
    agents = (
        Agent("lead", workers=[Worker("middle", retries=2)]),
        Agent("middle", workers=["low"]),
        Agent("low", tools=[effect([], approval=True)]),
    )
    chat = await desk(
        *agents,
        lead=[assign("middle", "Top"), echo],
        middle=[assign("low", "Below")],
        low=[call("act", what="x")],
    )
    (approval,) = (await chat.send("Go")).approvals
    assert await statuses(chat) == {"Top": "waiting", "Below": "waiting"}
    top, _ = await chat.assignments()
    for _ in range(2):
        await chat.cancel(assignment=top.id)
    reply = await chat.wait()
    assert reply.status == "done" and "was cancelled" in reply.text
    await reach(chat, cancelled=2)
    with pytest.raises(Conflict, match="lapsed"):
        await chat.decide(approval.id, approve=True)
    with pytest.raises(NotFound, match="no assignment 'nope'"):
        await chat.cancel(assignment="nope")
    with pytest.raises(InvalidInput, match="not both"):
        await chat.cancel(reply.id, assignment=top.id)


async def test_a_retry_tells_the_customer_of_a_refund_that_ran_before_an_outage(desk, mode, emulator):
    agent = Agent("a", tools=[effect(runs := [], approval=True)])
    chat = await desk(
        agent, mode=mode, a=[call("act", what="refund"), faults.server_error(503), echo, "Bye."]
    )
    (approval,) = (await chat.send("Refund me")).approvals
    with pytest.raises(Conflict, match="nothing to retry"):
        await chat.retry()
    with pytest.raises(TurnFailed) as failure:
        await chat.decide(approval.id, approve=True)
    chat = await desk(agent, mode=mode)
    reply = await chat.retry(id="again")
    assert (reply.id, reply.text, runs) == (
        "again",
        "acted refund",
        ["refund"],
    ) and failure.value.turn != "again"
    assert await chat.retry(id="again") == reply
    assert outline(emulator.requests[-1]) == [
        ("user", "Refund me"),
        ("call", "act"),
        ("result", "acted refund"),
    ]
    with pytest.raises(Conflict, match="nothing to retry"):
        await chat.retry()
    assert [entry.text for entry in await chat.transcript()] == ["Refund me", "acted refund"]
    await chat.close()
    with pytest.raises(ConversationClosed):
        await chat.retry()


async def test_a_retry_never_shows_a_model_a_history_that_ends_on_its_own_words(desk, emulator):
    chat = await desk(Agent("a", rounds=2), limits=Limits(model_calls=1), a=["One.", "Two.", "Three."])
    with pytest.raises(TurnFailed):
        await chat.send("Go")
    turn = await chat.retry(wait=False)
    await until(lambda: len(emulator.requests) == 2)
    assert emulator.requests[-1].last.kind != "assistant"
    with pytest.raises(TurnFailed):
        await chat.wait(turn)


async def test_a_model_never_goes_on_without_the_message_that_its_server_refused(desk, emulator):
    chat = await desk(Agent("a"))
    emulator.play = lambda request: faults.content_filter() if "rude" in request.last.text else "Hello."
    await chat.send("Hi")
    with pytest.raises(TurnFailed):
        await chat.send("Something rude")
    before = len(emulator.requests)
    with pytest.raises(Blocked, match="nothing to go on from"):
        await chat.retry()
    assert len(emulator.requests) == before
    assert (await chat.send("Sorry")).text == "Hello."


async def test_a_block_that_format_1_stored_is_not_retried(desk, emulator, monkeypatch):
    monkeypatch.setattr(Blocked, "code", None)  # Format 1 has no codes.
    chat = await desk(Agent("a", input_guardrails=[lambda ctx, text: False]))
    with pytest.raises(Blocked):
        await chat.send("Hi")
    with pytest.raises(Conflict, match="Send a new message"):
        await chat.retry()
    assert not emulator.requests
