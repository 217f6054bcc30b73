"""Summarising the older part of a view. The transcript and the journal stay whole."""

from dataclasses import replace

from callboard.actors import wording
from callboard.actors.asking import Silence, ask
from callboard.actors.changes import Compacted
from callboard.actors.desk import Desk
from callboard.messages.transcript import Entry
from callboard.models.view import ContextOverflow, Cue, Output, Prompt, Result, ViewItem

_CHARACTERS_PER_TOKEN = 4
_FULL = 0.8
_KEPT = 0.25
_SMALLEST_PIECE = 500


def is_nearly_full(desk: Desk, instructions: str) -> bool:
    window = desk.role.model.context_window
    if not window:
        return False
    characters = len(instructions) + sum(len(_as_text(item)) for item in desk.session.view())
    return max(desk.session.tokens, characters / _CHARACTERS_PER_TOKEN) >= _FULL * window


async def compact(desk: Desk) -> bool:
    """Says whether there was anything to summarise. A call and its results stay on one side of the cut."""
    blocks = [(position, "\n".join(map(_as_text, items))) for position, items in desk.session.blocks()]
    size = sum(len(text) for _, text in blocks)
    # The newest message stays as it is, with the brief or cue that may follow it.
    kept_from, kept = max(position for position, _ in blocks), 0
    for position, text in reversed(blocks):
        kept += len(text)
        if kept > _KEPT * size:
            break
        kept_from = min(kept_from, position)
    older = [(position, text) for position, text in blocks if position < kept_from]
    if len(older) <= bool(desk.session.summary):
        return False
    window = desk.role.model.context_window
    piece = window * _CHARACTERS_PER_TOKEN // 2 if window else size // 2
    summary = await _summarise(desk, "\n".join(text for _, text in older), max(piece, _SMALLEST_PIECE))
    desk.change(Compacted(position=max(position for position, _ in older), summary=summary))
    return True


async def _summarise(desk: Desk, record: str, piece: int) -> str:
    model, summary = replace(desk.role.model, state="local"), ""
    while record:
        text = f"{wording.summary(summary)}\n\n{record[:piece]}" if summary else record[:piece]
        prompt = Prompt(desk.agent.name, wording.SUMMARISER, [Entry(role="user", text=text)])
        try:
            summary, record = (await ask(desk, model, prompt, Silence())).output.text, record[piece:]
        except ContextOverflow:
            if (piece := piece // 2) < _SMALLEST_PIECE:
                raise
    return summary


def _as_text(item: ViewItem) -> str:
    match item:
        case Entry():
            return f"{item.author}: {item.text}"
        case Output():
            calls = (f"assistant called {call.name}({call.arguments})" for call in item.calls)
            return "\n".join([f"assistant: {item.text}", *calls] if item.text else calls)
        case Result():
            return f"result: {item.text}"
        case Cue():
            return ""
