"""Answering `read_result`: a page of a result that was set aside, or the places where some words occur."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from callboard.actors import prompts
from callboard.actors.job import JobContext
from callboard.actors.session import clearing
from callboard.actors.session.exchanges import CallState
from callboard.messages import large_texts

_PAGE = 30_000
_REMARKS = 200
_AROUND = 100
_LONGEST_SEARCH = 1_000


async def read(job: JobContext, call: CallState, id: str, offset: int, find: str | None) -> None:
    session = job.session
    key = next((key for key, known in session.aside.ids.items() if known == id), None)
    if not (found := session.given_result(key) if key else None):
        known = f"result-1 to result-{len(session.aside.ids)}"
        job.answer(call, "error", prompts.error(f"you have no result {id!r:.80}. The ids go from {known}."))
        return
    size = large_texts.size_of(found.text, found.omitted)
    if not 0 <= offset <= size or len(find or "") > _LONGEST_SEARCH:
        limits = f"offset goes from 0 to {size}, and find has at most {_LONGEST_SEARCH:,} characters."
        job.answer(call, "error", prompts.error(limits))
        return
    room = max(min(_PAGE, clearing.default_limit(job)) - _REMARKS, _REMARKS)
    async with aclosing(large_texts.pieces(found.text, found.omitted, job.ask, offset)) as pieces:
        text = await (_places(pieces, find, offset, room) if find else _page(pieces, offset, size, room))
    attachments = () if find or offset else found.attachments
    version = next((one.result.version for one in session.calls() if one.ref == key and one.result), None)
    job.answer(call, "ok", f"[{id}, {size:,} characters. {text}", attachments=attachments, version=version)


async def _page(pieces: AsyncIterator[str], offset: int, size: int, room: int) -> str:
    page = ""
    async for piece in pieces:
        if len(page := page + piece[: room - len(page)]) == room:
            break
    end = offset + len(page)
    rest = f"The next page is at offset={end}." if end < size else "This is its end."
    return f"Here are those from {offset} to {end}. {rest}]\n{page}"


async def _places(pieces: AsyncIterator[str], words: str, offset: int, room: int) -> str:
    lines: list[str] = []
    async for at, around in _occurrences(pieces, words, offset):
        line = f"offset={at}: {around}"
        if lines and (room := room - len(line) - 1) < len(lines[0]):
            return "\n".join([f"It occurs at these places. For more, search from offset={at}.]", *lines])
        lines.append(line)
    return (
        "\n".join(["It occurs at these places.]", *lines])
        if lines
        else f"It does not occur from {offset} on.]"
    )


async def _occurrences(pieces: AsyncIterator[str], words: str, offset: int) -> AsyncIterator[tuple[int, str]]:
    """Each with the text around it. They may span two pieces."""
    held, start, is_last = "", 0, False
    while not is_last:
        piece = await anext(pieces, None)
        held, is_last = held + (piece or ""), piece is None
        end = len(held) if is_last else max(len(held) - _AROUND, 0)
        while (at := held.find(words, start, end)) >= 0:
            start = at + len(words)
            yield offset + at, held[max(at - _AROUND, 0) : start + _AROUND]
        start = max(start, end - len(words) + 1)
        dropped = max(start - _AROUND, 0)
        held, offset, start = held[dropped:], offset + dropped, start - dropped
