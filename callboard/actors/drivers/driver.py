"""What the step loop needs of whatever decides an agent's steps."""

from typing import Protocol

from callboard.actors.job import JobContext
from callboard.messages.steps import Finish


class Driver(Protocol):
    """One for each replica, shared by its jobs. All that it knows of a job is in that job's session."""

    async def next_step(self, job: JobContext) -> Finish | None:
        """Add the next response to the session, whose earlier calls have all been answered.

        Gives the job's result if the response is that. Otherwise the loop answers its calls and asks again.
        """

    async def close(self) -> None: ...
