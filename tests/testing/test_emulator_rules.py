"""Each rule refuses its faulty request and accepts the corrected one."""

import openai
import pytest

from callboard.testing import Answer, call

USER = {"role": "user", "content": "Hello"}
CALL = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "ok"}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "ok"}
TOOL = {"type": "function", "function": {"name": "f"}}


def items(*input):
    return {"input": list(input)}


def said(*parts):
    return {"role": "assistant", "content": list(parts)}


def function(name="f", **fields):
    return {"tools": [{"type": "function", "name": name, **fields}]}


def pair(id):
    return items({**CALL, "call_id": id}, {**OUTPUT, "call_id": id})


def calling(id="c1"):
    call = {"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}}
    return {"role": "assistant", "tool_calls": [call]}


def messages(*given):
    return {"messages": [USER, *given]}


def closed(**properties):
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def nested(levels):
    return closed(inner=nested(levels - 1)) if levels else {"type": "string"}


RESPONSES = [
    ("call_without_output", "No tool output found for function call c1.", items(CALL), items(CALL, OUTPUT)),
    (
        "output_without_call",
        "function call output with call_id c1.",
        items(OUTPUT, CALL),
        items(CALL, OUTPUT),
    ),
    (
        "duplicate_item",
        "Duplicate item found with id msg_1.",
        items({**USER, "id": "msg_1"}, {**USER, "id": "msg_1"}),
        items(USER, USER),
    ),
    (
        "invented_id",
        "Invalid 'input[1].id': 'fake'. Expected an ID that begins with 'msg'.",
        items(USER, {**USER, "id": "fake"}),
        items(USER, {**USER, "id": "msg_1"}),
    ),
    ("unknown_parameter", "'input[0].status'", items({**CALL, "status": None}, OUTPUT), items(CALL, OUTPUT)),
    ("unknown_parameter", "'input[0].name'", items({**USER, "name": "ada"}), items(USER)),
    (
        "wrong_content_part",
        "Invalid value: 'input_text'. Supported values are: 'output_text' and 'refusal'.",
        items(said({"type": "input_text", "text": "x"})),
        items(said({"type": "output_text", "text": "x"})),
    ),
    (
        "wrong_content_part",
        "'input_image'",
        items(said({"type": "input_image", "file_id": "file-1"})),
        items({"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}),
    ),
    ("unknown_role", "'tool'", items({**USER, "role": "tool"}), items(USER, {"type": "future_call"})),
    ("unknown_phase", "'aside'", items(said() | {"phase": "aside"}), items(said() | {"phase": "commentary"})),
    ("tool_name", "does not match pattern", function("счета"), function("a-B_1")),
    ("tool_name", "string too long", function("f" * 129), function("f" * 128)),
    ("call_id_too_long", "'input[0].call_id'", pair("c" * 65), pair("c" * 64)),
    ("empty_call_id", "empty string", pair(""), pair("c")),
    ("missing_parameter", "'tools[0].name'", {"tools": [TOOL]}, function()),
    ("wrong_type", "'input[1].output'", items(CALL, {**OUTPUT, "output": 7}), items(CALL, OUTPUT)),
    ("output_limit_too_low", ">= 16", {"max_output_tokens": 15}, {"max_output_tokens": 16}),
    ("no_input", "must be provided", items(), items(USER)),
    ("malformed_body", "expected shape", items("Hello"), items(USER)),
]

CHAT = [
    (
        "call_without_output",
        "must be followed by tool messages",
        messages(calling()),
        messages(calling(), RESULT),
    ),
    ("call_without_output", "c1", messages(calling(), USER, RESULT), messages(calling(), RESULT, USER)),
    ("output_without_call", "preceeding message", messages(RESULT), messages(calling(), RESULT)),
    ("output_without_call", "role 'tool'", messages(calling(), RESULT, RESULT), messages(calling(), RESULT)),
    (
        "empty_tool_calls",
        "'messages[1].tool_calls': empty array",
        messages({"role": "assistant", "content": "x", "tool_calls": []}),
        messages(USER, {"role": "assistant", "content": "x"}),
    ),
    ("missing_parameter", "'messages[1].content'", messages({"role": "assistant"}), messages()),
    ("empty_tools", "empty array", {"tools": []}, {}),
    ("too_many_tools", "array too long", {"tools": [TOOL] * 129}, {"tools": [TOOL] * 128}),
    ("unknown_tool_type", "'web_search'", {"tools": [{"type": "web_search"}]}, {"tools": [TOOL]}),
    (
        "tool_option_without_tools",
        "'tool_choice' is only allowed when 'tools' are specified",
        {"tool_choice": "auto"},
        {"tool_choice": "auto", "tools": [TOOL]},
    ),
    ("tool_option_without_tools", "'parallel_tool_calls'", {"parallel_tool_calls": False}, {}),
    (
        "message_name",
        "'messages[1].name'",
        messages({**USER, "name": "a b"}),
        messages({**USER, "name": "a"}),
    ),
    (
        "tool_name",
        "string too long",
        {"tools": [{**TOOL, "function": {"name": "f" * 65}}]},
        {"tools": [{**TOOL, "function": {"name": "f" * 64}}]},
    ),
    (
        "call_id_too_long",
        "maximum length 40",
        messages(calling("c" * 41), {**RESULT, "tool_call_id": "c" * 41}),
        messages(calling("c" * 40), {**RESULT, "tool_call_id": "c" * 40}),
    ),
    (
        "tools_with_reasoning_effort",
        "not supported for gpt-5.4-mini in /v1/chat/completions.",
        {"model": "gpt-5.4-mini", "tools": [TOOL], "reasoning_effort": "low"},
        {"model": "gpt-5.4-mini", "tools": [TOOL]},
    ),
    (
        "tools_with_reasoning_effort",
        "gpt-6-sol",
        {"model": "gpt-6-sol", "tools": [TOOL]},
        {"model": "gpt-6-sol", "tools": [TOOL], "reasoning_effort": "none"},
    ),
    ("stream_options_without_stream", "only allowed", {"stream_options": {"include_usage": True}}, {}),
    ("no_input", "empty array", {"messages": []}, {}),
]

LOOSE_SCHEMAS = [
    ("'type: \"object\"'", {"anyOf": [closed()]}),
    ("Missing 'a'", closed(a={"type": "string"}) | {"required": []}),
    ("'additionalProperties'", closed(a={"type": "array", "items": {"type": "object"}})),
    ("'additionalProperties'", closed() | {"$defs": {"A": {"anyOf": [{"type": "object"}]}}}),
    ("'allOf' is not permitted", closed(a={"allOf": [{"type": "string"}]})),
    ("11 levels", nested(11)),
    ("1001 enum values", closed(a={"type": "integer", "enum": list(range(1001))})),
    ("5001 properties", closed(**{f"p{number}": {"type": "string"} for number in range(5001)})),
    ("characters", closed(a={"type": "string", "const": "x" * 120_000})),
]


@pytest.mark.parametrize(("rule", "text", "faulty", "mended"), RESPONSES, ids=[case[0] for case in RESPONSES])
def test_responses_rule(wire, rule, text, faulty, mended):
    with wire.refuses(rule, text):
        wire.respond(extra_body=faulty)
    assert wire.respond(extra_body=mended).output_text == "Fine."
    assert wire.emulator.refusals[0].request is wire.emulator.requests[0]


@pytest.mark.parametrize(("rule", "text", "faulty", "mended"), CHAT, ids=[case[0] for case in CHAT])
def test_chat_rule(wire, rule, text, faulty, mended):
    with wire.refuses(rule, text):
        wire.chat(extra_body=faulty)
    assert wire.chat(extra_body=mended).choices[0].message.content == "Fine."


@pytest.mark.parametrize(("text", "schema"), LOOSE_SCHEMAS, ids=[case[0] for case in LOOSE_SCHEMAS])
def test_loose_schema_is_refused_only_when_strict(wire, text, schema):
    with wire.refuses("strict_schema", text, code="invalid_function_parameters", param="tools[0].parameters"):
        wire.respond(extra_body=function(parameters=schema, strict=True))
    wire.respond(extra_body=function(parameters=schema, strict=False))


def test_output_formats_and_chat_tools_are_held_to_strictness_too(wire):
    def requests(schema):
        format = {"name": "verdict", "strict": True, "schema": schema}
        tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}
        yield lambda: wire.respond(text={"format": {"type": "json_schema", **format}})
        yield lambda: wire.chat(response_format={"type": "json_schema", "json_schema": format})
        yield lambda: wire.chat(tools=[tool])

    for send in requests({"type": "object"}):
        with wire.refuses("strict_schema"):
            send()
    # Properties may be named like the forbidden keywords.
    for send in requests(closed(**{"not": nested(9), "if": {"type": "string"}})):
        send()


def test_tool_output_has_a_longest_length(wire):
    with wire.refuses("output_too_long", code="string_above_max_length"):
        wire.respond([CALL, {**OUTPUT, "output": "x" * 10_485_761}])
    wire.respond([CALL, {**OUTPUT, "output": "x" * 10_485_760}])


def test_encrypted_reasoning_works_only_where_it_was_made(start):
    maker, other = start(reasoning=True), start(reasoning=True)
    output = maker.output("Fine.", store=False)
    with other.refuses(
        "foreign_encrypted_content", "could not be verified", code="invalid_encrypted_content"
    ):
        other.respond(output)
    maker.respond(output)


def test_encrypted_reasoning_is_partial_until_its_item_is_done(start):
    wire = start(reasoning=True)
    events = list(wire.respond(stream=True, store=False))
    added = next(event.item.to_dict() for event in events if event.type == "response.output_item.added")
    done, message = events[-1].response.to_dict()["output"]
    with wire.refuses("foreign_encrypted_content"):
        wire.respond([added, message])
    wire.respond([done, message])


def test_model_that_cannot_reason_refuses_all_that_belongs_to_reasoning(start):
    wire = start(reasoning=False)
    with wire.refuses("encrypted_content_unsupported", param="include"):
        wire.respond(include=["reasoning.encrypted_content"])
    with wire.refuses("reasoning_unsupported", "only be provided to a reasoning"):
        wire.respond([{"type": "reasoning", "id": "rs_1", "summary": []}])
    assert [item["type"] for item in wire.output(Answer("Fine.", reasoning="Hm."))] == ["message"]


def test_reasoning_needs_the_very_item_that_followed_it(start):
    wire = start(reasoning=True)
    reasoning, message = wire.output("Fine.")
    anonymous = {key: value for key, value in message.items() if key != "id"}
    with wire.refuses("reasoning_without_following_item"):
        wire.respond([reasoning, anonymous])
    with wire.refuses("item_without_reasoning", "of type 'message'"):
        wire.respond([message])
    wire.respond([reasoning, message])
    wire.respond([anonymous])


def test_hosted_calls_take_no_output_and_their_containers_expire(wire):
    output = wire.output(Answer(hosted=["code_interpreter_call"], calls=[call("f")]))[:1]
    with wire.refuses("output_without_call"):
        wire.respond([*output, {**OUTPUT, "call_id": output[0]["id"]}])
    wire.respond(output)
    wire.emulator.expire_containers()
    with wire.refuses("container_expired"):
        wire.respond(output)


def test_only_the_given_key_and_models_are_accepted(start):
    wire = start(api_key="key", models=["emulated"])
    stranger = wire.connect(api_key="other")
    with wire.refuses("wrong_api_key", status=401, code="invalid_api_key"):
        stranger.responses.create(model="emulated", input="Hello")
    with wire.refuses("wrong_api_key", status=401):
        stranger.conversations.create()
    with wire.refuses("unknown_model", "`missing`", status=404, code="model_not_found"):
        wire.chat(model="missing")
    wire.respond()
    assert [model.id for model in wire.client.models.list()] == ["emulated"]
    assert [request.texts() for request in wire.emulator.requests] == [["Hello"]] * 3


def test_context_window_counts_history_that_the_server_holds(start):
    wire, text = start(context_window=100), "x" * 300
    first = wire.respond(text)
    with wire.refuses("context_overflow", code="context_length_exceeded", param="input"):
        wire.respond(text, previous_response_id=first.id)
    with wire.refuses("context_overflow", code="context_length_exceeded", param="messages"):
        wire.chat(text * 2, stream=True)
    stream = wire.respond(text * 2, stream=True)
    with pytest.raises(openai.APIError, match="exceeds the context window"):
        list(stream)
    assert stream.response.status_code == 200


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b'{"model": "m", "input": 7, "messages": [7]}'])
@pytest.mark.parametrize("path", ["responses", "chat/completions"])
def test_nonsense_gets_400_rather_than_a_crash(wire, path, body):
    assert wire.http.post(f"{wire.emulator.base_url}/{path}", content=body).status_code == 400
    assert [refusal.rule for refusal in wire.emulator.refusals] == ["malformed_body"]
