import pytest
from aiohttp import web
from model_kit import QUICK, server_states, user
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseOutputMessage, ResponseOutputText

from callboard.messages.errors import InvalidInput, NotFound
from callboard.messages.transcript import Attachment, Citation
from callboard.models.openai.history import entries_from_messages, read_history
from callboard.models.view import ModelError
from callboard.team.model import Model
from callboard.testing import call

IMAGE = "data:image/png;base64,AAAA"


def said(entries):
    return [(entry.author, entry.text) for entry in entries]


def test_chat_messages_are_cleaned():
    parts = [
        {"type": "text", "text": "Look."},
        {"type": "image_url", "image_url": {"url": IMAGE, "detail": "low"}},
        {"type": "file", "file": {"file_data": "BBBB", "filename": "bill.pdf"}},
    ]
    page = {"url": "https://example.com", "title": "Example", "start_index": 0, "end_index": 4}
    entries = entries_from_messages(
        [
            {"role": "system", "content": "Secret rules."},
            {"role": "user", "content": parts},
            {"role": "assistant", "content": None, "tool_calls": [{"id": "call_1"}]},
            {"role": "tool", "tool_call_id": "call_1", "content": "Secret result."},
            ChatCompletionMessage(
                role="assistant",
                content="Paid.",
                annotations=[{"type": "url_citation", "url_citation": page}],
            ),
        ],
        "billing",
    )
    assert said(entries) == [("user", "Look."), ("billing", "Paid.")]
    assert entries[0].attachments == (
        Attachment(kind="image", url=IMAGE, detail="low"),
        Attachment(kind="file", url="data:application/pdf;base64,BBBB", filename="bill.pdf"),
    )
    assert entries[1].citations == (
        Citation(kind="url_citation", url="https://example.com", title="Example", start=0, end=4),
    )


def test_responses_items_are_cleaned():
    cited = {"type": "file_citation", "file_id": "file-1", "filename": "terms.pdf", "index": 2}
    parts = [
        ResponseOutputText(type="output_text", text="See ", annotations=[]),
        ResponseOutputText(type="output_text", text="it.", annotations=[cited]),
    ]
    entries = entries_from_messages(
        [
            {"type": "message", "role": "developer", "content": "Secret rules."},
            {"role": "user", "content": [{"type": "input_image", "file_id": "file-2", "image_url": None}]},
            {"type": "reasoning", "id": "rs_1", "summary": []},
            {"type": "function_call", "call_id": "call_1", "name": "lookup", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "call_1", "output": "Secret result."},
            {"type": "teleport_call", "id": "tp_1"},
            ResponseOutputMessage(
                id="msg_1", type="message", role="assistant", status="completed", content=parts
            ),
        ],
        "billing",
    )
    assert said(entries) == [("user", ""), ("billing", "See it.")]
    assert entries[0].attachments == (Attachment(kind="image", file_id="file-2"),)
    assert [(each.file_id, each.start) for each in entries[1].citations] == [("file-1", 6)]
    assert "msg_1" not in repr(entries)


@pytest.mark.parametrize(
    "nonsense",
    [
        "Hello",
        {},
        {"role": "customer", "content": "Hello"},
        {"role": "user"},
        {"role": "user", "content": 7},
        {"role": "user", "content": [{"type": "text"}]},
        {"role": "user", "content": [{"type": "input_audio"}]},
        {"role": "user", "content": [{"type": "input_image"}]},
        {"role": "user", "content": [{"type": "file", "file": "bill.pdf"}]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": 7}}]},
        {"type": "item_reference", "id": "msg_1"},
    ],
)
def test_nonsense_is_refused_by_its_index(nonsense):
    with pytest.raises(InvalidInput, match="Message 1 "):
        entries_from_messages([{"role": "user", "content": "Fine."}, nonsense], "billing")


@pytest.mark.parametrize("history", ["Hello", {"role": "user", "content": "Hello"}, None])
def test_history_must_be_a_list(history):
    with pytest.raises(InvalidInput, match="must be a list"):
        entries_from_messages(history, "billing")


@server_states
async def test_stored_history_is_read_whole_and_left_as_it_was(emulate, talk, state):
    server = emulate(lambda request: "Done." if request.results else call("lookup"), reasoning=True)
    session = talk(server, state=state)
    session.view = [user(str(n)) for n in range(230)]
    await session.say("One")
    await session.say("Two")
    stored = {"conversation_id" if state == "conversation" else "previous_response_id": session.cursor.id}

    entries = await read_history(session.model, author="triage", **stored)
    assert [entry.text for entry in entries] == [*map(str, range(230)), "One", "Done.", "Two", "Done."]
    assert entries[-1].author == "triage"
    assert said(await read_history(session.model, author="triage", **stored)) == said(entries)
    assert len(server.requests) == 4


async def test_a_chain_is_walked_where_listings_leave_out_what_was_inherited(serve):
    methods = []

    async def own_items_only(request):
        methods.append(request.method)
        if len(methods) == 2:
            return web.Response(status=503)
        turn = int(request.path.split("/")[3])
        if request.path.endswith("input_items"):
            return web.json_response({"data": [{"id": f"q{turn}", "role": "user", "content": f"Q{turn}"}]})
        output = [{"id": f"a{turn}", "role": "assistant", "content": f"A{turn}"}]
        return web.json_response({"output": output, "previous_response_id": str(turn - 1) if turn else None})

    model = Model("big", base_url=await serve(own_items_only), retries=QUICK)
    entries = await read_history(model, previous_response_id="2", author="triage")
    assert [entry.text for entry in entries] == ["Q0", "A0", "Q1", "A1", "Q2", "A2"]
    assert set(methods) == {"GET"}


@pytest.mark.parametrize(
    ("ids", "error"),
    [
        ({"conversation_id": "conv_gone"}, NotFound),
        ({"previous_response_id": "../models"}, NotFound),
        ({"previous_response_id": ".."}, InvalidInput),
        ({"conversation_id": "a", "previous_response_id": "b"}, InvalidInput),
        ({}, InvalidInput),
    ],
)
async def test_history_that_cannot_be_read_is_a_clear_error(emulate, ids, error):
    with pytest.raises(error):
        await read_history(emulate().model(), author="triage", **ids)


async def test_reading_history_needs_the_key_too(emulate):
    with pytest.raises(ModelError, match="needs an API key"):
        await read_history(emulate(api_key="sk-right").model(), conversation_id="conv_1", author="triage")


async def test_a_chain_whose_beginning_has_expired_is_refused(serve):
    async def only_the_newest(request):
        if "resp_old" in request.path:
            return web.json_response({"error": {"message": "Not found."}}, status=404)
        if request.path.endswith("input_items"):
            return web.json_response({"data": [{"id": "q", "role": "user", "content": "And then?"}]})
        return web.json_response({"output": [], "previous_response_id": "resp_old"})

    model = Model("big", base_url=await serve(only_the_newest), retries=QUICK)
    with pytest.raises(NotFound, match=r"'resp_old'.*Nothing was loaded"):
        await read_history(model, previous_response_id="resp_new", author="triage")
