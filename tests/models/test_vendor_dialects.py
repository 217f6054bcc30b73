import asyncio
import json

import pytest
from aiohttp import web
from model_kit import answered_call, assistant, in_order, sse, user

from callboard.models.view import ModelError, OutputSpec, Reminder
from callboard.testing import Answer, call, faults

VENDORS = ["openai", "azure", "anthropic", "gemini", "deepseek", "mistral", "vllm", "llama.cpp", "ollama"]
VENDORS += ["groq", "xai", "openrouter"]
AWKWARD = [
    assistant("Welcome."),
    user("One"),
    user("Two"),
    assistant("Passing you on."),
    *answered_call("call_made_by_another_vendor", ""),
    Reminder(text="You have control."),
    assistant("Anything else?"),
]


async def go_through_an_awkward_history(server, session):
    server.play = in_order(Answer(calls=[call("lookup", order=n) for n in "12"], reasoning="Hmm."), "Done.")
    first = await session.step(*AWKWARD)
    await session.step()
    assert [json.loads(each.arguments) for each in first.output.calls] == [{"order": "1"}, {"order": "2"}]
    said = "\n".join(server.requests[-1].texts("user", "assistant", "system"))
    places = [said.index(item.text) for item in AWKWARD if item.text not in ("", "shipped")]
    assert places == sorted(places)
    assert set(server.requests[-1].texts("system")) <= {"You have control."}
    assert server.requests[-1].texts("result") == ["shipped"] * 3


@pytest.mark.parametrize("vendor", [vendor for vendor in VENDORS if vendor != "llama.cpp"])
async def test_a_named_vendor_refuses_nothing(emulate, talk, vendor):
    server = emulate(vendor=vendor)
    await go_through_an_awkward_history(server, talk(server, api="chat", vendor=vendor))
    assert not server.refusals


@pytest.mark.parametrize(
    ("vendor", "api"),
    [(vendor, "chat") for vendor in VENDORS] + [("vllm", "responses"), ("llama.cpp", "responses")],
)
async def test_an_unnamed_vendor_is_learnt_from_its_complaints(emulate, talk, vendor, api):
    server = emulate(vendor=vendor)
    await go_through_an_awkward_history(server, talk(server, api=api))
    server.refusals.clear()
    await go_through_an_awkward_history(server, talk(server, api=api))
    assert not server.refusals


async def test_calls_that_meet_the_same_complaint_at_once_all_recover(emulate, talk):
    server = emulate(vendor="vllm")
    await asyncio.gather(*(talk(server, api="chat").step(user("One"), user("Two")) for _ in range(5)))
    assert server.requests[-1].texts() == ["One\n\nTwo"]


async def test_a_vendor_gets_its_own_reasoning_and_signatures_back(emulate, talk):
    for vendor in ("deepseek", "gemini"):
        server = emulate(in_order(Answer(calls=[call("lookup")], reasoning="Hmm."), "Done."), vendor=vendor)
        await talk(server, vendor=vendor).say()
        replayed = server.requests[-1].body["messages"][2]
        if vendor == "deepseek":
            assert replayed["reasoning_content"] == "Hmm."
        else:
            assert "skip" not in replayed["tool_calls"][0]["extra_content"]["google"]["thought_signature"]


@pytest.mark.parametrize("vendor", ["anthropic", "llama.cpp"])
async def test_a_schema_that_the_server_would_not_enforce_goes_to_the_model(emulate, talk, vendor):
    server = emulate(vendor=vendor)
    schema = {"type": "object", "properties": {"refund": {"type": "boolean"}}}
    await talk(server, api="chat", vendor=vendor).say(output=OutputSpec("Verdict", schema))
    assert '"refund"' in server.requests[0].instructions
    assert "response_format" not in server.requests[0].body


async def test_a_cutoff_that_is_reported_as_completed_is_no_success(emulate, talk):
    cut = faults.incomplete(Answer("It began", usage={"output_tokens": 16}))
    with pytest.raises(ModelError, match="max_output_tokens"):
        await talk(emulate(lambda request: cut, vendor="llama.cpp"), settings={"max_output_tokens": 16}).say()


def streaming(*bodies, received=None):
    """A handler that sends the next body a few bytes at a time."""
    remaining = iter(bodies)

    async def handler(request):
        if received is not None:
            received.append(await request.json())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        body = next(remaining)
        for start in range(0, len(body), 7):
            await response.write(body[start : start + 7])
            await asyncio.sleep(0)
        return response

    return handler


def chunk(text, finish_reason=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish_reason}]}


def message(text):
    return {
        "type": "message",
        "id": "msg_1",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
    }


def completed(*items):
    return {"type": "response.completed", "response": {"status": "completed", "output": items}}


async def test_odd_framing_and_broken_characters_come_out_well_formed(talk, serve):
    events = sse(chunk("Hi \ud83d"), chunk("\ude00 \udc00"), chunk("!", "stop"))
    body = (b": keep-alive\n\n" + events).replace(b"\n", b"\r\n").rstrip()
    completion = await talk(await serve(streaming(body)), api="chat").say()
    assert completion.output.text == "Hi 😀 \ufffd!"


@pytest.mark.parametrize("garbage", [b"data: {not json\n\n", sse([1]), sse(chunk(5)), sse({"choices": [7]})])
async def test_a_garbled_stream_is_retried(talk, serve, garbage):
    session = talk(
        await serve(streaming(sse(chunk("Ha")) + garbage, sse(chunk("Hello", "stop")))), api="chat"
    )
    assert (await session.say()).output.text == "Hello"
    assert session.screen.resets == 1


async def test_several_messages_are_one_text_even_where_no_deltas_came(talk, serve):
    first = [
        {"type": "response.output_text.delta", "delta": "First."},
        {"type": "response.output_item.done", "item": message("First.")},
    ]
    body = sse(*first, completed(message("First."), message("Second.")))
    assert (await talk(await serve(streaming(body))).say()).output.text == "First.\n\nSecond."


async def test_reasoning_that_came_unencrypted_is_not_replayed_but_asked_for(talk, serve):
    received = []
    body = sse(completed({"type": "reasoning", "id": "rs_1", "summary": []}, message("Fine.")))
    session = talk(await serve(streaming(body, body, received=received)))
    assert (await session.say()).output.native is None
    await session.say()
    assert [each.get("include") for each in received] == [None, ["reasoning.encrypted_content"]]


async def test_deepseek_gets_reasoning_back_on_every_message(emulate, talk):
    server = emulate(lambda request: Answer("Paid.", reasoning="That settles it."), vendor="deepseek")
    session = talk(server, vendor="deepseek")
    await session.step(assistant("Welcome."), user("Paid?"))
    await session.say("Sure?")
    spoken = [one for one in server.requests[-1].body["messages"] if one["role"] == "assistant"]
    assert [one["reasoning_content"] for one in spoken] == ["", "That settles it."]


async def test_openrouter_gets_its_details_back_in_one_piece_and_only_for_the_same_model(emulate, talk):
    looking = Answer(calls=[call("lookup")], reasoning="I need to see the order.")
    server = emulate(in_order(looking, "Done.", "Yes."), vendor="openrouter")
    session = talk(server)
    await session.say()
    (detail,) = server.requests[-1].body["messages"][2]["reasoning_details"]
    assert detail["text"] == "I need to see the order." and not server.refusals
    session.model = server.model("another")
    await session.say()
    assert "reasoning_details" not in str(server.requests[-1].body)


@pytest.mark.parametrize("vendor", ["xai", "openai"])
async def test_reasoning_is_part_of_the_output_tokens_however_it_is_counted(emulate, talk, vendor):
    answer = Answer("Fine.", usage={"output_tokens": 100, "reasoning_tokens": 90})
    usage = (await talk(emulate(lambda request: answer, vendor=vendor), api="chat").say()).usage
    assert (usage.output_tokens, usage.reasoning_tokens) == (100, 90)


async def test_a_server_that_does_not_know_phases_is_sent_none(emulate, talk):
    unknown = faults.HttpError(400, "Unknown parameter: 'input[0].phase'.")
    server = emulate(lambda request: unknown if "phase" in str(request.body) else "Fine.")
    await talk(server).step(assistant("One moment.", phase="commentary"), user("Well?"))
    assert len(server.requests) == 2
