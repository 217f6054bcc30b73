"""Making a view fit: clearing old results, a summary, or clipping new results. The journal stays whole."""

from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import accumulate

from callboard.actors import prompts
from callboard.actors.job import JobContext
from callboard.actors.session import clearing
from callboard.actors.session.changes import Compacted, ContentHidden, ResultsClipped
from callboard.actors.session.clearing import CHARACTERS_PER_TOKEN
from callboard.actors.session.hidden import can_clip
from callboard.actors.session.session import Session
from callboard.messages.steps import MadeRoom, Warned
from callboard.messages.transcript import Attachment, Entry
from callboard.models.view import (
    ContextOverflow,
    InputRefused,
    ModelError,
    Output,
    Reminder,
    Result,
    ViewItem,
    attachment_label,
)

Summariser = Callable[[str], Awaitable[str]]
Blocks = list[tuple[int, str]]

_FULL = 0.8
_KEPT = 0.25
_UNCLEARED = 0.1
"""The share of the window in which the newest results stay whole."""
_SMALLEST_PIECE = 500
_LEFT_OUT = f"{prompts.MESSAGE_WITHHELD}\n"

CLIPPED = Warned(
    outcome="clipped", text="A result is too large for the model, which sees its start and its end."
)


def is_nearly_full(job: JobContext, instructions: str) -> bool:
    window = job.model.context_window
    return bool(window and max(job.session.tokens, _estimate(job, instructions)) >= _FULL * window)


def _estimate(job: JobContext, instructions: str) -> float:
    return (len(instructions) + job.session.view().total(_length)) / CHARACTERS_PER_TOKEN


async def make_room(job: JobContext, instructions: str, summarise: Summariser) -> None:
    """Clearing is enough if it frees half the room. Any less would soon have to be done again."""
    window = job.model.context_window or 0
    density = max(job.session.tokens / _estimate(job, instructions), 1)
    is_cleared = await _clear(job, window * CHARACTERS_PER_TOKEN / density, len(instructions))
    if not is_cleared or density * _estimate(job, instructions) > _FULL * window / 2:
        await compact(job, summarise)


async def clear_after_overflow(job: JobContext) -> bool:
    return await _clear(job, job.session.view().total(_length))


async def _clear(job: JobContext, room: float, instructions: int = 0) -> bool:
    """Both sizes are in characters."""
    is_cleared = clearing.clear_old(job, int(_UNCLEARED * room))
    if is_cleared := clearing.clear_kept(job, int(room) - instructions) or is_cleared:
        await job.save()
    return is_cleared


def clip_to_window(job: JobContext) -> Warned | None:
    """If the newest results would nearly fill the declared window by themselves, give them half of it."""
    window = (job.model.context_window or 0) * CHARACTERS_PER_TOKEN
    position, sizes = _newest_results(job.session)
    return _clip(job, position, sizes, window // 2) if window and sum(sizes) >= _FULL * window else None


def is_mostly_newest(session: Session) -> bool:
    """Whether a summary of the rest would gain little."""
    sizes = [len(text) for _, text in _blocks(session)]
    return sizes[-1] > (1 - _KEPT) * sum(sizes)


def clip_by_half(job: JobContext) -> Warned | None:
    """After an overflow. Results that are short already lose their attachments."""
    position, sizes = _newest_results(job.session)
    if max(sizes, default=0) > 2 * _SMALLEST_PIECE:
        return _clip(job, position, sizes, sum(sizes) // 2)
    if not any(isinstance(item, Result) and item.attachments for item in _newest(job.session)[1]):
        return None
    job.change(ContentHidden(part="result_attachments"))
    return Warned(outcome="hidden", text="The attachments of tool results are too large for the model.")


def ever_shorter(session: Session) -> list[ResultsClipped]:
    """A few ways to clip the newest results, for when it is not known whether their size is the trouble."""
    position, items = _newest(session)
    sizes = [len(item.text) for item in items if can_clip(item)]
    if max(sizes, default=0) <= 2 * _SMALLEST_PIECE:
        return []
    clips = [_clipping(position, sizes, sum(sizes) // part) for part in (2, 8, 64)]
    return list({clip.characters: clip for clip in clips}.values())


def _clip(job: JobContext, position: int, sizes: list[int], room: int) -> Warned:
    clipped, session = _clipping(position, sizes, room), job.session
    keys = [key for key, shown in _unseen(session).items() if shown > clipped.characters]
    if keys := list(dict.fromkeys([*keys, *session.kept_results.longer_than(clipped.characters, position)])):
        clearing.set_aside(job, keys, clipped.characters)
    job.change(clipped)  # A task or a note from outside may be as long.
    return CLIPPED


def _clipping(position: int, sizes: list[int], room: int) -> ResultsClipped:
    """Short results stay whole, and the long ones share the room that is left."""
    sizes = sorted(sizes, reverse=True)
    while len(sizes) > 1 and sizes[-1] * len(sizes) <= room:
        room -= sizes.pop()
    return ResultsClipped(position=position, characters=max(room // len(sizes), _SMALLEST_PIECE))


def _unseen(session: Session) -> dict[str, int]:
    """How much is shown of each result that the model has yet to see."""
    return {key: session.aside.shown.get(key) or new.size for key, new in session.unseen.items()}


def _newest_results(session: Session) -> tuple[int, list[int]]:
    """Their sizes. A correction or a message may have come after them."""
    position, items = _newest(session)
    sizes = [len(item.text) for item in items if can_clip(item)], list(_unseen(session).values())
    return position, max(sizes, key=sum)


def _newest(session: Session) -> tuple[int, list[ViewItem]]:
    blocks = list(session.blocks())
    newest = max(position for position, _ in blocks)
    return newest, [item for position, items in blocks if position == newest for item in items]


async def compact(job: JobContext, summarise: Summariser) -> bool:
    """Says whether there was anything to summarise. A call and its results stay on one side of the cut."""
    older = _blocks(job.session)
    size = sum(len(text) for _, text in older)
    # The newest message stays as it is, and as much before it as makes up the kept share.
    kept = len(older.pop()[1])
    while older and (kept := kept + len(older[-1][1])) <= _KEPT * size:
        older.pop()
    summary = older.pop(0)[1] if job.session.summary and older else ""
    if (job.session.request | job.session.pinned).issuperset(position for position, _ in older):
        return False
    # Each piece is recorded, so that a turn that runs out of budget leaves less for the next.
    async for compacted in _summaries(summarise, summary, older, _piece(job, size), InputRefused):
        job.change(_keeping_request(job.session, compacted))
    text = "The model now sees a summary in place of the older part of its history."
    job.report(MadeRoom(outcome="summarised", text=text))
    return True


async def summary_of_all(job: JobContext, summarise: Summariser) -> Compacted | None:
    """Of all but the newest message, whatever is wrong with it. Not recorded."""
    older = _blocks(job.session)[:-1]
    piece = _piece(job, sum(len(text) for _, text in older))
    summaries = [one async for one in _summaries(summarise, "", older, piece, ModelError)]
    return _keeping_request(job.session, summaries[-1]) if summaries else None


def _keeping_request(session: Session, compacted: Compacted) -> Compacted:
    kept = tuple(
        sorted(position for position in session.request | session.pinned if position <= compacted.position)
    )
    return compacted.model_copy(update={"kept": kept or None})


def _blocks(session: Session) -> Blocks:
    texts: dict[int, str] = {}
    for position, items in session.blocks():
        texts[position] = texts.get(position, "") + "".join(f"{_as_text(item)}\n" for item in items)
    return sorted(texts.items())


def as_text(session: Session) -> str:
    """The view as a summariser is given it, in pieces."""
    return "".join(text for _, text in _blocks(session))


def _piece(job: JobContext, size: int) -> int:
    window = job.model.context_window
    return max((window * CHARACTERS_PER_TOKEN if window else size) // 2, _SMALLEST_PIECE)


async def _summaries(
    summarise: Summariser, summary: str, blocks: Blocks, piece: int, refusal: type[ModelError]
) -> AsyncIterator[Compacted]:
    """Each covers one more piece of the blocks. One that meets with a `refusal` by itself is left out."""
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
        except refusal as error:
            if record == _LEFT_OUT or not error.may_lie_in_view:
                raise
            if not (most := count // 2):
                blocks[0], most = (blocks[0][0], _LEFT_OUT), len(blocks)
        else:
            yield Compacted(position=blocks[count - 1][0], summary=text)
            summary, blocks = f"{prompts.summary(text)}\n", blocks[count:]


def _length(item: ViewItem) -> int:
    return len(_as_text(item))


def _as_text(item: ViewItem) -> str:
    match item:
        case Entry():
            return f"{item.author}: {item.text}{_attached(item.attachments)}"
        case Output():
            calls = (f"assistant called {call.name}({call.arguments})" for call in item.calls)
            return "\n".join([f"assistant: {item.text}", *calls] if item.text else calls)
        case Result():
            return f"result: {item.text}{_attached(item.attachments)}"
        case Reminder():
            return ""


def _attached(attachments: tuple[Attachment, ...]) -> str:
    return "".join(f" [attached {one.kind}: {attachment_label(one)}]" for one in attachments)
