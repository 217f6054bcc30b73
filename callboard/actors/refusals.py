"""Keeping content that a provider refuses from failing every later turn too.

A refusal does not name its cause. So each suspect is left out on trial, and for good only if that helps.
"""

import copy
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress

from callboard.actors import inbox, wording
from callboard.actors.changes import Shunned, Withheld
from callboard.actors.desk import Desk, Unsaved
from callboard.actors.session import Session
from callboard.messages.transcript import Entry
from callboard.models.view import Completion, InputRefused

log = logging.getLogger("callboard")

Remedy = Callable[[Desk], None]


async def work_around(desk: Desk, attempt: Callable[[Session], Awaitable[Completion]]) -> Completion | None:
    """If nothing else helps, the user's newest message takes the blame, and this gives None."""
    for what, remedies in _suspects(desk):
        with suppress(InputRefused):
            completion = await attempt(_on_trial(desk, remedies))
            for remedy in remedies:
                remedy(desk)
            log.warning(
                "Agent %r goes on in conversation %r without %s, which its provider refused",
                *(desk.agent.name, desk.job.conversation, what),
            )
            return completion
    if newest := _unanswered(desk.session):
        desk.unsaved.barred.append(newest.id)
        desk.change(Shunned(originals=newest.originals))
        inbox.set_transcript(desk, [entry for entry in desk.session.transcript if entry is not newest])
    return None


def _suspects(desk: Desk) -> Iterator[tuple[str, Sequence[Remedy]]]:
    known = {
        "earlier attachments": _drop_attachments,
        "the newest tool results or input": _withhold_results,
        "some earlier messages": _blank_untried,
    }
    view = desk.session.view()
    present = {what: remedy for what, remedy in known.items() if _on_trial(desk, [remedy]).view() != view}
    yield from ((what, [remedy]) for what, remedy in present.items())
    if len(present) > 1:
        yield " and ".join(present), list(present.values())


def _on_trial(desk: Desk, remedies: Sequence[Remedy]) -> Session:
    trial = copy.copy(desk)
    trial.session, trial.unsaved = copy.deepcopy(desk.session), Unsaved()
    for remedy in remedies:
        remedy(trial)
    return trial.session


def _drop_attachments(desk: Desk) -> None:
    """Even those that were taken before: a link may have expired, or an upload been deleted."""
    _reword(desk, lambda entry: f"{entry.text}\n{wording.ATTACHMENTS_GONE}" if entry.attachments else None)


def _withhold_results(desk: Desk) -> None:
    if desk.session.exchange or not desk.job.assignment:  # A worker is of no use without its task.
        desk.change(Withheld())


def _blank_untried(desk: Desk) -> None:
    _reword(desk, lambda entry: wording.MESSAGE_WITHHELD if entry.id in desk.session.untried else None)


def _reword(desk: Desk, wording_of: Callable[[Entry], str | None]) -> None:
    """Replace entries that the model sees, other than the message that it is to answer, by text alone."""
    session, newest = desk.session, _unanswered(desk.session)
    transcript = list(session.transcript)
    for index, entry in enumerate(transcript):
        if entry is not newest and not session.is_summarised(entry) and (text := wording_of(entry)):
            bare = entry.with_text(text).model_copy(update={"attachments": ()})
            transcript[index] = inbox.replace_entry(desk, entry, bare)
    inbox.set_transcript(desk, transcript)


def _unanswered(session: Session) -> Entry | None:
    newest = next((entry for entry in reversed(session.transcript) if entry.role == "user"), None)
    return newest if newest and not session.has_responded_since(newest) else None
