"""History that the server holds, and what the model sees of it."""

import pytest

from callboard.testing import Answer, Seen, call

IMAGE = "data:image/png;base64,AAAA"


def user(text):
    return {"role": "user", "content": text}


def test_every_api_and_state_mode_shows_the_same_conversation_at_the_same_cost(wire):
    parts = [
        {"type": "input_text", "text": "Paid?"},
        {"type": "input_image", "image_url": IMAGE},
        {"type": "input_file", "file_id": "file-1"},
    ]
    question = [{"role": "developer", "content": "Mind the rules."}, user(parts)]
    reply = ["Looking.", call("lookup", order="7")]
    seen, cost = [], []

    for mode in ("local", "chain", "conversation"):
        wire.will_say(reply)
        state = {"conversation": wire.client.conversations.create().id} if mode == "conversation" else {}
        first = wire.respond(question, store=mode != "local", **state)
        input = [{"type": "function_call_output", "call_id": first.output[1].call_id, "output": "paid"}]
        if mode == "local":
            input = question + [item.to_dict() for item in first.output] + input
        if mode == "chain":
            state = {"previous_response_id": first.id}
        usage = wire.respond(input, instructions="Be brief.", **state).usage
        seen.append(wire.seen)
        cost.append((usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens))

    parts = [
        {"type": "text", "text": "Paid?"},
        {"type": "image_url", "image_url": {"url": IMAGE}},
        {"type": "file", "file": {"file_id": "file-1"}},
    ]
    messages = [{"role": "system", "content": "Be brief."}, question[0], user(parts)]
    wire.will_say(reply)
    message = wire.chat(messages).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "paid"}
    usage = wire.chat([*messages, message.to_dict(), result]).usage
    seen.append(wire.seen)
    cost.append((usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens))

    expected = (
        Seen("system", "Mind the rules."),
        Seen("user", "Paid?", attachments=(IMAGE, "file-1")),
        Seen("assistant", "Looking."),
        Seen("call", '{"order": "7"}', "lookup"),
        Seen("result", "paid", "lookup"),
    )
    assert seen == [expected] * 4
    assert wire.emulator.requests[-1].instructions == "Be brief."
    assert len(set(cost)) == 1
    assert cost[0][0] > cost[0][1] > 0


def test_usage_counts_reasoning_and_can_be_overridden(start):
    wire = start(reasoning=True)
    usage = wire.respond().usage
    assert usage.output_tokens > usage.output_tokens_details.reasoning_tokens > 0
    wire.will_say(Answer("Fine.", usage={"input_tokens": 1000, "output_tokens": 50}))
    assert wire.respond().usage.total_tokens == 1050


def test_successors_of_one_response_do_not_see_each_other(wire):
    parent = wire.respond("root").id
    wire.respond("left", previous_response_id=parent)
    wire.respond("right", previous_response_id=parent)
    assert wire.emulator.requests[-1].texts("user") == ["root", "right"]


def test_chain_inherits_input_items_but_not_instructions_or_tools(wire):
    note = {"role": "developer", "content": "Stays."}
    first = wire.respond([note], instructions="Goes.", tools=[{"type": "web_search"}])
    wire.respond(previous_response_id=first.id)
    request = wire.emulator.requests[-1]
    assert (request.instructions, request.tools, request.texts("system")) == ("", (), ["Stays."])


def test_requests_of_a_chain_share_the_history_that_they_saw(wire):
    previous = wire.respond().id
    for _ in range(2):
        previous = wire.respond(previous_response_id=previous).id
    _, second, third = wire.emulator.requests
    assert all(earlier is later for earlier, later in zip(second.seen, third.seen[:3], strict=True))


def test_only_stored_responses_can_be_fetched_or_continued(wire):
    stored, unstored = wire.respond(), wire.respond(store=False)
    assert wire.client.responses.retrieve(stored.id) == stored
    with wire.refuses("response_not_found", status=404):
        wire.client.responses.retrieve(unstored.id)
    text = f"Previous response with id '{unstored.id}' not found."
    with wire.refuses("previous_response_not_found", text, code="previous_response_not_found"):
        wire.respond(previous_response_id=unstored.id)
    wire.client.responses.delete(stored.id)
    with wire.refuses("previous_response_not_found"):
        wire.respond(previous_response_id=stored.id)


def test_forgetting_expires_responses_items_and_conversations(wire):
    response, conversation = wire.respond(), wire.client.conversations.create()
    reference = [{"type": "item_reference", "id": response.output[0].id}]
    wire.respond(reference)
    assert wire.seen == (Seen("assistant", "Fine."),)
    wire.emulator.forget()
    with wire.refuses("previous_response_not_found"):
        wire.respond(previous_response_id=response.id)
    with wire.refuses("item_not_stored", status=404):
        wire.respond(reference)
    with wire.refuses("conversation_not_found", status=404):
        wire.respond(conversation=conversation.id)


def test_chain_and_conversation_exclude_each_other(wire):
    previous, conversation = wire.respond().id, wire.client.conversations.create().id
    with wire.refuses(
        "chain_and_conversation", "only providing one of", code="mutually_exclusive_parameters"
    ):
        wire.respond(previous_response_id=previous, conversation=conversation)
    wire.respond(conversation={"id": conversation})


def test_conversation_is_locked_while_a_response_is_under_way(wire):
    conversation = wire.client.conversations.create().id

    def overlap(request):
        with wire.refuses("conversation_locked", "Another process", code="conversation_locked"):
            wire.respond(conversation=conversation)
        with wire.refuses("conversation_locked"):
            wire.client.conversations.items.create(conversation, items=[user("late")])
        return "First."

    wire.emulator.play = overlap
    wire.respond("one", conversation=conversation)
    wire.will_say()
    wire.respond("two", conversation=conversation)
    assert wire.emulator.requests[-1].texts() == ["one", "First.", "two"]


def test_conversation_takes_twenty_items_at_a_time_and_lists_them_in_pages(wire):
    conversations, items = wire.client.conversations, [user(str(number)) for number in range(25)]
    with wire.refuses("too_many_items", code="array_above_max_length"):
        conversations.create(items=items[:21])
    id = conversations.create(items=items[:20]).id
    with wire.refuses("too_many_items"):
        conversations.items.create(id, items=items[:21])
    conversations.items.create(id, items=items[20:])

    page = conversations.items.list(id)
    assert (len(page.data), page.data[0].content[0].text, page.has_more) == (20, "24", True)
    listed = conversations.items.list(id, order="asc", limit=7)
    assert [item.content[0].text for item in listed] == [str(number) for number in range(25)]
    with wire.refuses("page_size"):
        conversations.items.list(id, limit=101)
    with wire.refuses("page_start", status=404):
        conversations.items.list(id, after="msg_unknown")
    conversations.delete(id)
    with wire.refuses("conversation_not_found", status=404):
        conversations.retrieve(id)


def test_input_items_hold_what_a_response_was_given_but_not_its_output(wire):
    second = wire.respond("two", previous_response_id=wire.respond("one").id)
    listed = wire.client.responses.input_items.list(second.id, limit=2)
    assert [item.content[0].text for item in listed] == ["two", "Fine.", "one"]


def test_compacted_history_starts_a_new_chain(wire):
    compacted = wire.connect(_strict_response_validation=False).responses.compact(
        model="emulated", previous_response_id=wire.respond("one").id
    )
    with wire.refuses("previous_response_not_found"):
        wire.respond(previous_response_id=compacted.id)
    wire.respond([item.to_dict(warnings=False) for item in compacted.output])
    assert wire.seen == (Seen("user", "one"), Seen("hosted", name="compaction"))


@pytest.mark.parametrize("text", ["Hi", "It was  paid.\n", "支払い済みです" * 5, "word " * 2000])
def test_text_streams_in_several_deltas_that_add_up(wire, text):
    wire.will_say(text, text)
    events = [
        event.delta for event in wire.respond(stream=True) if event.type == "response.output_text.delta"
    ]
    chunks = [piece for chunk in wire.chat(stream=True) if (piece := chunk.choices[0].delta.content)]
    assert events == chunks
    assert len(events) > 1
    assert "".join(events) == text


def test_streamed_response_has_every_kind_of_item_and_can_be_replayed(wire):
    cited = {"type": "file_citation", "file_id": "file-1", "filename": "a.txt", "index": 3}
    hosted = ["web_search_call", "file_search_call", "code_interpreter_call", "mcp_call"]
    answer = Answer(
        "See.", calls=[call("f")], reasoning="Hm.", hosted=hosted, citations=[cited], phase="commentary"
    )
    wire.will_say(answer)
    events = list(wire.respond(stream=True, store=False))
    output = [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.to_dict()["output"] == output
    assert output[-2]["phase"] == "commentary"
    wire.respond(
        [*output, {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "ok"}]
    )
    assert wire.seen == (
        Seen("reasoning", "Hm."),
        *(Seen("hosted", name=name) for name in hosted),
        Seen("assistant", "See.", citations=("file-1",)),
        Seen("call", "{}", "f"),
        Seen("result", "ok", "f"),
    )


def test_chat_chunks_assemble_into_the_message(wire):
    wire.will_say(["On it.", call("f", a=1), call("g", b=2)])
    options = {"messages": [user("Hello")], "stream_options": {"include_usage": True}}
    with wire.client.chat.completions.stream(model="emulated", **options) as stream:
        completion = stream.get_final_completion()
    [choice] = completion.choices
    calls = [(each.function.name, each.function.arguments) for each in choice.message.tool_calls]
    assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
    assert calls == [("f", '{"a": 1}'), ("g", '{"b": 2}')]
    assert completion.usage.total_tokens > 0
    assert not any(chunk.usage for chunk in wire.chat(stream=True))
