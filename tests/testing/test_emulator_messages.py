"""The emulator's Messages API, through Anthropic's own client, which checks each event against its types."""

import anthropic
import pytest

from callboard.testing import Answer, Emulator, Seen, call, faults

USER = {"role": "user", "content": "Hello"}
USE = {"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "Shipped."}
TEXT = {"type": "text", "text": "Well?"}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


@pytest.fixture
def server():
    with Emulator(lambda request: "Fine.", api_key="key") as running:
        yield running


@pytest.fixture
def messages(server, loopback_http):
    options = {"max_retries": 0, "_strict_response_validation": True, "http_client": loopback_http}
    return anthropic.Anthropic(base_url=server.origin, api_key="key", **options).messages


def fields(*messages, **more):
    return {"model": "emulated", "max_tokens": 2000, "messages": messages or [USER], **more}


def said(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def told(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest.mark.parametrize("streamed", [True, False])
def test_a_tool_loop_with_thinking(server, messages, streamed):
    page = {"type": "url_citation", "url": "https://example.com", "title": "Example"}
    calls = [call("lookup", order="7")]
    server.play = lambda request: Answer(
        "Looking.", calls=calls, hosted=["web_search_call"], citations=[page]
    )
    if streamed:
        with messages.stream(**fields(system="Be brief.", **THINKING)) as stream:
            first = stream.get_final_message()
    else:
        first = messages.create(**fields(system="Be brief.", **THINKING))
    assert (first.stop_reason, first.content[-1].input) == ("tool_use", {"order": "7"})
    result = RESULT | {"tool_use_id": first.content[-1].id}
    messages.create(**fields(USER, said(*first.content), told(result), **THINKING))
    assert server.requests[0].instructions == "Be brief."
    assert server.requests[1].seen[1:] == (
        Seen("reasoning", "Thinking it over."),
        Seen("hosted", name="web_search_call"),
        Seen("assistant", "Looking.", citations=(page["url"],)),
        Seen("call", '{"order": "7"}', "lookup"),
        Seen("result", "Shipped.", "lookup"),
    )


TIFF = {"type": "image", "source": {"type": "base64", "media_type": "image/tiff", "data": "AAAA"}}
PNG_AS_JPEG = TIFF | {"source": {"type": "base64", "media_type": "image/jpeg", "data": "iVBORw0KGgoAAAAA"}}
RUNNING = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {}}
UNIONS = {"properties": {f"field_{n}": {"type": ["string", "null"]} for n in range(17)}}
MARKED = TEXT | {"cache_control": {"type": "ephemeral"}}
BROKEN = {
    "unknown_parameter": fields(extra_body={"stream_options": {}}),
    "unknown_role": fields({"role": "tool", "content": "Shipped."}),
    "trailing_assistant": fields(USER, said(TEXT)),
    "blank_text": fields(told(TEXT | {"text": " "})),
    "empty_content": fields(told()),
    "call_without_output": fields(USER, said(USE), told(TEXT, RESULT)),
    "output_without_call": fields(told(RESULT)),
    "duplicate_call": fields(USER, said(USE), told(RESULT), said(USE), told(RESULT)),
    "call_id_format": fields(USER, said(USE | {"id": "functions.lookup:0"}), told(RESULT)),
    "tool_name": fields(USER, said(USE | {"name": "look up"}), told(RESULT)),
    "malformed_arguments": fields(USER, said(USE | {"input": "{}"}), told(RESULT)),
    "foreign_thinking": fields(USER, said({"type": "thinking", "thinking": "Hmm.", "signature": "x"}), USER),
    "missing_thinking": fields(USER, said(USE), told(RESULT), **THINKING),
    "thinking_budget": fields(max_tokens=1000, **THINKING),
    "wrong_media_type": fields(told(TIFF)),
    "wrong_image_type": fields(told(PNG_AS_JPEG)),
    "missing_container": fields(USER, said(RUNNING, USE), told(RESULT)),
    "root_combinator": fields(tools=[{"name": "lookup", "input_schema": {"type": "object", "anyOf": []}}]),
    "property_name": fields(
        tools=[{"name": "a", "input_schema": {"type": "object", "properties": {"$top": {}}}}]
    ),
    "too_many_unions": fields(output_config={"format": {"type": "json_schema", "schema": UNIONS}}),
    "too_many_breakpoints": fields(told(*[MARKED] * 5)),
    "tool_schema": fields(tools=[{"name": "lookup", "input_schema": {}}]),
    "strict_schema": fields(output_config={"format": {"type": "json_schema", "schema": {"type": "object"}}}),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_rule_is_refused(server, messages, rule):
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(**BROKEN[rule])
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert [refusal.rule for refusal in server.refusals] == [rule]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (faults.refusal(), "refusal"),
        (faults.incomplete(), "max_tokens"),
        (Answer("So", paused=True), "pause_turn"),
    ],
)
def test_endings(server, messages, reply, reason):
    server.play = lambda request: reply
    with messages.stream(**fields()) as stream:
        assert stream.get_final_message().stop_reason == reason


@pytest.mark.parametrize("fault", [faults.server_error(529), faults.error_event()], ids=["status", "stream"])
def test_overload(server, messages, fault):
    server.play = lambda request: fault
    with pytest.raises(anthropic.APIStatusError) as caught:
        list(messages.create(**fields(stream=True)))
    assert caught.value.body["error"]["type"] == "overloaded_error"


def test_the_newer_models_bind_thinking_to_what_came_before(server, messages):
    newer = {"model": "claude-sonnet-5-5", **THINKING}
    history = USER, said(*messages.create(**fields(system="One.", **newer)).content), USER
    messages.create(**fields(*history, system="One.", **newer))
    with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
        messages.create(**fields(*history, system="Two.", **newer))
    assert [refusal.rule for refusal in server.refusals] == ["changed_prefix"]
