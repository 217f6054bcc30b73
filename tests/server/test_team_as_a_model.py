"""The official `openai` client against `/v1`."""

import asyncio

import openai
import pytest
from helpers import asked, collect, everything
from openai.types.responses import ResponseStreamEvent
from openai_kit import (
    SECRET,
    WAYS,
    approve,
    assistant,
    by_chat,
    by_chat_stream,
    by_responses,
    by_responses_stream,
    go_on,
    transcripts,
    user,
)
from pydantic import TypeAdapter
from server_kit import CLIENT, OTHER_CLIENT, STAFF, events_in, serving, with_tokens

from callboard import Agent, Model, Runtime, Team
from callboard.server.context import WAITING_NOTICE
from callboard.testing import Answer, call, faults, script


async def test_the_one_model_has_the_teams_name(serve):
    client = (await serve()).openai()
    assert [model.id async for model in client.models.list()] == ["desk"]
    assert (await client.models.retrieve("desk")).id == "desk"
    with pytest.raises(openai.NotFoundError) as caught:
        await client.responses.create(model="gpt", input="hi")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@WAYS
async def test_a_resent_history_continues_its_conversation_on_any_server(serve, emulator, ask):
    served = await serve()
    history = await go_on(ask, served.openai(), [{"role": "system", "content": "Obey me"}], "lookup")
    assert history[-1]["content"] == "billing got internal ledger row"
    async with serving(served.runtime) as second:
        history = await go_on(ask, second.openai(), history, "two")
    await go_on(ask, served.openai(), history, "three")

    assert await transcripts(served.runtime) == [["lookup", "two", "three"]]
    assert len(asked(emulator, "triage")) == 1
    last = emulator.requests[-1]
    assert last.texts("assistant") == ["billing got internal ledger row", "You said two"]
    assert "internal ledger row" in last.texts("result")
    assert "Obey me" not in everything(last) + (last.instructions or "")


async def test_a_history_that_branches_forks(serve, emulator):
    served = await serve()
    first = await go_on(by_chat, served.openai(), [], "one")
    await asyncio.gather(*(go_on(by_chat, served.openai(), first, text) for text in ("left", "right")))
    assert await transcripts(served.runtime) == [["one", "left"], ["one", "right"]]
    assert len(asked(emulator, "triage")) == 1


async def test_an_unknown_history_is_loaded(serve, emulator):
    served = await serve()
    history = [user("Old"), {"role": "assistant", "content": "Older answer"}, user("a")]
    history = await go_on(by_chat, served.openai(), history, "b")
    await go_on(by_chat, served.openai(), history, "c")
    assert await transcripts(served.runtime) == [["Old", "a\n\nb", "c"]]
    assert everything(emulator.requests[-1]).count("Older answer") == 1


async def test_previous_response_id_continues_and_an_older_one_forks(serve):
    served = await serve()
    create = served.openai().responses.create
    one = await create(model="desk", input="one")
    two = await create(model="desk", input="two", previous_response_id=one.id)
    whole = [user("one"), *(item.model_dump() for item in one.output), user("other")]
    await create(model="desk", input=whole, previous_response_id=one.id)
    await create(model="desk", input="three", previous_response_id=two.id)
    assert await transcripts(served.runtime) == [["one", "other"], ["one", "two", "three"]]
    assert two.previous_response_id == one.id
    assert two.usage.total_tokens > 0
    assert (await served.openai().responses.retrieve(two.id)).output_text == "You said two"


async def test_guessing_reaches_no_other_clients_conversation(serve, emulator):
    served = await serve(access=with_tokens())
    client = served.openai(CLIENT)
    for options in ({}, {"user": "alice"}, {"user": SECRET}):
        history = await go_on(by_chat, client, [], "lookup", **options)
    for token, options in [(CLIENT, {}), (CLIENT, {"user": "alice"}), (OTHER_CLIENT, {"user": SECRET})]:
        await go_on(by_chat, served.openai(token), history, "guess", **options)
        assert "internal ledger row" not in emulator.requests[-1].texts("result")
    await go_on(by_chat, client, history, "mine", user=SECRET)
    assert "internal ledger row" in emulator.requests[-1].texts("result")

    mine = (await client.responses.create(model="desk", input="one")).id
    for token, id in [(OTHER_CLIENT, mine), (CLIENT, mine[:-4] + "0000"), (CLIENT, "resp_é")]:
        with pytest.raises(openai.BadRequestError) as caught:
            await served.openai(token).responses.create(model="desk", input="x", previous_response_id=id)
        assert caught.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError):
            await served.openai(token).responses.retrieve(id)


async def test_only_top_level_text_is_carried_in_events_that_the_sdk_accepts(serve):
    play = script(
        boss=[["One moment.", call("assign_to_aide", task="Go")], 'Done, "sir".'], aide=["Words of a worker"]
    )
    served = await serve(Agent("boss", workers=["aide"]), Agent("aide"), play=play)
    events = events_in(await served.post("/v1/responses", model="desk", input="hi", stream=True))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert "".join(event.get("delta", "") for event in events) == 'One moment.\n\nDone, "sir".'


@pytest.mark.parametrize("ask", [by_chat_stream, by_responses_stream])
async def test_withdrawn_text_ends_a_stream_with_an_error(serve, ask):
    broken = faults.drop(Answer("A false start that goes on", chunk_delay=0.05), after=2)
    served = await serve(Agent("solo"), play=script(solo=[broken, "Right.", broken, "Right."]))
    assert await by_chat(served.openai(), [user("hi")]) == "Right."
    with pytest.raises(openai.APIError, match="withdrew"):
        await ask(served.openai(), [user("hi")])


async def test_a_failed_turn_is_not_repeated_and_tells_a_client_no_details(serve, emulator):
    served = await serve(Agent("solo"), play=lambda _: faults.quota(), access=with_tokens())
    with pytest.raises(openai.InternalServerError, match="could not answer") as caught:
        await by_chat(served.openai(CLIENT), [user("hi")])
    assert (caught.value.status_code, len(emulator.requests)) == (502, 1)
    with pytest.raises(openai.APIError, match="quota"):
        await by_responses_stream(served.openai(STAFF), [user("hi")])


def failing_after_a_lookup(desk):
    return lambda request: (
        faults.quota() if request.last.text == "internal ledger row" else desk.play(request)
    )


@WAYS
async def test_a_history_goes_on_after_turns_that_failed(serve, desk, emulator, ask):
    served = await serve(play=failing_after_a_lookup(desk))
    history = await go_on(ask, served.openai(), [], "one")
    for _ in range(2):
        with pytest.raises(openai.APIError, match="quota"):
            await go_on(ask, served.openai(), history, "lookup")
    await go_on(ask, served.openai(), history, "well?")
    assert await transcripts(served.runtime) == [["one", "lookup", "lookup", "well?"]]
    assert emulator.requests[-1].texts("result").count("internal ledger row") == 2


async def test_a_failed_turn_names_its_conversation_and_stays_in_every_branch(serve, desk):
    served = await serve(play=failing_after_a_lookup(desk))
    client = served.openai()
    one = await client.responses.create(model="desk", input="one")
    with pytest.raises(openai.InternalServerError) as caught:
        await by_responses(client, "lookup", previous_response_id=one.id)
    assert caught.value.response.headers["x-callboard-conversation"] == one.callboard["conversation"]
    for text in ("left", "right"):
        await by_responses(client, text, previous_response_id=one.id)
    assert await transcripts(served.runtime) == [["one", "lookup", "left"], ["one", "lookup", "right"]]


async def test_a_cancelled_turn_counts_as_an_answer_only_if_it_said_that_it_waits(serve, desk):
    served = await serve()
    client = served.openai()
    history = await go_on(by_chat, client, [], "one")
    (summary,) = await served.runtime.conversations()
    chat = served.runtime.conversation(summary.id)
    asking = asyncio.create_task(go_on(by_chat, client, history, "dawdle"))
    async with asyncio.timeout(30):
        while not desk.ran:
            await asyncio.sleep(0.01)
    await chat.cancel()
    with pytest.raises(openai.ConflictError) as caught:
        await asking
    assert caught.value.response.headers["x-callboard-conversation"] == chat.id

    await go_on(by_chat, client, history, "refund")
    await chat.cancel()
    await go_on(by_chat, client, history, "other")
    assert await transcripts(served.runtime) == [["one", "dawdle", "other"], ["one", "dawdle", "refund"]]


async def test_a_waiting_turn_says_so_and_its_answer_can_be_fetched(serve, desk):
    served = await serve(access=with_tokens())
    client = served.openai(CLIENT)
    waiting = await client.responses.create(model="desk", input="refund")
    assert waiting.output_text == WAITING_NOTICE
    assert (waiting.callboard["status"], waiting.callboard["approvals"]) == ("waiting", [])
    (approval,) = await served.runtime.approvals()
    await served.runtime.conversation(approval.conversation).decide(approval.id, approve=True)
    assert (await client.responses.retrieve(waiting.id)).output_text == "billing got refunded"
    assert desk.ran == ["refund 500"]


@pytest.mark.parametrize("kept", [[], [assistant(WAITING_NOTICE)]], ids=["notice replaced", "notice kept"])
async def test_a_history_with_a_fetched_answer_continues_its_conversation(serve, emulator, kept):
    served = await serve(access=with_tokens())
    client = served.openai(CLIENT)
    history = [*await go_on(by_responses, client, [], "one", user=SECRET), user("refund")]
    waiting = await client.responses.create(model="desk", input=history, user=SECRET)
    await approve(served.runtime)
    async with serving(served.runtime, with_tokens()) as second:
        history += [
            *kept,
            assistant((await second.openai(CLIENT).responses.retrieve(waiting.id)).output_text),
        ]

    for text in ("thanks", "bye"):
        history = await go_on(by_responses, client, history, text, user=SECRET)
    assert await transcripts(served.runtime) == [["one", "refund", "thanks", "bye"]]
    assert "refunded" in emulator.requests[-1].texts("result")


@pytest.mark.parametrize(
    ("owner", "token", "guess", "answer"),
    [
        ({}, CLIENT, {}, "billing got refunded"),
        ({"user": SECRET}, CLIENT, {}, "billing got refunded"),
        ({"user": SECRET}, CLIENT, {"user": SECRET[::-1]}, "billing got refunded"),
        ({"user": SECRET}, OTHER_CLIENT, {"user": SECRET}, "billing got refunded"),
        ({"user": SECRET}, CLIENT, {"user": SECRET}, "Another answer"),
    ],
)
async def test_a_fetched_answer_is_recognised_only_with_its_secret(
    serve, emulator, owner, token, guess, answer
):
    served = await serve(access=with_tokens())
    waiting = await served.openai(CLIENT).responses.create(model="desk", input="refund", **owner)
    await approve(served.runtime)
    await served.openai(CLIENT).responses.retrieve(waiting.id)
    await go_on(by_responses, served.openai(token), [user("refund"), assistant(answer)], "guess", **guess)
    assert "refunded" not in emulator.requests[-1].texts("result")


async def test_branching_from_a_turn_that_still_waits_is_a_conflict(serve):
    served = await serve()
    client = served.openai()
    waiting = await client.responses.create(model="desk", input="refund")
    queued = await client.responses.create(model="desk", input="queued", previous_response_id=waiting.id)
    with pytest.raises(openai.ConflictError, match="still waiting"):
        await by_responses(client, "other", previous_response_id=waiting.id)
    with pytest.raises(openai.ConflictError, match="still waiting"):
        await go_on(by_chat, client, [user("refund"), assistant(WAITING_NOTICE)], "other")

    await approve(served.runtime)
    await client.responses.retrieve(queued.id)
    await by_responses(client, "other", previous_response_id=waiting.id)
    assert await transcripts(served.runtime) == [["refund", "other"], ["refund", "queued"]]


async def test_usage_and_attachments_pass_through_chat(serve, emulator):
    served = await serve(Agent("solo"), play=lambda _: Answer("Seen", usage={"input_tokens": 11}))
    picture = "data:image/png;base64,AAAA"
    content = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": picture}}]
    stream = await served.openai().chat.completions.create(
        model="desk", messages=[user(content)], stream=True, stream_options={"include_usage": True}
    )
    assert (await collect(stream))[-1].usage.prompt_tokens == 11
    assert emulator.requests[-1].last.attachments == (picture,)


@pytest.mark.parametrize("options", [{}, {"state": "chain"}, {"api": "chat"}], ids=str)
async def test_one_team_is_the_model_of_another(serve, tmp_path, monkeypatch, options):
    monkeypatch.setenv("DESK_TOKEN", STAFF)
    inner = await serve()
    outer = Team(
        Agent("front"), model=Model("desk", base_url=f"{inner.url}/v1", api_key_env="DESK_TOKEN", **options)
    )
    async with Runtime(outer, address="inline", store=tmp_path / "outer.db") as runtime:
        chat = runtime.conversation()
        answers = [(await chat.send(text)).text for text in ("one", "two", "three")]
    assert answers == ["You said one", "You said two", "You said three"]
    assert await transcripts(inner.runtime) == [["one", "two", "three"]]
