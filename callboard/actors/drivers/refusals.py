"""Keeping a view that the model's server refuses from failing every later turn too.

A refusal does not say where its cause lies. So each remedy is tried on a copy of the session, and kept
only if the server then answers.
"""

import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from callboard.actors import inbox
from callboard.actors.job import JobContext
from callboard.actors.session import compaction
from callboard.actors.session.changes import Change, Compacted, ContentHidden, MessageRejected
from callboard.actors.session.session import Session
from callboard.messages.steps import Warned
from callboard.messages.transcript import Attachment, Entry
from callboard.models.view import AttachmentRefused, Completion, InputRefused, ModelError, Result

Attempt = Callable[[Session], Awaitable[Completion]]
Control = Callable[[tuple[Attachment, ...]], Awaitable[bool]]
"""Says whether the server takes the agent's settings and tools, with a greeting and these attachments."""

_FITS_ANY_WINDOW = 2_000
"""Characters."""

_PARTS = {
    "results": "tool results",
    "arguments": "arguments of tool calls",
    "messages": "earlier messages",
    "attachments": "attachments",
    "result_attachments": "attachments of tool results",
    "opening": "notes from the start of its session, such as its memory",
}


@dataclass(frozen=True, slots=True)
class Remedy:
    changes: Sequence[Change]
    completion: Completion
    warning: Warned | None


async def without_refused(job: JobContext, refusal: InputRefused, attempt: Attempt) -> Remedy | None:
    """Leave out what the refusal points at: attachments, or for a content filter, what is new in the view."""
    suspects = {AttachmentRefused: _attachments(job.session), InputRefused: _new_content(job)}
    culprits: list[ContentHidden] = []
    while trial := next(suspects[type(refusal)], None):
        changes = [*culprits, *trial]
        try:
            completion = await attempt(_with(job.session, changes))
        except InputRefused as again:
            if type(again) is not type(refusal):  # That cause is gone, and another shows.
                culprits = changes
            refusal = again
        else:
            return Remedy(changes, completion, _warning(changes))
    return None


def _warning(changes: Sequence[Change]) -> Warned | None:
    if any(isinstance(change, Compacted) for change in changes):
        text = "The model's server kept refusing the conversation, so the model now sees a summary of it."
        return Warned(outcome="summarised", text=text)
    if hidden := [_PARTS[change.part] for change in changes if isinstance(change, ContentHidden)]:
        parts = " and ".join(dict.fromkeys(hidden))
        text = f"The model's server refused some content, so the model no longer sees some {parts}."
        return Warned(outcome="hidden", text=text)
    return compaction.CLIPPED if changes else None


def _attachments(session: Session) -> Iterator[list[ContentHidden]]:
    # Even those that were taken before: a link may have expired, or an upload been deleted.
    attached = _ids(entry for entry in _earlier(session) if entry.attachments)
    of_results = ContentHidden(part="result_attachments")
    yield from _each_then_both(session, [of_results], [ContentHidden(part="attachments", originals=attached)])


def _new_content(job: JobContext) -> Iterator[list[ContentHidden]]:
    """All that was in an answered request has passed the filter."""
    session, opening = job.session, [ContentHidden(part="opening")]
    if not session.responses and _with(session, opening).view() != session.view():
        yield opening
    untried = [entry for entry in _earlier(session) if entry.id in session.untried]
    words = [
        ContentHidden(part="messages", originals=_ids(untried)),
        ContentHidden(part="attachments", originals=_ids(entry for entry in untried if entry.attachments)),
        ContentHidden(part="arguments"),
    ]
    # A worker's task counts as a result, and it is of no use without that.
    results = [ContentHidden(part="results")] if session.exchange or not job.assignment else []
    yield from _each_then_both(session, results, words)


def _each_then_both(session: Session, *groups: list[ContentHidden]) -> Iterator[list[ContentHidden]]:
    present = [[one for one in group if _with(session, [one]).view() != session.view()] for group in groups]
    yield from filter(None, present)
    if all(present):
        yield [change for group in present for change in group]


async def by_experiment(
    job: JobContext, error: ModelError, attempt: Attempt, summarise: compaction.Summariser, control: Control
) -> Remedy | None:
    """For a refusal whose words are not known, or that nothing else has mended since the turn before."""
    if error.may_lie_in_view:
        with suppress(ModelError):  # Of a summary.
            async for changes in _trials(job, error, summarise, control):
                with suppress(ModelError):
                    return Remedy(changes, await attempt(_with(job.session, changes)), _warning(changes))
    return None


async def _trials(
    job: JobContext, error: ModelError, summarise: compaction.Summariser, control: Control
) -> AsyncIterator[Sequence[Change]]:
    """Those that lose least come first."""
    session, newest = job.session, _unanswered(job.session)
    new = newest.attachments if newest and error.is_unexplained else ()
    old = list(_attachments(session)) if error.is_unexplained else []
    may_be_long = error.is_unexplained or error.may_lack_room
    is_long = may_be_long and len(compaction.as_text(session)) > _FITS_ANY_WINDOW
    # However short, a tool's result may offend a content filter or a firewall.
    has_results = error.is_unexplained and isinstance(session.view()[-1], Result)
    if not (new or old or is_long or has_results or job.frame.interrupted):
        return
    if not error.may_lack_room and not await control(new):
        # Either those attachments are at fault, or nothing in the view is.
        if newest and new and await control(()):
            hidden = ContentHidden(part="attachments", originals=newest.originals)
            for others in ([], *old[-1:]):
                yield [hidden, *others]
        return
    if error.retryable or error.is_unexplained:
        yield ()  # The fault may have passed, and then no remedy must get the credit.
    for changes in old:
        yield changes
    clips = compaction.ever_shorter(session) if is_long else []
    clips_first = bool(clips) and compaction.is_mostly_newest(session)
    for clip in clips if clips_first else ():
        yield [clip]
    # A summary is short, and is plain text, so it mends much else than the length.
    if (is_long or job.frame.interrupted) and (summary := await compaction.summary_of_all(job, summarise)):
        yield [summary]
        for clip in clips[-1:] if clips_first else clips:
            yield [summary, clip]
    # Last, since these would also make room, and at the cost of what the model needs most.
    for changes in _new_content(job) if error.is_unexplained else ():
        yield changes


def blame_newest_message(job: JobContext, error: ModelError) -> Warned | None:
    """Nothing else helped, so if content was refused, it must be the user's newest message."""
    newest = _unanswered(job.session)
    if not newest or not (isinstance(error, InputRefused) or error.code == "blocked"):
        return None
    if isinstance(error, AttachmentRefused) and not newest.attachments:
        return None
    job.unsaved.barred.append(newest.id)
    job.change(MessageRejected(originals=newest.originals))
    inbox.set_transcript(job, [entry for entry in job.session.transcript if entry is not newest])
    text = "The model's server refused the user's newest message, so the model will not see it again."
    return Warned(outcome="hidden", text=text)


def _with(session: Session, changes: Iterable[Change]) -> Session:
    trial = copy.deepcopy(session)  # Strings are shared, so no attachment is copied.
    trial.trial = tuple(changes)
    for change in trial.trial:
        trial.apply(change)
    return trial


def _ids(entries: Iterable[Entry]) -> tuple[str, ...]:
    return tuple(id for entry in entries for id in entry.originals)


def _earlier(session: Session) -> list[Entry]:
    newest = _unanswered(session)
    return [entry for entry in session.transcript if entry is not newest]


def _unanswered(session: Session) -> Entry | None:
    newest = next((entry for entry in reversed(session.transcript) if entry.role == "user"), None)
    return newest if newest and not session.has_responded_since(newest) else None
