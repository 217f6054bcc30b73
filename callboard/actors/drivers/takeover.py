"""The driver of a turn that staff began: the member in control hands over, and the person speaks."""

from callboard.actors import transfers
from callboard.actors.drivers.speech import say
from callboard.actors.job import JobContext
from callboard.messages.steps import Finish, HandOver
from callboard.messages.waits import Takeover
from callboard.team.edges import Handoff


def is_driven_by_staff(job: JobContext, takeover: Takeover) -> bool:
    """A person who has yet to say anything is asked, as after any handoff."""
    return job.agent.name != takeover.person or bool(takeover.text or takeover.handoff)


class TakeoverDriver:
    def __init__(self, takeover: Takeover) -> None:
        self._takeover = takeover

    def has_news(self, job: JobContext) -> bool:
        return False

    async def next_step(self, job: JobContext) -> Finish | HandOver:
        takeover, edges = self._takeover, {edge.target: edge for edge in job.agent.handoffs}
        if job.agent.name != takeover.person:
            edge = edges.get(takeover.person) or Handoff(takeover.person)
            return HandOver(envelope=await transfers.handoff(job, edge, None))
        if takeover.text:
            say(job, takeover.text)
        if takeover.handoff in edges:
            return HandOver(envelope=await transfers.handoff(job, edges[takeover.handoff], None))
        return Finish(text=takeover.text or "")

    async def close(self) -> None:
        pass
