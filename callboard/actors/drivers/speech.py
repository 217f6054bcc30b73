"""Words of a member that no model drives."""

from typing import Literal

from callboard.actors.job import JobContext
from callboard.actors.session.changes import TranscriptSet
from callboard.messages.steps import Said
from callboard.messages.transcript import Entry, Omitted


def say(
    job: JobContext,
    text: str,
    *,
    role: Literal["assistant", "note"] = "assistant",
    is_progress: bool = False,
    omitted: Omitted | None = None,
) -> None:
    """Progress is for the user alone, and a note for other members alone."""
    position = max(job.frame.position, job.session.position) + 1
    entry = Entry(role=role, author=job.agent.name, text=text, position=position, omitted=omitted)
    if is_progress:
        job.store(entry)
    else:
        job.change(TranscriptSet(keep=len(job.session.transcript), ids=(job.keep(entry),)))
    if role == "assistant":
        job.report(Said(entry=entry.id, is_progress=is_progress or None))
