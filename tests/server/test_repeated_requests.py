"""A request to `/v1` that comes again reaches its turn, and no tool runs twice."""

import asyncio
import threading
from functools import partial
from uuid import uuid4

import openai
import pytest
from helpers import until
from openai.types.responses import ResponseFailedEvent
from openai_kit import (
    SECRET,
    WAYS,
    assistant,
    by_chat,
    by_chat_stream,
    by_responses,
    by_responses_stream,
    go_on,
    transcripts,
    user,
)
from server_kit import CLIENT, OTHER_CLIENT, events_in, serving, with_tokens

from callboard import Agent
from callboard.server.as_model.missed import was_cut_off
from callboard.server.stored_events import outlines
from callboard.testing import call, faults


class Payments:
    """Pays when told "pay", and then fails, waits for the test, or says which payment it was."""

    def __init__(self):
        self.paid, self.fails, self.may_answer = 0, False, threading.Event()
        self.may_answer.set()

    def pay(self) -> str:
        """Pay."""
        self.paid += 1
        self.may_answer.wait(30)
        return f"payment {self.paid}"

    def play(self, request):
        if request.results:
            return faults.quota() if self.fails else request.last.text
        return call("pay") if request.last.text == "pay" else "ok"


@pytest.fixture
def payments():
    return Payments()


@pytest.fixture
async def served(serve, payments):
    return await serve(Agent("solo", tools=[payments.pay]), play=payments.play, access=with_tokens())


def keyed(key=None, **options):
    return {"extra_headers": {"Idempotency-Key": key or str(uuid4())}, **options}


async def history_for(place, client):
    if place == "first turn":
        return []
    if place == "unknown history":
        return [user("old"), assistant("older")]
    history = await go_on(by_chat, client, [], "one", user=SECRET)
    if place == "fork":
        await go_on(by_chat, client, history, "two", user=SECRET)
    return history


PLACES = pytest.mark.parametrize("place", ["first turn", "unknown history", "next turn", "fork"])


@WAYS
@PLACES
async def test_a_key_reaches_its_running_and_its_finished_turn_on_any_server(served, payments, ask, place):
    client, options = served.openai(CLIENT), keyed(user=SECRET)
    messages = [*await history_for(place, client), user("pay")]
    payments.may_answer.clear()
    async with serving(served.runtime, with_tokens()) as second:
        both = asyncio.gather(*(ask(one.openai(CLIENT), messages, **options) for one in (served, second)))
        await until(lambda: payments.paid)
        late = asyncio.create_task(ask(second.openai(CLIENT), messages, **options))
        await asyncio.sleep(0.05)
        payments.may_answer.set()
        assert [*await both, await late] == ["payment 1"] * 3
    assert await ask(client, messages, **options) == "payment 1"
    assert await ask(client, messages, **keyed(user=SECRET)) == "payment 2"


@WAYS
@PLACES
async def test_a_key_reaches_its_failed_turn(served, payments, ask, place):
    client, options = served.openai(CLIENT), keyed(user=SECRET)
    messages, payments.fails = [*await history_for(place, client), user("pay")], True
    for _ in range(3):
        with pytest.raises(openai.APIError) as caught:
            await ask(client, messages, **options)
        assert (caught.value.code, payments.paid) == ("turn_failed", 1)


async def test_a_failed_turn_forbids_a_retry_in_its_header_and_in_its_stream(served, payments):
    payments.fails = True
    refused = await served.post("/v1/responses", CLIENT, model="desk", input="pay")
    assert refused.headers["x-should-retry"] == "false"
    *_, error, failed = events_in(
        await served.post("/v1/responses", CLIENT, model="desk", input="pay", stream=True)
    )
    assert {error["code"], error["error"]["code"]} == {"turn_failed"}
    assert ResponseFailedEvent.model_validate(failed).response.error.code == "server_error"


@pytest.mark.parametrize("ask", [by_chat_stream, by_responses_stream])
async def test_a_turn_that_fails_after_some_text_ends_its_stream_as_failed(served, emulator, ask):
    emulator.play = lambda _: faults.incomplete("Half of this")
    with pytest.raises(openai.APIError) as caught:
        await ask(served.openai(CLIENT), [user("hi")])
    assert caught.value.code == "turn_failed"


async def test_a_key_with_a_previous_response_gives_the_same_response(served, payments):
    create = served.openai(CLIENT).responses.create
    first = await create(model="desk", input="one")
    options = keyed(model="desk", input=[user("x"), assistant("y"), user("z")], previous_response_id=first.id)
    answer = await create(**options)
    await create(model="desk", input="later", previous_response_id=answer.id)
    assert (await create(**options)).id == answer.id
    assert len(await served.runtime.conversations()) == 1


@pytest.mark.parametrize("known_at_first", [True, False])
async def test_a_key_outlasts_another_conversation_with_the_same_history(served, payments, known_at_first):
    client, options = served.openai(CLIENT), keyed(user=SECRET)
    if known_at_first:
        await go_on(by_chat, client, [], "one", user=SECRET)
    messages = [user("one"), assistant("ok"), user("pay")]
    await by_chat(client, messages, **options)
    await go_on(by_chat, client, [], "one", user=SECRET)
    assert await by_chat(client, messages, **options) == "payment 1"


async def test_a_key_gives_nobody_anothers_answer(served, payments):
    client, key = served.openai(CLIENT), str(uuid4())
    assert await by_chat(client, [user("pay")], **keyed(key)) == "payment 1"
    assert await by_chat(client, [user("hello")], **keyed(key)) == "ok"
    assert await by_chat(served.openai(OTHER_CLIENT), [user("pay")], **keyed(key)) == "payment 2"
    # A short key could be anybody's, unless a secret comes with it.
    assert [await by_chat(client, [user("pay")], **keyed(key)) for key in "12"] == ["payment 3", "payment 4"]
    with pytest.raises(openai.ConflictError, match="nothing was run"):
        await by_chat(client, [user("pay")], **keyed("1"))
    assert {await by_chat(client, [user("pay")], **keyed("1", user=SECRET)) for _ in "ab"} == {"payment 5"}


@pytest.mark.parametrize("ended", [False, True], ids=["still running", "ended"])
@pytest.mark.parametrize("place", ["next turn", "fork", "previous response"])
async def test_a_retry_without_a_key_reaches_the_turn_whose_stream_broke(served, payments, place, ended):
    client, options = served.openai(CLIENT), {"user": SECRET}
    messages = [*await history_for(place, client), user("pay")]
    if place == "previous response":
        first = await client.responses.create(model="desk", input="one")
        messages, options = "pay", {"previous_response_id": first.id}
    payments.may_answer.clear()
    async with await client.responses.create(model="desk", input=messages, stream=True, **options) as broken:
        await until(lambda: payments.paid)
    if ended:
        payments.may_answer.set()
        await served.runtime.conversation(broken.response.headers["x-callboard-conversation"]).wait()
    retry = await client.responses.create(model="desk", input=messages, stream=True, **options)
    payments.may_answer.set()
    assert [event async for event in retry][-1].response.output_text == "payment 1"
    assert payments.paid == 1


async def test_an_answer_that_took_no_tool_can_be_regenerated(served):
    client = served.openai(CLIENT)
    history = await go_on(by_responses, client, [], "one", user=SECRET)
    for _ in range(3):
        await go_on(by_responses, client, history, "two", user=SECRET)
    assert await transcripts(served.runtime) == [["one", "two"]] * 3


@pytest.mark.parametrize("ended", [False, True], ids=["still running", "ended"])
async def test_other_words_after_a_broken_stream_go_on_after_its_tools(served, payments, emulator, ended):
    client = served.openai(CLIENT)
    first = await client.responses.create(model="desk", input="one")
    chat = served.runtime.conversation(first.callboard["conversation"])
    go_on_with = partial(client.responses.create, model="desk", previous_response_id=first.id)
    payments.may_answer.clear()
    async with await go_on_with(input="pay", stream=True):
        await until(lambda: payments.paid)
    cut = list(await outlines(chat))[-1]
    await until(lambda: was_cut_off(served.runtime, cut))
    if ended:
        payments.may_answer.set()
        await chat.wait()
    asking = asyncio.create_task(go_on_with(input="did it work?"))
    await asyncio.sleep(0.1)
    payments.may_answer.set()
    await asking
    assert await transcripts(served.runtime) == [["one", "pay", "did it work?"]]
    assert emulator.requests[-1].texts("result") == ["payment 1"]


async def test_an_edit_of_a_message_that_was_answered_still_forks_to_before_its_tools(served):
    client = served.openai(CLIENT)
    history = await go_on(by_responses, client, [], "one", user=SECRET)
    for text in ("pay", "edited"):
        await go_on(by_responses_stream, client, history, text, user=SECRET)
    assert await transcripts(served.runtime) == [["one", "edited"], ["one", "pay"]]
