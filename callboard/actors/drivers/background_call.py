"""The driver of a job that only makes one background call."""

from callboard.actors.job import JobContext
from callboard.actors.session import changes as c
from callboard.messages.envelopes import AssignmentBody
from callboard.messages.errors import TurnFailed
from callboard.messages.steps import Finish


def open_call(job: JobContext, task: AssignmentBody) -> None:
    """Take the call over as its assigner left it."""
    detached = task.tool_call
    assert detached
    arguments = detached.original or task.task
    job.change(c.JobStarted(job=job.attempt))
    job.change(c.CallOpened(ref=task.call, name=detached.tool, arguments=arguments, input=detached.input))
    job.change(
        c.Staged(
            ref=task.call,
            stage="asked" if detached.approval else "cleared",
            arguments=task.task,
            pinned=detached.pinned,
        )
    )


class BackgroundCallDriver:
    def has_news(self, job: JobContext) -> bool:
        return False

    async def next_step(self, job: JobContext) -> Finish:
        assert job.session.exchange
        result = job.session.exchange.calls[0].result
        assert result
        if result.outcome != "ok":
            raise TurnFailed(result.text)
        return Finish(text=result.text)

    async def close(self) -> None:
        pass
