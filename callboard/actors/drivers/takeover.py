"""The driver of a turn that staff began: the member in control hands over, and the person speaks."""

from collections.abc import Sequence

from callboard.actors import transfers
from callboard.actors.drivers.speech import say
from callboard.actors.job import JobContext
from callboard.messages import filters
from callboard.messages.files.values import Grant
from callboard.messages.steps import Finish, HandOver
from callboard.messages.waits import Takeover
from callboard.team.edges import Handoff
from callboard.team.remote import as_declared
from callboard.team.workflow import Workflow

_LEAST_FIRST: tuple[Grant, ...] = ("none", "read", "write")


def is_driven_by_staff(job: JobContext, takeover: Takeover) -> bool:
    """A person who has yet to say anything is asked, as after any handoff."""
    return job.agent.name != takeover.person or bool(takeover.text or takeover.handoff)


def requests_held(job: JobContext) -> set[str]:
    """The user's messages in any form. Only a job that staff have handed back to needs them."""
    entries = job.session.transcript if job.frame.is_handed_back else ()
    return {id for entry in entries if entry.role == "user" for id in entry.replaces or (entry.id,)}


def would_run_again(job: JobContext, held: set[str]) -> bool:
    """A workflow starts from the user's newest message, and would repeat all that it did for it."""
    is_new_run = isinstance(job.agent, Workflow) and job.is_new and not (job.assignment or job.internal)
    return bool(held) and is_new_run and requests_held(job) <= held


class TakeoverDriver:
    def __init__(self, takeover: Takeover) -> None:
        self._takeover = takeover

    def has_news(self, job: JobContext) -> bool:
        return False

    async def next_step(self, job: JobContext) -> Finish | HandOver:
        takeover, edges = self._takeover, {edge.target: edge for edge in job.agent.handoffs}
        if job.agent.name != takeover.person:
            edge = edges.get(takeover.person) or strictest_edge(job.agent.handoffs, takeover.person)
            return HandOver(envelope=await transfers.handoff(job, edge, None))
        if takeover.text:
            say(job, takeover.text)
        if takeover.handoff in edges:
            return HandOver(envelope=await transfers.handoff(job, edges[takeover.handoff], None))
        return Finish(text=takeover.text or "")

    async def close(self) -> None:
        pass


def strictest_edge(handoffs: Sequence[Handoff], person: str) -> Handoff:
    """The person can pass on whatever they get, so they get no more than any of these edges gives."""
    handoffs = [as_declared(edge) for edge in handoffs]
    filtered = [edge for edge in handoffs if edge.filters]
    if all(edge.filters == filtered[0].filters for edge in filtered):
        chain = filtered[0].filters if filtered else ()
    elif all(edge.filters == edge.redactions for edge in filtered):
        chain = tuple(one for edge in filtered for one in edge.filters)
    else:  # One filter can undo the next: after `nest()`, `last(1)` keeps everything.
        chain = (filters.nothing(),)
    grants = [edge.files or ("none" if edge.filters else "write") for edge in handoffs]
    return Handoff(person, filter=chain or None, files=min(grants, key=_LEAST_FIRST.index, default=None))
