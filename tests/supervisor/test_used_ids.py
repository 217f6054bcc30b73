"""Nothing that comes under a used id, or ahead of its reference, is dropped in silence."""

import asyncio
from datetime import date

import pytest
from helpers import until
from pydantic import BaseModel, field_validator

from callboard import Agent, Attachment, Conflict, InvalidInput, NotFound, Person, tool
from callboard.testing import call


@pytest.fixture
async def chat(start, planner):
    chat = (await start(Agent("a"))).conversation()
    await chat.send("Ship order 7", id="m", data={"order": {"a": 1, "b": 2}})
    return chat


async def test_another_message_under_a_used_id_is_refused(chat):
    picture = Attachment(kind="image", url="https://example.com/a.png")
    for text, options in (
        ("Cancel order 7", {}),
        ("Ship order 7", {"attachments": [picture]}),
        ("Ship order 7", {"data": {"order": 8}}),
    ):
        with pytest.raises(Conflict, match="id of another message"):
            await chat.send(text, id="m", **options)
    with pytest.raises(Conflict, match="id of a message"):
        await chat.retry(id="m")
    assert (
        await chat.send("Ship order 7", id="m", data={"order": {"b": 2, "a": 1}})
    ).text == "re Ship order 7"
    assert (await chat.summary()).turns == 1


async def test_another_note_under_a_used_id_is_refused(chat):
    for delay in (600, 600, 590):
        await chat.note("Remind", id="n", delay=delay)
    for text, delay in (("Other", 600), ("Remind", 6_000)):
        with pytest.raises(Conflict):
            await chat.note(text, id="n", delay=delay)
    assert (await chat.summary()).timers == 1


async def test_the_id_of_a_cancelled_timer_can_be_used_again(chat):
    await chat.cancel(await chat.note("Remind", id="n", delay=600))
    await chat.note("Remind again", id="n", delay=0.05)
    assert (await chat.wait("n")).text == "heard Remind again"
    await chat.note("Remind again", id="n", delay=0.05)
    assert (await chat.summary()).turns == 2


@pytest.mark.parametrize("through", ["runtime", "conversation"])
async def test_a_webhook_that_comes_before_its_tool_has_returned_is_kept(start, planner, through):
    webhooks = []

    @tool(deferred=True)
    async def inspect() -> str:
        within = runtime if through == "runtime" else chat
        webhooks.append(asyncio.create_task(within.resolve("RMA-7", "Fine.")))
        webhooks.append(asyncio.create_task(within.resolve("RMA-8", "Fine.")))
        await asyncio.sleep(0.3)
        return "RMA-7"

    planner.plans["Inspect"] = call("inspect")
    runtime = await start(Agent("a", tools=[inspect]), runtime={"shards": 2})
    chat = runtime.conversation()
    for count in (2, 4):  # The second time, the reference has been used before.
        turn = await chat.post("Inspect")
        await until(lambda count=count: len(webhooks) == count)
        reply = await webhooks[-2]
        assert (reply.id, reply.text) == (turn, "Fine.")
        with pytest.raises(NotFound):
            await webhooks[-1]


async def test_a_result_is_checked_by_its_agent_even_one_that_is_scaled_to_zero(start, planner):
    class Slot(BaseModel):
        day: date

        @field_validator("day")
        @classmethod
        def on_a_weekday(cls, day):
            return day if day.weekday() < 5 else {}["weekend"]

    planner.plans["Book"] = call("book")
    agent = Agent("a", tools=[tool(lambda: "B-1", name="book", deferred=True, result=Slot)], replicas=(0, 1))
    await (await start(agent)).conversation().send("Book")
    runtime = await start(agent)
    for day, why in (("2027-02-30", "day"), ("2027-01-02", "weekend")):
        with pytest.raises(InvalidInput, match=why):
            await runtime.resolve("B-1", {"day": day}, wait=False)
    assert (await runtime.resolve("B-1", {"day": "2027-01-04"})).text == '{"day":"2027-01-04"}'


async def test_a_persons_answer_is_refused_if_a_message_has_come_that_they_have_not_read(start):
    chat = (await start(Person("staff"))).conversation()
    (pending,) = (await chat.send("Hello")).pending
    (first,) = await chat.transcript(pending=pending.id)
    await chat.send("Wait, one more thing")
    with pytest.raises(Conflict, match="Another message has come"):
        await chat.resolve(pending.id, "Goodbye.", seen=first.id)
    seen = (await chat.transcript(pending=pending.id))[-1].id
    assert (await chat.resolve(pending.id, "Go on.", seen=seen)).text == "Go on."
