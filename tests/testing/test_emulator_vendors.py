"""Each vendor's departures from OpenAI's protocol."""

import openai
import pytest

from callboard.testing import Answer, Call, Seen, call, faults

USER = {"role": "user", "content": "Hello"}
SAID = {"role": "assistant", "content": "It was"}


@pytest.fixture
def vendor(start):
    def vendor(name, **options):
        wire = start(vendor=name, **options)
        # These servers do not keep to the client's types.
        wire.client = wire.connect(_strict_response_validation=False)
        return wire

    return vendor


def calling(wire, made=None):
    """The history after one call, with the model's message exactly as it came."""
    wire.will_say(made or call("f"))
    message = wire.chat().choices[0].message.to_dict()
    return [USER, message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "ok"}]


def test_azure_serves_deployments_by_version_and_key_header(vendor):
    wire = vendor("azure", api_key="key", models=["emulated", "prod"])
    origin = wire.emulator.origin
    client = openai.AzureOpenAI(
        azure_endpoint=origin, azure_deployment="prod", api_version="1", api_key="key", http_client=wire.http
    )
    client.chat.completions.create(model="ignored", messages=[USER])
    client.responses.create(model="prod", input="Hello")
    wire.respond()
    assert [(request.path, request.model) for request in wire.emulator.requests] == [
        ("/openai/deployments/prod/chat/completions?api-version=1", "prod"),
        ("/openai/responses?api-version=1", "prod"),
        ("/openai/v1/responses", "emulated"),
    ]
    with wire.refuses("unknown_model", status=404, code="DeploymentNotFound"):
        wire.respond(model="missing")
    wire.client = wire.connect(base_url=f"{origin}/openai/deployments/prod")
    with wire.refuses("missing_api_version", status=404):
        wire.chat(extra_headers={"api-key": "key"})
    with wire.refuses("wrong_api_key", status=401):
        wire.chat(extra_query={"api-version": "1"})


def test_azure_streams_chunks_without_choices_or_delta_and_has_its_own_status_for_lost_items(vendor):
    wire = vendor("azure")
    chunks = list(wire.chat(stream=True))
    assert chunks[0].choices == []
    assert chunks[-2].choices[0].delta is None
    with wire.refuses("item_not_stored", status=400):
        wire.respond([{"type": "reasoning", "id": "rs_1", "summary": []}])


@pytest.mark.parametrize("name", ["anthropic", "gemini", "deepseek", "mistral"])
def test_vendors_without_the_responses_api_give_404(vendor, name):
    wire = vendor(name)
    assert wire.emulator.base_url.endswith(f"/{name}/v1")
    with pytest.raises(openai.NotFoundError):
        wire.respond()


def test_anthropic_refuses_prefill_hoists_system_messages_and_ignores_strictness(vendor):
    wire = vendor("anthropic")
    with wire.refuses("trailing_assistant", "does not support assistant message prefill"):
        wire.chat([USER, SAID])
    loose = {"type": "function", "function": {"name": "f", "strict": True, "parameters": {"type": "object"}}}
    wire.chat(
        [{"role": "system", "content": "A"}, USER, {"role": "developer", "content": "B"}], tools=[loose]
    )
    assert (wire.emulator.requests[-1].instructions, wire.seen) == ("A\nB", (Seen("user", "Hello"),))


def test_gemini_wants_its_signature_back_and_wraps_errors_in_an_array(vendor):
    wire = vendor("gemini")
    history = calling(wire)
    [made] = history[1]["tool_calls"]
    assert made["id"] == ""
    wire.chat(history)
    del made["extra_content"]
    with pytest.raises(openai.BadRequestError) as caught:
        wire.chat(history)
    [body] = caught.value.response.json()
    assert body["error"]["status"] == "INVALID_ARGUMENT"
    assert "missing a thought_signature" in body["error"]["message"]
    made["extra_content"] = {"google": {"thought_signature": "skip_thought_signature_validator"}}
    wire.will_say(call("f"))
    assert list(wire.chat(history, stream=True))[-1].choices[0].finish_reason == "stop"


def test_deepseek_wants_its_reasoning_back_with_calls(vendor):
    wire = vendor("deepseek")
    history = calling(wire, Answer(calls=[call("f")], reasoning="Let me see."))
    deltas = [chunk.choices[0].delta.to_dict() for chunk in wire.chat(history, stream=True)]
    assert Seen("reasoning", "Let me see.") in wire.seen
    assert any(delta.get("reasoning_content") for delta in deltas)
    del history[1]["reasoning_content"]
    with wire.refuses("missing_reasoning_content", "must be passed back"):
        wire.chat(history)


def test_mistral_wants_short_call_ids_and_no_trailing_assistant(vendor):
    wire = vendor("mistral")
    wire.chat(calling(wire))
    foreign = calling(wire, Call("f", id="call_1234"))
    with wire.refuses("call_id_format", code="3280"):
        wire.chat(foreign)
    with wire.refuses("trailing_assistant", "Expected last role User or Tool", code="3230"):
        wire.chat([USER, SAID])


@pytest.mark.parametrize(("name", "status"), [("vllm", 400), ("llama.cpp", 500)])
@pytest.mark.parametrize("api", ["chat", "respond"])
def test_templates_want_roles_to_alternate(vendor, name, status, api):
    wire = vendor(name)
    send, said, note = getattr(wire, api), {**SAID, "type": "message"}, {"role": "system", "content": "Note"}
    for faulty in ([USER, USER], [said, USER], [USER, said, said, USER], [USER, note]):
        with wire.refuses("roles_must_alternate", "Conversation roles must alternate", status=status):
            send(faulty)
    send([note, USER, said, USER])


def test_text_and_parallel_calls_count_as_one_turn_of_a_template(vendor):
    wire = vendor("vllm")
    output = wire.output(["Looking.", call("f"), call("g")])
    results = [
        {"type": "function_call_output", "call_id": item["call_id"], "output": "ok"} for item in output[1:]
    ]
    assert wire.respond([USER, *output, *results]).output_text == "Fine."


def test_vllm_silently_stores_nothing(vendor):
    wire = vendor("vllm")
    first = wire.respond(store=True)
    with wire.refuses("previous_response_not_found"):
        wire.respond(previous_response_id=first.id)


@pytest.mark.parametrize("name", ["ollama", "mlx"])
def test_server_that_ignores_the_previous_response_loses_the_history_with_http_200(vendor, name):
    wire = vendor(name)
    second = wire.respond("two", previous_response_id=wire.respond("one").id)
    assert wire.seen == (Seen("user", "two"),)
    assert second.previous_response_id is None


def test_ollama_streams_parallel_calls_under_one_index(vendor):
    wire = vendor("ollama")
    wire.will_say([call("f"), call("g")])
    chunks = list(wire.chat(stream=True))
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert {part.index for part in parts} == {0}
    assert len({part.id for part in parts if part.id}) == 2
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_llama_cpp_keeps_no_state(vendor):
    wire = vendor("llama.cpp")
    first = wire.respond("one", conversation="conv_1")
    wire.respond("two", conversation="conv_1", previous_response_id=None)
    assert wire.seen == (Seen("user", "two"),)
    with wire.refuses("previous_response_unsupported"):
        wire.respond(previous_response_id=first.id)
    with wire.refuses("unknown_route", status=404):
        wire.client.conversations.create()
    with wire.refuses("response_not_found", status=404):
        wire.client.responses.retrieve(first.id)


def test_llama_cpp_continues_one_trailing_assistant_message_and_refuses_two(vendor):
    wire = vendor("llama.cpp")
    wire.will_say(" paid.")
    assert wire.chat([USER, SAID]).choices[0].message.content == "It was paid."
    with wire.refuses("two_trailing_assistants", "2 or more assistant messages"):
        wire.chat([USER, SAID, SAID])


def test_llama_cpp_is_particular_about_replayed_items(vendor):
    wire = vendor("llama.cpp")
    malformed = calling(wire, Call("f", '{"a": '))
    with wire.refuses("malformed_arguments", status=500):
        wire.chat(malformed)
    with wire.refuses("untyped_assistant_message"):
        wire.respond([USER, SAID, USER])
    with wire.refuses("item_reference_unsupported"):
        wire.respond([{"type": "item_reference", "id": "msg_1"}])
    with wire.refuses("reasoning_without_text"):
        wire.respond([USER, {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}])
    wire.respond([USER, *wire.output(Answer("Fine.", reasoning="Hm.")), USER])


def test_llama_cpp_streams_bare_events_and_hides_an_output_limit(vendor):
    wire = vendor("llama.cpp", context_window=50)
    wire.will_say(faults.incomplete(call("f")))
    events = [event.to_dict() for event in wire.respond(stream=True)]
    assert not any({"sequence_number", "output_index"} & set(event) for event in events)
    assert "response.function_call_arguments.done" not in [event["type"] for event in events]
    assert events[-1]["type"] == "response.completed"
    assert "id" not in events[-1]["response"]["output"][0]
    with wire.refuses("context_overflow", type="exceed_context_size_error"):
        wire.respond("x" * 500, stream=True)


SCHEMA = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "v", "schema": {"type": "object"}}}
}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}


@pytest.mark.parametrize("name", ["groq", "gemini", "deepseek", "vllm", "ollama", "llama.cpp"])
def test_a_schema_beside_tools_is_refused_or_hides_them(vendor, name):
    wire = vendor(name)
    if name in ("groq", "gemini", "deepseek"):
        with pytest.raises(openai.BadRequestError):
            wire.chat(**SCHEMA, **TOOLS)
    else:
        wire.chat(**SCHEMA, **TOOLS)
        assert wire.emulator.requests[-1].tools == ()


def test_openrouter_wants_its_details_back_and_relays_the_error(vendor):
    wire = vendor("openrouter")
    history = calling(wire)
    wire.chat(history)
    del history[1]["reasoning_details"]
    with pytest.raises(openai.BadRequestError) as caught:
        wire.chat(history)
    assert caught.value.body["message"] == "Provider returned error"
    assert "reasoning details" in caught.value.body["metadata"]["raw"]


def test_deepseek_wants_reasoning_on_plain_answers_too_when_there_are_tools(vendor):
    wire = vendor("deepseek")
    wire.chat([USER, SAID, USER])
    with wire.refuses("missing_reasoning_content"):
        wire.chat([USER, SAID, USER], **TOOLS)


def test_xai_counts_reasoning_apart(vendor):
    wire = vendor("xai")
    wire.will_say(Answer("Fine.", usage={"input_tokens": 5, "output_tokens": 100, "reasoning_tokens": 90}))
    usage = wire.chat().usage
    assert (usage.completion_tokens, usage.total_tokens) == (10, 105)
