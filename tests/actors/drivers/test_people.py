import pytest
from helpers import asked, outline, until
from later_kit import at_rest
from pydantic import BaseModel

from callboard import (
    Agent,
    Busy,
    Conflict,
    Handoff,
    InvalidInput,
    NotFound,
    Person,
    TeamError,
    TurnFailed,
    Worker,
    filters,
    workflow,
)
from callboard.messages import bounds
from callboard.testing import assign, transfer


@pytest.fixture
def office(start, planner):
    async def open_runtime(edge="staff", back=("bot",), mode=None, **terms):
        planner.plans |= {"human": transfer("staff"), "ask": assign("staff", "May I?")}
        bot = Agent("bot", handoffs=[edge], workers=["staff"])
        return await start(bot, Person("staff", handoffs=back, **terms), mode=mode)

    return open_runtime


async def shown(chat, pending):
    return [entry.text for entry in await chat.transcript(pending=pending.id)]


async def test_a_takeover_from_the_handoff_to_the_hand_back(office, emulator, mode):
    chat = (await office(mode=mode)).conversation("case")
    await chat.send("hello")
    reply = await chat.send("human")
    (pending,) = reply.pending
    assert (reply.status, reply.agent, pending.tool, pending.message) == ("waiting", "staff", None, "human")
    chat = (await office(mode=mode)).conversation("case")
    meanwhile = await chat.send("anyone?")
    assert (meanwhile.id, meanwhile.status, meanwhile.pending) == (reply.id, "waiting", (pending,))
    assert await shown(chat, pending) == ["hello", "re hello", "human", "anyone?"]
    answer = await chat.resolve(pending.id, "Ann here.", by="Ann")
    assert (answer.status, answer.agent, answer.text, answer.usage.model_calls) == (
        "done",
        "staff",
        "Ann here.",
        1,
    )
    assert answer == await chat.wait()
    (pending,) = (await chat.send("thanks")).pending
    assert (await shown(chat, pending))[3:] == ["anyone?", "Ann here.", "thanks"]
    assert (await chat.resolve(pending.id, "Bye.", handoff="bot")).agent == "bot"
    assert outline(asked(emulator, "bot")[-1])[3:-1] == [
        ("call", "transfer_to_staff"),
        ("result", "Transferred to staff."),
        ("user", "anyone?"),
        ("assistant", "Ann here."),
        ("user", "thanks"),
        ("assistant", "Bye."),
    ]
    authors = [entry.author for entry in await chat.transcript()]
    assert authors == ["user", "bot", "user", "user", "staff", "user", "staff", "bot"]
    with pytest.raises(NotFound):
        await shown(chat, pending)


async def test_a_person_reads_only_what_the_filter_let_through(office, planner):
    class Why(BaseModel):
        reason: str

    edge = Handoff("staff", filter=[filters.last(1), filters.redact(r"\d{4}")], input=Why)
    runtime = await office(edge)
    planner.plans["card 4111"] = transfer("staff", reason="lost 4111")
    chat = runtime.conversation()
    await chat.send("a secret")
    await chat.send("card 4111")
    (pending,) = await runtime.pending()
    assert (pending.arguments, pending.message) == ({"reason": "lost [redacted]"}, "card [redacted]")
    assert await shown(chat, pending) == ["card [redacted]"]


async def test_the_filter_on_the_way_back_runs(office, emulator):
    chat = (await office(back=[Handoff("bot", filter=filters.redact("pin 12"))])).conversation()
    (pending,) = (await chat.send("human")).pending
    await chat.resolve(pending.id, "Use pin 12.", handoff="bot")
    assert "Use [redacted]." in asked(emulator, "bot")[-1].texts("assistant")


async def test_an_assignment_is_a_question_whose_answer_goes_to_the_assigner(office):
    chat = (await office()).conversation()
    (pending,) = (await chat.send("ask")).pending
    assert (pending.arguments, pending.handoffs, await shown(chat, pending)) == (
        {"task": "May I?"},
        (),
        ["ask"],
    )
    queued = await chat.send("hello")
    assert (await chat.resolve(pending.id, "Yes.")).text == "Yes."
    assert (await chat.wait(queued.id)).text == "re hello"
    assert "staff" not in [entry.author for entry in await chat.transcript()]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"result": 5}, "must be text"),
        ({"result": " "}, "is empty"),
        ({}, "is empty"),
        ({"handoff": "x"}, "hand off"),
    ],
)
async def test_a_wrong_answer_leaves_the_question_open(office, given, words):
    runtime = await office()
    (pending,) = (await runtime.conversation().send("human")).pending
    with pytest.raises(InvalidInput, match=words):
        await runtime.resolve(pending.id, **given)
    assert await runtime.pending() == [pending]


async def test_if_nobody_answers_in_time_control_goes_back_and_a_question_fails(office, planner):
    runtime = await office(expires=0.2)
    for message, said in (("human", "heard staff"), ("ask", "Error: staff")):
        chat = runtime.conversation()
        (pending,) = (await chat.send(message)).pending
        assert await at_rest(chat) == [f"{said} did not answer in time."]
        with pytest.raises(Conflict, match="expired"):
            await chat.resolve(pending.id, "Sorry")


async def test_with_nobody_to_go_back_to_the_turn_fails_and_a_retry_asks_again(office):
    chat = (await office(back=(), expires=0.5)).conversation()
    await chat.send("human")
    await at_rest(chat)
    with pytest.raises(TurnFailed, match="did not answer in time") as failure:
        await chat.wait()
    assert failure.value.retryable
    (pending,) = (await chat.retry()).pending
    with pytest.raises(TurnFailed, match="staff could not answer: closed"):
        await chat.resolve(pending.id, error="closed")


async def test_notes_join_too_and_the_messages_have_a_bound(office, monkeypatch):
    monkeypatch.setattr(bounds, "QUEUED_MESSAGES", 2)
    chat = (await office()).conversation()
    (pending,) = (await chat.send("human")).pending
    await chat.note("audit done")
    for text in "abc":
        await chat.send(text)
    with pytest.raises(Busy):
        await chat.send("d")
    assert await shown(chat, pending) == ["human", "audit done", "a"]
    await chat.resolve(pending.id, "One moment.")
    (pending,) = (await chat.wait()).pending
    assert (await shown(chat, pending))[-3:] == ["One moment.", "b", "c"]


async def test_a_cancel_loses_no_message(office):
    chat = (await office()).conversation()
    await chat.send("human")
    await chat.send("first")
    await chat.cancel()
    (pending,) = (await chat.send("second")).pending
    assert await shown(chat, pending) == ["human", "first", "second"]


async def test_a_workflow_asks_a_person_in_front_and_in_the_background(start):
    @workflow(workers=["staff", Worker("legal", background=True)])
    async def flow(ctx, message):
        if message == "go":
            await ctx.assign("legal", "Review this.")
            return await ctx.assign("staff", "Which?")
        return message

    runtime = await start(flow, Person("staff"), Person("legal"))
    await runtime.conversation().send("go")

    async def both():
        return len(found := await runtime.pending()) == 2 and {one.agent: one.id for one in found}

    ids = await until(both)
    assert (await runtime.resolve(ids["staff"], "That.")).text == "That."
    assert (await runtime.resolve(ids["legal"], "Fine.")).text.endswith("is done: Fine.")


def test_a_person_is_declared_with_a_valid_expiry():
    with pytest.raises(TeamError, match=r"Person\('staff'\): expires"):
        Person("staff", expires=-1)


def test_a_person_has_no_handoff_that_needs_an_input():
    class Case(BaseModel):
        order: str

    with pytest.raises(TeamError, match="the handoff to 'bot' has an input, which staff cannot give"):
        Person("staff", handoffs=[Handoff("bot", input=Case)])
