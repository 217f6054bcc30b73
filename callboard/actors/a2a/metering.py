"""What a remote agent's work counts as: a model call for each message, at the cost that its user states.

A2A reports no usage, so the tokens are estimated from what is sent and said.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass

from callboard.actors.a2a.client import NotReached, Refused
from callboard.actors.drivers.rate_limit_client import RateLimitClient
from callboard.actors.job import JobContext
from callboard.messages.errors import TurnFailed
from callboard.messages.timings import group_of
from callboard.messages.usage import Usage
from callboard.models.metering import estimated_tokens
from callboard.models.view import Prompt
from callboard.team.remote import Remote, unknown_cost

MODEL = "a2a"
"""In the totals, in place of a model's name."""
FREE = (NotReached, Refused)
"""A message that fails so costs nothing."""


@dataclass(slots=True)
class Charge:
    job: JobContext
    usage: Usage
    is_incurred: bool = False

    def incur(self) -> None:
        """As the message leaves. It then counts even if the job is stopped or dies."""
        self.job.channel.spending(MODEL, self.usage)
        self.is_incurred = True


class RemoteMeter:
    def __init__(self, remote: Remote, limits: RateLimitClient) -> None:
        self._remote, self._limits = remote, limits

    def usage_of(self, text: str, attachments: int) -> Usage:
        tokens = estimated_tokens(text, attachments)
        return Usage(
            model_calls=1, input_tokens=tokens, estimated_calls=1, cost=self._remote.cost_per_message
        )

    async def obtain_permit(self, job: JobContext) -> None:
        if job.frame.needs_price and self._remote.cost_per_message is None:
            raise TurnFailed(unknown_cost(self._remote, "The limit on cost"))
        await job.obtain_permit()

    @asynccontextmanager
    async def message(self, job: JobContext, text: str, attachments: int) -> AsyncIterator[Charge]:
        """Around the sending of one message, which first waits for room in its tenant's quota."""
        charge = Charge(job, self.usage_of(text, attachments))
        async with self._quota(job, charge):
            try:
                yield charge
            except FREE:
                charge.is_incurred = False
                raise

    def _quota(self, job: JobContext, charge: Charge) -> AbstractAsyncContextManager[None]:
        if not job.has_quota:
            return nullcontext()
        frame, cost = job.frame, self._remote.cost_per_message
        whose = Prompt(
            job.agent.name,
            "",
            (),
            rank=frame.rank or "live",
            tenant=frame.tenant,
            group=group_of(frame.tenant, frame.owner, frame.conversation),
            on_queue=job.channel.queueing,
        )

        def when_saved(then: Callable[[], None]) -> None:
            """Its cost is saved with its task. The step after that may be hours away."""
            if job.unsaved.usage:
                job.channel.when_saved(then)
            else:
                then()

        return self._limits.quota(whose, cost, lambda: (cost or 0) * charge.is_incurred, when_saved)


def count(job: JobContext, usage: Usage | None) -> None:
    if usage:
        total = (job.unsaved.usage or Usage()) + usage
        job.spend(total, {MODEL: total})


def count_answer(job: JobContext, text: str) -> None:
    if text:
        count(job, Usage(output_tokens=estimated_tokens(text), cost=0.0))
