"""What a remote agent is sent next, out of what its session holds."""

from collections.abc import Collection
from itertools import count, takewhile

from callboard.actors import prompts
from callboard.actors.job import JobContext
from callboard.messages import large_texts
from callboard.messages.transcript import Attachment, Entry
from callboard.models.view import Output

_BRIEF, _CORRECTION = "brief", "correction"


def _entries(job: JobContext) -> dict[str, Entry]:
    """By key. Tasks and corrections have no ids of their own, so they are counted."""
    numbers = count()
    return {
        f"#{next(numbers)}" if _is_private(item) else item.id: item
        for _, items in job.session.blocks()
        for item in items
        if isinstance(item, Entry)
    }


def unsent(job: JobContext, *, history: bool) -> tuple[str, ...]:
    sent = job.session.remote.sent if job.session.remote else set()
    entries = list(_entries(job).items())
    # No filter has seen loaded history, or what was sent while the member was of another kind.
    if not history and job.assignment:
        entries = [(key, entry) for key, entry in entries if _is_private(entry)]
    elif not history:
        since = takewhile(lambda pair: not _ends_history(job, pair[1]), reversed(entries))
        entries = list(since)[::-1]
    return tuple(key for key, entry in entries if not (_is_among(sent, key, entry) or _is_own(job, entry)))


def without_corrections(job: JobContext, keys: Collection[str]) -> tuple[str, ...]:
    return tuple(key for key, entry in _entries(job).items() if key in keys and entry.id != _CORRECTION)


def inherited(job: JobContext) -> tuple[str, ...]:
    """The history that a session holds from when its member was of another kind, and so had no filter."""
    session, seen, answered = job.session, 0, 0
    for item in (item for _, items in session.blocks() for item in items):
        seen += isinstance(item, Entry)
        if not item.calls if isinstance(item, Output) else getattr(item, "role", None) == "assistant":
            answered = seen
    unanswered = {  # The other kind failed on them, or said nothing. A retry still needs its request.
        entry.id
        for entry in session.transcript
        if entry.position <= session.local_until and entry.position not in session.request
    }
    return tuple(
        key
        for number, (key, entry) in enumerate(_entries(job).items())
        if number < answered or entry.id in unanswered or (job.assignment and not _is_private(entry))
    )


def _is_private(entry: Entry) -> bool:
    """A task, a typed input or a correction, which is no part of the transcript."""
    return entry.id in (_BRIEF, _CORRECTION)


def _ends_history(job: JobContext, entry: Entry) -> bool:
    return bool(entry.is_imported) or (entry.role == "assistant" and not _is_own(job, entry))


def _is_among(sent: set[str], key: str, entry: Entry) -> bool:
    """What a filter has made of messages that were sent is no new message."""
    return key in sent or bool(entry.replaces and sent.issuperset(entry.replaces))


def _is_own(job: JobContext, entry: Entry) -> bool:
    return entry.author == job.agent.name and entry.role == "assistant" and not entry.is_imported


async def compose(
    job: JobContext, keys: Collection[str], *, from_the_start: bool
) -> tuple[str, list[Attachment]]:
    """`from_the_start` is for a new context, which lacks all that the last one was told and has said."""
    record = job.session.remote
    taken, sent = (record.taken, record.sent) if record and from_the_start else ((), ())
    entries = [
        await large_texts.whole(entry, job.ask)
        for key, entry in _entries(job).items()
        if key in keys or key in taken or (from_the_start and _is_own(job, entry) and key not in sent)
    ]
    texts = [_worded(entry, is_alone=len(entries) == 1) for entry in entries]
    if entries and entries[-1].id == _CORRECTION and any(_is_own(job, one) for one in job.session.transcript):
        texts.append(prompts.ANSWER_AGAIN)
    return "\n\n".join(texts), [file for entry in entries for file in entry.attachments]


def _worded(entry: Entry, *, is_alone: bool) -> str:
    if _is_private(entry):
        return entry.text.removeprefix(prompts.task("")) if is_alone else entry.text
    return entry.text if is_alone and entry.role == "user" else f"{entry.author}: {entry.text}"
