"""Injected faults look to the `openai` client as the real ones do."""

import asyncio
import json
import threading
import time

import openai
import pytest

from callboard.testing import Answer, faults

TEXT = "one two three four"


def heard(stream, into):
    for event in stream:
        if getattr(event, "type", "") == "response.output_text.delta":
            into.append(event.delta)
        elif getattr(event, "choices", None) and event.choices[0].delta.content:
            into.append(event.choices[0].delta.content)


def until(condition):
    # The suite's own timeout bounds this.
    while not condition():
        time.sleep(0.005)


@pytest.fixture(params=["respond", "chat"])
def send(request, wire):
    return getattr(wire, request.param)


@pytest.mark.parametrize(
    ("fault", "status", "code"),
    [
        (faults.rate_limit(), 429, "rate_limit_exceeded"),
        (faults.quota(), 429, "insufficient_quota"),
        (faults.server_error(), 500, None),
        (faults.server_error(503), 503, None),
        (faults.conversation_locked(), 400, "conversation_locked"),
        (faults.content_filter(), 400, "content_filter"),
        (faults.context_overflow(), 400, "context_length_exceeded"),
        (faults.error_event(), 500, "server_error"),
    ],
)
def test_error_status_is_not_counted_as_a_refusal(wire, send, fault, status, code):
    wire.will_say(fault)
    with pytest.raises(openai.APIStatusError) as caught:
        send()
    assert (caught.value.status_code, caught.value.code) == (status, code)
    assert "retry-after" not in caught.value.response.headers
    assert wire.emulator.refusals == []


@pytest.mark.parametrize(("wait", "seconds", "milliseconds"), [(2, "2", None), (0.05, "1", "50")])
def test_rate_limit_says_when_to_retry(wire, wait, seconds, milliseconds):
    wire.will_say(faults.rate_limit(wait))
    with pytest.raises(openai.RateLimitError) as caught:
        wire.respond(stream=True)
    headers = caught.value.response.headers
    assert (headers["retry-after"], headers.get("retry-after-ms")) == (seconds, milliseconds)


def test_dropped_connection_raises_after_its_deltas(wire, send):
    wire.will_say(faults.drop(TEXT, after=2), faults.drop())
    deltas = []
    with pytest.raises(openai.APIConnectionError):
        heard(send(stream=True), deltas)
    assert deltas == ["one", " two"]
    with pytest.raises(openai.APIConnectionError):
        send()
    assert not any(request.aborted for request in wire.emulator.requests)


@pytest.mark.parametrize(("after", "text"), [(0, ""), (3, "one two three"), (9, TEXT), (None, TEXT)])
def test_truncated_stream_ends_silently_without_its_final_event(wire, send, after, text):
    wire.will_say(faults.truncate(TEXT, after=after))
    events, deltas = list(send(stream=True)), []
    heard(events, deltas)
    assert "".join(deltas) == text
    last = events[-1].to_dict()
    assert last.get("type") != "response.completed"
    assert not any(choice["finish_reason"] for choice in last.get("choices", ()))


def test_truncated_body_is_not_json(wire):
    wire.will_say(faults.truncate())
    with pytest.raises(json.JSONDecodeError):
        wire.respond()


def test_nested_error_event_raises(wire, send):
    wire.will_say(faults.error_event(TEXT, nested=True, message="Overloaded"))
    deltas = []
    with pytest.raises(openai.APIError, match="Overloaded"):
        heard(send(stream=True), deltas)
    assert deltas == ["one"]


def test_flat_error_event_raises_nothing(wire):
    wire.will_say(faults.error_event(code="overloaded"))
    *_, last = wire.respond(stream=True)
    assert (last.type, last.code) == ("error", "overloaded")


def test_failed_response_comes_with_http_200_and_cannot_be_continued(wire):
    wire.will_say(*[faults.failed(code="invalid_prompt")] * 3)
    response = wire.respond()
    assert (response.status, response.error.code) == ("failed", "invalid_prompt")
    assert list(wire.respond(stream=True))[-1].type == "response.failed"
    with pytest.raises(openai.APIError):
        list(wire.chat(stream=True))
    with wire.refuses("previous_response_not_found"):
        wire.respond(previous_response_id=response.id)


@pytest.mark.parametrize(("reason", "finish"), [("max_output_tokens", "length"), ("content_filter",) * 2])
def test_incomplete_response_says_why_and_is_stored(wire, reason, finish):
    wire.will_say(*[faults.incomplete("It was", reason=reason)] * 2)
    *_, last = wire.respond(stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", reason)
    assert wire.chat().choices[0].finish_reason == finish
    wire.respond(previous_response_id=last.response.id)
    assert wire.emulator.requests[-1].texts("assistant") == ["It was"]


def test_refusal_and_empty_responses_are_completed(wire):
    wire.will_say(*[faults.refusal("No.")] * 2, *[faults.empty()] * 2)
    *_, last = wire.respond(stream=True)
    assert (last.type, last.response.output[0].content[0].refusal) == ("response.completed", "No.")
    assert "".join(chunk.choices[0].delta.refusal or "" for chunk in wire.chat(stream=True)) == "No."
    response = wire.respond()
    assert (response.status, response.output) == ("completed", [])
    assert wire.chat().choices[0].message.content == ""


def test_streamed_overflow_is_a_nested_error_and_then_a_failed_response(wire):
    wire.will_say(faults.context_overflow())
    create = wire.client.responses.with_streaming_response.create
    with create(model="emulated", input="Hello", stream=True) as response:
        *_, error, failed = (
            json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: ")
        )
    assert error["error"]["code"] == failed["response"]["error"]["code"] == "context_length_exceeded"
    assert failed["type"] == "response.failed"


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        (faults.hang(TEXT, after=1), []),
        (faults.hang(TEXT, after=1, keep=True), ["first", TEXT]),
        (Answer(TEXT, chunk_delay=3600), []),
    ],
)
def test_client_that_leaves_a_stream_has_aborted_and_unlocks_its_conversation(wire, reply, kept):
    conversation = wire.client.conversations.create().id
    wire.will_say(reply)
    with wire.respond("first", conversation=conversation, stream=True) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
        assert not wire.emulator.requests[0].aborted
    until(lambda: wire.emulator.requests[0].aborted)
    wire.respond("second", conversation=conversation)
    assert wire.emulator.requests[-1].texts() == [*kept, "second"]


@pytest.mark.parametrize("waiting_in", ["play", "delay", "hang"])
async def test_client_that_leaves_before_the_first_byte_has_aborted(start, waiting_in):
    asked, finished = threading.Event(), threading.Event()

    def play(request):
        asked.set()
        if waiting_in == "play":
            finished.wait()
        return faults.hang() if waiting_in == "hang" else Answer("Late.", delay=3600)

    emulator = start(play).emulator
    http = openai.DefaultAioHttpClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=emulator.base_url, api_key="key", http_client=http) as client:
        request = asyncio.create_task(client.responses.create(model="emulated", input="Hello"))
        await asyncio.to_thread(asked.wait)
        assert not emulator.requests[0].aborted
        request.cancel()
        await asyncio.wait([request])
    await asyncio.to_thread(until, lambda: emulator.requests[0].aborted)
    finished.set()
