"""Keeping content that a provider refuses from failing every later turn too.

A refusal does not name its cause. So each suspect is left out on trial, and for good only if that helps.
"""

import copy
import logging
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from callboard.actors import inbox
from callboard.actors.job import JobContext
from callboard.actors.session.changes import ContentHidden, MessageRejected
from callboard.actors.session.session import Session
from callboard.messages.transcript import Entry
from callboard.models.view import Completion, InputRefused

log = logging.getLogger("callboard")

_POINTS_AT_ATTACHMENTS = re.compile(r"image|file|download", re.IGNORECASE)


async def work_around(
    job: JobContext, refusal: InputRefused, attempt: Callable[[Session], Awaitable[Completion]]
) -> Completion:
    """If nothing else helps, the user's newest message takes the blame, and this raises the refusal."""
    for changes in _trials(job, refusal):
        with suppress(InputRefused):
            completion = await attempt(_with(job.session, changes))
            for change in changes:
                job.change(change)
            log.warning(
                "Agent %r goes on in conversation %r without some %s, which its provider refused",
                *(job.agent.name, job.conversation, " and ".join(change.part for change in changes)),
            )
            return completion
    if newest := _unanswered(job.session):
        job.unsaved.barred.append(newest.id)
        job.change(MessageRejected(originals=newest.originals))
        inbox.set_transcript(job, [entry for entry in job.session.transcript if entry is not newest])
    raise refusal


def _trials(job: JobContext, refusal: InputRefused) -> Iterator[Sequence[ContentHidden]]:
    """The likeliest first, since each spends the turn's budget."""
    session, newest = job.session, _unanswered(job.session)
    earlier = [entry for entry in session.transcript if entry is not newest]
    suspects = [
        ContentHidden(
            part="messages", originals=_ids(entry for entry in earlier if entry.id in session.untried)
        ),
        ContentHidden(part="arguments"),
    ]
    if session.exchange or not job.assignment:  # A worker is of no use without its task.
        suspects.insert(0, ContentHidden(part="results"))
    # Even those that were taken before: a link may have expired, or an upload been deleted.
    attachments = ContentHidden(part="attachments", originals=_ids(one for one in earlier if one.attachments))
    suspects.insert(0 if _POINTS_AT_ATTACHMENTS.search(str(refusal)) else len(suspects), attachments)
    present = [change for change in suspects if _with(session, [change]).view() != session.view()]
    yield from ([change] for change in present)
    if len(present) > 1:
        yield present


def _with(session: Session, changes: Iterable[ContentHidden]) -> Session:
    trial = copy.deepcopy(session)
    for change in changes:
        trial.apply(change)
    return trial


def _ids(entries: Iterable[Entry]) -> tuple[str, ...]:
    return tuple(id for entry in entries for id in entry.originals)


def _unanswered(session: Session) -> Entry | None:
    newest = next((entry for entry in reversed(session.transcript) if entry.role == "user"), None)
    return newest if newest and not session.has_responded_since(newest) else None
