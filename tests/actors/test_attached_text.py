"""A file, its name or a citation is no way round a filter or a guardrail."""

import base64

import pytest
from a2a.types import Part
from mcp.types import BlobResourceContents, EmbeddedResource

from callboard import Agent, Attachment, Blocked, Entry, filters
from callboard.actors.a2a.parts import text_of
from callboard.actors.tools.mcp.client import _text_of_block

CARD = "4242424242424242"


def file(media_type, content, filename=None):
    url = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
    return Attachment(kind="file", url=url, filename=filename)


def redacted(attachment):
    (entry,) = filters.redact(CARD, "X")((Entry(role="user", text="", attachments=(attachment,)),))
    return entry.attachments[0]


def without_cards(ctx, text):
    return text.replace(CARD, "X")


def no_cards(ctx, text):
    return CARD not in text


@pytest.mark.parametrize(
    ("media_type", "encoding"),
    [
        ("TEXT/Plain", "utf-8"),
        ("text/csv;charset=latin-1", "latin-1"),
        ("text/csv", "utf-16"),
        ("application/ld+json", "utf-8"),
        ("application/octet-stream", "utf-8"),
    ],
)
def test_redact_reads_any_file_that_is_text(media_type, encoding):
    given, wanted = (file(media_type, f"Carte {card} é".encode(encoding)) for card in (CARD, "X"))
    assert redacted(given) == wanted


def test_redact_reads_a_file_that_is_not_in_base64():
    given = Attachment(kind="file", url=f"data:text/plain,Card%20{CARD}")
    assert redacted(given) == file("text/plain", b"Card X")


@pytest.mark.parametrize(
    ("media_type", "start"),
    [("application/pdf", b""), ("application/zip", b"PK\0"), ("application/octet-stream", b"%PDF-")],
)
def test_redact_corrupts_no_other_file(media_type, start):
    assert redacted(given := file(media_type, start + CARD.encode())) == given


async def test_a_guardrail_rewrites_a_text_file_and_its_name(start, emulator):
    runtime = await start(Agent("a", input_guardrails=[without_cards]), play=lambda request: "ok")
    chat = runtime.conversation()
    await chat.send("See this", attachments=[file("text/plain", CARD.encode(), f"{CARD}.txt")])
    await chat.send("Well?")
    for request in emulator.requests:
        assert request.seen[0].attachments == (file("text/plain", b"X").url,)
        assert CARD not in str(request.body)


@pytest.mark.parametrize("content", ["Grüße".encode("utf-16"), b"\xff\xfe" + CARD.encode()])
async def test_a_vendor_gets_the_text_that_the_guardrails_read(start, emulator, content):
    runtime = await start(Agent("a", input_guardrails=[no_cards]), play=lambda request: "ok")
    await runtime.conversation().send("See this", attachments=[file("text/csv;charset=utf-16", content)])
    assert emulator.requests[0].seen[0].attachments == (
        file("text/csv", content.decode("utf-16").encode()).url,
    )


async def test_a_blocked_file_blocks_its_message_and_a_blocked_name_does_not(start, emulator):
    chat = (await start(Agent("a", input_guardrails=[no_cards]), play=lambda request: "ok")).conversation()
    with pytest.raises(Blocked):
        await chat.send("See this", attachments=[file("text/plain", CARD.encode())])
    await chat.send("And this", attachments=[file("application/pdf", b"%PDF-", f"{CARD}.pdf")])
    (request,) = emulator.requests
    assert request.texts() == ["And this"] and "'file.pdf'" in str(request.body)


async def test_a_citation_in_loaded_history_passes_the_guardrails(start, emulator):
    chat = (await start(Agent("a", input_guardrails=[no_cards]), play=lambda request: "ok")).conversation()
    cited = [{"type": "file_citation", "file_id": "file-1", "filename": name} for name in (CARD, "Terms")]
    answer = {"role": "assistant", "content": [{"type": "output_text", "text": "Yes.", "annotations": cited}]}
    await chat.load([{"role": "user", "content": "Is it paid?"}, answer])
    await chat.send("Sure?")
    assert CARD not in str(emulator.requests[0].body) and "Terms" in str(emulator.requests[0].body)


@pytest.mark.parametrize(("encoding", "text"), [("utf-8", "Grüße"), ("utf-16", "Grüße"), ("cp1252", "Gr��e")])
@pytest.mark.parametrize("media_type", ["text/csv", "application/yaml", "application/octet-stream"])
def test_a_file_from_another_system_is_read_as_it_was_saved(media_type, encoding, text):
    content = "Grüße".encode(encoding)
    assert text_of([Part(raw=content, media_type=media_type, filename="a")]) == f"[a]\n{text}"
    blob = BlobResourceContents(uri="x://a", mime_type=media_type, blob=base64.b64encode(content).decode())
    assert _text_of_block(EmbeddedResource(type="resource", resource=blob)) == text
