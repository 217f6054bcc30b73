"""Keeping content that a provider refuses from failing every later turn too.

A refusal does not name its cause. So each suspect is left out on trial, and for good only if that helps.
"""

import copy
import logging
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from callboard.actors import inbox
from callboard.actors.job import Desk
from callboard.actors.session.changes import Shunned, Withheld
from callboard.actors.session.session import Session
from callboard.messages.transcript import Entry
from callboard.models.view import Completion, InputRefused

log = logging.getLogger("callboard")

_POINTS_AT_ATTACHMENTS = re.compile(r"image|file|download", re.IGNORECASE)


async def work_around(
    desk: Desk, refusal: InputRefused, attempt: Callable[[Session], Awaitable[Completion]]
) -> Completion:
    """If nothing else helps, the user's newest message takes the blame, and this raises the refusal."""
    for changes in _trials(desk, refusal):
        with suppress(InputRefused):
            completion = await attempt(_with(desk.session, changes))
            for change in changes:
                desk.change(change)
            log.warning(
                "Agent %r goes on in conversation %r without some %s, which its provider refused",
                *(desk.agent.name, desk.job.conversation, " and ".join(change.part for change in changes)),
            )
            return completion
    if newest := _unanswered(desk.session):
        desk.unsaved.barred.append(newest.id)
        desk.change(Shunned(originals=newest.originals))
        inbox.set_transcript(desk, [entry for entry in desk.session.transcript if entry is not newest])
    raise refusal


def _trials(desk: Desk, refusal: InputRefused) -> Iterator[Sequence[Withheld]]:
    """The likeliest first, since each spends the turn's budget."""
    session, newest = desk.session, _unanswered(desk.session)
    earlier = [entry for entry in session.transcript if entry is not newest]
    suspects = [
        Withheld(part="messages", originals=_ids(entry for entry in earlier if entry.id in session.untried)),
        Withheld(part="arguments"),
    ]
    if session.exchange or not desk.job.assignment:  # A worker is of no use without its task.
        suspects.insert(0, Withheld(part="results"))
    # Even those that were taken before: a link may have expired, or an upload been deleted.
    attachments = Withheld(part="attachments", originals=_ids(one for one in earlier if one.attachments))
    suspects.insert(0 if _POINTS_AT_ATTACHMENTS.search(str(refusal)) else len(suspects), attachments)
    present = [change for change in suspects if _with(session, [change]).view() != session.view()]
    yield from ([change] for change in present)
    if len(present) > 1:
        yield present


def _with(session: Session, changes: Iterable[Withheld]) -> Session:
    trial = copy.deepcopy(session)
    for change in changes:
        trial.apply(change)
    return trial


def _ids(entries: Iterable[Entry]) -> tuple[str, ...]:
    return tuple(id for entry in entries for id in entry.originals)


def _unanswered(session: Session) -> Entry | None:
    newest = next((entry for entry in reversed(session.transcript) if entry.role == "user"), None)
    return newest if newest and not session.has_responded_since(newest) else None
