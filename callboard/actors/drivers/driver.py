"""What the step loop needs of whatever decides an agent's steps."""

from typing import Protocol

from callboard.actors.job import JobContext
from callboard.messages.steps import Finish, HandOver


class Driver(Protocol):
    """One for each replica, shared by its jobs. All that it knows of a job is in that job's session."""

    def has_news(self, job: JobContext) -> bool:
        """Whether it wants to take a step now, although some of its calls may still be open."""

    async def next_step(self, job: JobContext) -> Finish | HandOver | None:
        """Add the next calls to the session, for the loop to answer, or else say how the job ends."""

    async def close(self) -> None: ...
