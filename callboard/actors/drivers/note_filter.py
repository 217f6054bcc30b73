"""The driver of a job that only puts a note through the filter of one of its agent's handoffs."""

from callboard.actors import transfers
from callboard.actors.drivers.takeover import strictest_edge
from callboard.actors.job import JobContext
from callboard.messages import cleaning, large_texts
from callboard.messages.steps import Finish
from callboard.team.edges import Handoff


class NoteFilterDriver:
    def has_news(self, job: JobContext) -> bool:
        return False

    async def next_step(self, job: JobContext) -> Finish:
        """Its text is the id of what the filter made of the note. It is empty if nothing may pass."""
        assert job.body
        (note,) = (job.session.entries[id] for id in job.body.transcript)
        edge = _edge_to(job, job.body.task)
        ids = await transfers.cross(job, edge, (note,)) if edge else ()
        note = await large_texts.whole(note, job.ask)
        if not (passed := [await large_texts.whole(job.session.entries[id], job.ask) for id in ids]):
            return Finish(text="")
        text = "\n".join(entry.text for entry in passed)
        attachments = tuple(file for entry in passed for file in entry.attachments)
        (joined,) = cleaning.seal(
            [note], [note.model_copy(update={"text": text, "attachments": attachments})]
        )
        return Finish(text=job.store(await job.shortened(joined)))

    async def close(self) -> None:
        pass


def _edge_to(job: JobContext, target: str) -> Handoff | None:
    """None if the edge that had the filter is gone."""
    if declared := next((edge for edge in job.agent.handoffs if edge.target == target), None):
        return declared
    taken_over = strictest_edge(job.agent.handoffs, target)
    return taken_over if target in job.role.people and taken_over.filters else None
