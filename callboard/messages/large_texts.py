"""A text too large for a frame. Its entry has both ends, and the journal keeps the middle as a blob."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from callboard.messages import blobs
from callboard.messages.requests import GetBlob, PutBlob, Request
from callboard.messages.transcript import Entry, Omitted

Ask = Callable[[Request[Any]], Awaitable[Any]]

LONGEST_INLINE = 1_000_000
END = 16_000
"""The characters that stay at each end."""


def size_of(text: str, omitted: Omitted | None) -> int:
    return len(text) - len(omitted.remark) + omitted.characters if omitted else len(text)


async def shortened(text: str, ask: Ask, job: str) -> tuple[str, Omitted | None]:
    """Stores the middle of a large text. The job must save a step that names it."""
    if len(text) <= LONGEST_INLINE:
        return text, None
    middle = text[END:-END]
    omitted = Omitted(reference=await blobs.reference_to(middle), characters=len(middle))
    for number, part in enumerate(blobs.parts_of(middle)):
        await ask(PutBlob(reference=omitted.reference, part=number, text=part, job=job))
    return f"{text[:END]}{omitted.remark}{text[-END:]}", omitted


async def pieces(text: str, omitted: Omitted | None, ask: Ask, start: int = 0) -> AsyncGenerator[str]:
    """The whole text from `start` on. Only the parts that are read are fetched."""
    head, _, tail = text.partition(omitted.remark) if omitted else (text, "", "")
    yield head[start:]
    if omitted:
        start = max(start - len(head), 0)
        for number in blobs.part_numbers(omitted.reference)[start // blobs.PART :]:
            part = await ask(GetBlob(reference=omitted.reference, part=number))
            yield part[max(start - number * blobs.PART, 0) :]
        yield tail[max(start - omitted.characters, 0) :]


async def page(text: str, omitted: Omitted | None, ask: Ask, start: int, limit: int | None) -> str:
    taken, size = [], 0
    async with aclosing(pieces(text, omitted, ask, start)) as rest:
        async for piece in rest:
            taken.append(piece)
            if limit is not None and (size := size + len(piece)) >= limit:
                break
    return "".join(taken)[:limit]


async def whole_text(text: str, omitted: Omitted | None, ask: Ask) -> str:
    return "".join([piece async for piece in pieces(text, omitted, ask)]) if omitted else text


async def whole(entry: Entry, ask: Ask) -> Entry:
    if not entry.omitted:
        return entry
    return entry.model_copy(
        update={"text": await whole_text(entry.text, entry.omitted, ask), "omitted": None}
    )
