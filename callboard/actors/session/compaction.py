"""Summarising the older part of a view. The transcript and the journal stay whole."""

from collections.abc import Awaitable, Callable
from itertools import accumulate

from callboard.actors import prompts
from callboard.actors.job import JobContext
from callboard.actors.session.changes import Compacted
from callboard.messages.transcript import Attachment, Entry
from callboard.models.view import ContextOverflow, InputRefused, Output, Reminder, Result, ViewItem

Summariser = Callable[[str], Awaitable[str]]

_CHARACTERS_PER_TOKEN = 4
_FULL = 0.8
_KEPT = 0.25
_SMALLEST_PIECE = 500
_LEFT_OUT = f"{prompts.MESSAGE_WITHHELD}\n"


def is_nearly_full(job: JobContext, instructions: str) -> bool:
    window = job.role.model.context_window
    if not window:
        return False
    characters = len(instructions) + sum(len(_as_text(item)) for item in job.session.view())
    return max(job.session.tokens, characters / _CHARACTERS_PER_TOKEN) >= _FULL * window


async def compact(job: JobContext, summarise: Summariser) -> bool:
    """Says whether there was anything to summarise. A call and its results stay on one side of the cut."""
    texts: dict[int, str] = {}
    for position, items in job.session.blocks():
        texts[position] = texts.get(position, "") + "".join(f"{_as_text(item)}\n" for item in items)
    size = sum(map(len, texts.values()))
    # The newest message stays as it is, and as much before it as makes up the kept share.
    older = sorted(texts.items())
    kept = len(older.pop()[1])
    while older and (kept := kept + len(older[-1][1])) <= _KEPT * size:
        older.pop()
    summary = older.pop(0)[1] if job.session.summary and older else ""
    if not older:
        return False
    window = job.role.model.context_window
    piece = window * _CHARACTERS_PER_TOKEN // 2 if window else size // 2
    await _summarise(job, summarise, summary, older, max(piece, _SMALLEST_PIECE))
    return True


async def _summarise(
    job: JobContext, summarise: Summariser, summary: str, blocks: list[tuple[int, str]], piece: int
) -> None:
    """Piece by piece, each recorded, so that a turn that runs out of budget leaves less for the next."""
    most = len(blocks)
    while blocks:
        count = max(1, sum(total <= piece for total in accumulate(len(text) for _, text in blocks[:most])))
        record = "".join(text for _, text in blocks[:count])
        if len(record) > piece:  # One message that fits no piece.
            record = prompts.clipped(record, piece)
        try:
            text = await summarise(summary + record)
        except ContextOverflow:
            if (piece := piece // 2) < _SMALLEST_PIECE:
                raise
        except InputRefused:  # Halve the piece until the block at fault stands alone, and leave that out.
            if record == _LEFT_OUT:
                raise
            if not (most := count // 2):
                blocks[0], most = (blocks[0][0], _LEFT_OUT), len(blocks)
        else:
            job.change(Compacted(position=blocks[count - 1][0], summary=text))
            summary, blocks = f"{prompts.summary(text)}\n", blocks[count:]


def _as_text(item: ViewItem) -> str:
    match item:
        case Entry():
            attached = (f" [attached {one.kind}: {_name_of(one)}]" for one in item.attachments)
            return f"{item.author}: {item.text}{''.join(attached)}"
        case Output():
            calls = (f"assistant called {call.name}({call.arguments})" for call in item.calls)
            return "\n".join([f"assistant: {item.text}", *calls] if item.text else calls)
        case Result():
            return f"result: {item.text}"
        case Reminder():
            return ""


def _name_of(attachment: Attachment) -> str:
    link = None if (attachment.url or "").startswith("data:") else attachment.url
    return ", ".join(filter(None, (attachment.filename, attachment.file_id, link))) or "unnamed"
