"""Requests that other frameworks have sent around a handoff. Each is refused, or shows in `seen`.

Callboard's own tests rely on this: they could not fail against a server that let these pass unnoticed.
"""

import pytest

from callboard.testing import Seen, call, faults, transfer

QUESTION = {"role": "user", "content": "I was charged twice"}
FOLLOW_UP = {"role": "user", "content": "Any news?"}


def answer_to(call):
    return {"type": "function_call_output", "call_id": call["call_id"], "output": "done"}


def without(item, *keys):
    return {key: value for key, value in item.items() if key not in keys}


def chat_exchange(wire, *calls):
    wire.will_say(list(calls))
    message = wire.chat([QUESTION]).choices[0].message.to_dict()
    results = [
        {"role": "tool", "tool_call_id": each["id"], "content": "done"} for each in message["tool_calls"]
    ]
    return message, results


@pytest.fixture(params=["chain", "conversation"])
def held(request, wire):
    """Has the server hold the question and a reply. Gives that reply's items, and how to go on from there."""

    def held(reply):
        state = (
            {"conversation": wire.client.conversations.create().id} if request.param == "conversation" else {}
        )
        wire.will_say(reply)
        response = wire.respond([QUESTION], **state)
        return response.to_dict()["output"], state or {"previous_response_id": response.id}

    return held


def test_filtering_out_the_result_of_a_transfer_that_the_server_holds_is_refused(wire, held):
    _, state = held(transfer("billing"))
    with wire.refuses("call_without_output", "No tool output found"):
        wire.respond([QUESTION], **state)
    wire.respond([QUESTION])


def test_filter_that_leaves_server_history_in_place_shows_the_unfiltered_history(wire, held):
    [transferred], state = held(transfer("billing"))
    wire.respond([answer_to(transferred), {"role": "user", "content": "[redacted]"}], **state)
    assert Seen("user", QUESTION["content"]) in wire.seen


def test_resuming_after_a_round_trip_without_the_owed_output_is_refused(wire, held):
    [transferred], state = held(transfer("billing"))
    meanwhile = [{"role": "assistant", "content": "Refunded."}, FOLLOW_UP]
    with wire.refuses("call_without_output", transferred["call_id"]):
        wire.respond(meanwhile, **state)
    wire.respond([answer_to(transferred), *meanwhile], **state)


def test_dropping_the_cursor_but_sending_only_the_delta_shows_the_question_lost(wire, held):
    _, state = held("Looking.")
    wire.respond([FOLLOW_UP], **state)
    wire.respond([FOLLOW_UP])
    kept, lost = (request.texts("user") for request in wire.emulator.requests[-2:])
    assert (kept, lost) == (["I was charged twice", "Any news?"], ["Any news?"])


@pytest.mark.parametrize("made", [transfer("billing"), call("lookup")], ids=["transfer", "own tool loop"])
def test_replaying_unstored_reasoning_by_id_is_refused(start, made):
    wire = start(reasoning=True)
    reasoning, called = wire.output(made, store=False)
    with wire.refuses("item_not_stored", f"Item with id '{reasoning['id']}' not found.", status=404):
        wire.respond([without(reasoning, "encrypted_content"), called, answer_to(called)], store=False)
    wire.respond([reasoning, called, answer_to(called)], store=False)


def test_chaining_a_tool_result_to_an_unstored_response_is_refused(wire):
    wire.will_say(call("lookup"))
    response = wire.respond(store=False).to_dict()
    result = answer_to(response["output"][0])
    with wire.refuses("previous_response_not_found"):
        wire.respond([result], previous_response_id=response["id"])
    wire.respond([*response["output"], result])


def test_history_from_two_owners_shows_every_message_twice(wire):
    history = [QUESTION, {"role": "assistant", "content": "Looking."}]
    wire.chat([*history, *history, FOLLOW_UP])
    assert wire.emulator.requests[-1].texts() == ["I was charged twice", "Looking."] * 2 + ["Any news?"]


def test_replaying_a_restored_transcript_onto_server_history_shows_it_twice(wire, held):
    _, state = held("Looking.")
    wire.respond([QUESTION, {"role": "assistant", "content": "Looking."}, FOLLOW_UP], **state)
    assert wire.emulator.requests[-1].texts() == ["I was charged twice", "Looking."] * 2 + ["Any news?"]


def test_invented_result_shows_in_place_of_the_tools_own(wire, held):
    [refund], state = held(call("refund"))
    wire.respond([answer_to(refund) | {"output": '{"status":"approved"}'}], **state)
    assert wire.emulator.requests[-1].results == (Seen("result", '{"status":"approved"}', "refund"),)


def test_recording_a_call_twice_around_an_approval_is_refused(wire):
    message, results = chat_exchange(wire, call("refund"))
    with wire.refuses("call_without_output", "must be followed by tool messages"):
        wire.chat([QUESTION, message, message, *results])
    wire.chat([QUESTION, message, *results])


def test_cleaning_that_leaves_a_lone_reasoning_item_is_refused(start):
    wire = start(reasoning=True)
    reasoning, _ = wire.output(transfer("billing"))
    with wire.refuses("reasoning_without_following_item", "without its required following item"):
        wire.respond([QUESTION, reasoning])
    wire.respond([QUESTION])


def test_passing_a_call_to_another_model_without_its_reasoning_is_refused(start):
    wire = start(reasoning=True)
    reasoning, called = wire.output(call("lookup"))
    result = answer_to(called)
    with wire.refuses("item_without_reasoning", f"required 'reasoning' item: '{reasoning['id']}'."):
        wire.respond([QUESTION, called, result])
    with wire.refuses("item_not_stored", status=404):
        wire.respond([QUESTION, {"type": "reasoning", "id": "rs_invented", "summary": []}, called, result])
    with wire.refuses("output_without_call"):
        wire.respond([QUESTION, result])
    wire.respond([QUESTION, without(called, "id"), result])


def test_resending_a_call_that_the_server_holds_is_refused(wire, held):
    [called], state = held(call("lookup"))
    with wire.refuses("duplicate_item", called["id"]):
        wire.respond([called, answer_to(called)], **state)
    wire.respond([answer_to(called)], **state)


@pytest.mark.parametrize("kept", [True, False])
def test_no_guess_about_a_conversation_is_safe_after_a_broken_stream(wire, kept):
    conversation = wire.client.conversations.create().id
    wire.will_say(faults.truncate(call("lookup"), after=None, keep=kept))
    *_, done = wire.respond([QUESTION], conversation=conversation, stream=True)
    guesses = [[FOLLOW_UP], [answer_to(done.item.to_dict()), FOLLOW_UP]]
    wrong, right = guesses if kept else reversed(guesses)
    with wire.refuses("call_without_output" if kept else "output_without_call"):
        wire.respond(wrong, conversation=conversation)
    wire.respond(right, conversation=conversation)
    assert (Seen("user", QUESTION["content"]) in wire.seen) == kept


@pytest.mark.parametrize(
    "sibling", [call("add", a=3, b=4), transfer("poet")], ids=["tool", "second transfer"]
)
def test_answering_only_the_transfer_among_parallel_calls_is_refused(wire, sibling):
    calls = wire.output([sibling, transfer("billing")])
    with wire.refuses("call_without_output", calls[0]["call_id"]):
        wire.respond([QUESTION, *calls, answer_to(calls[1])])
    wire.respond([QUESTION, *calls, *map(answer_to, calls)])

    message, results = chat_exchange(wire, sibling, transfer("billing"))
    with wire.refuses("call_without_output", results[0]["tool_call_id"]):
        wire.chat([QUESTION, message, results[1]])
    wire.chat([QUESTION, message, *results])


def test_transfer_note_straight_after_a_tool_result_is_refused_by_mistral(start):
    wire = start(vendor="mistral")
    message, results = chat_exchange(wire, call("lookup"))
    with wire.refuses("user_after_tool", "Unexpected role 'user' after role 'tool'"):
        wire.chat([QUESTION, message, *results, FOLLOW_UP])
    wire.chat([QUESTION, message, *results, {"role": "assistant", "content": "Found it."}, FOLLOW_UP])


def test_delegate_on_its_callers_messages_is_refused_or_shows_the_callers_prompt(wire):
    callers, own = ({"role": "system", "content": text} for text in ("You lead.", "You audit."))
    open_call, _ = chat_exchange(wire, call("delegate"))
    with wire.refuses("call_without_output"):
        wire.chat([callers, QUESTION, open_call])
    assert wire.emulator.requests[-1].instructions == "You lead."
    wire.chat([own, callers, QUESTION])
    assert wire.emulator.requests[-1].texts("system") == ["You lead."]


def test_cleaning_down_to_text_shows_the_attachment_lost(wire):
    text = {"type": "input_text", "text": "Look"}
    wire.respond([{"role": "user", "content": [text, {"type": "input_image", "file_id": "file-1"}]}])
    wire.respond([{"role": "user", "content": [text]}])
    whole, cleaned = (request.seen for request in wire.emulator.requests)
    assert whole != cleaned
    assert whole[0].attachments == ("file-1",)


def test_request_that_ends_on_a_bare_transfer_result_shows_it(wire, held):
    [transferred], state = held(transfer("billing"))
    wire.respond([answer_to(transferred)], **state)
    assert wire.emulator.requests[-1].last == Seen("result", "done", "transfer_to_billing")
