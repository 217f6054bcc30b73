"""A workflow that is ended from outside gets a bounded time to run its `finally` blocks.

That begins at once, unless a retry may yet go on with the run. The next turn waits for it.
A `Remote` gets the same time to cancel its task, which it may put off until its session ends.
"""

from collections.abc import Iterator
from dataclasses import replace

from callboard.journal import records as r
from callboard.messages import bounds
from callboard.messages.envelopes import LAST_JOB, AssignmentLimits
from callboard.supervisor.routing.job_tree import JobState, JobTree
from callboard.supervisor.routing.releases import Releases
from callboard.supervisor.routing.state import CutRun, State


def cut_short(job: JobState, *, is_resumable: bool) -> Iterator[r.Record]:
    if job.has_open_run and not job.internal:
        yield r.CutShort(job=job.id, is_resumable=is_resumable)


def running(state: State) -> list[JobTree]:
    return [work for work in state.background.values() if work.root.internal == "compensation"]


def agents(state: State) -> set[str]:
    """The workflows whose compensation runs, or is about to."""
    return {*(work.root.agent for work in running(state)), *(run.agent for run in _due(state).values())}


def holds_up(state: State, job: JobState) -> bool:
    """A follow-up must wait for the clean-up in its session."""
    return not job.internal and any(work.root.session == job.session for work in running(state))


def _due(state: State) -> dict[str, CutRun]:
    return {
        session: run
        for session, run in state.cut_runs.items()
        if (state.is_over(session) if run.is_put_off else not _may_be_resumed(state, run))
    }


def _may_be_resumed(state: State, run: CutRun) -> bool:
    if not run.is_resumable or run.work:
        return run.is_resumable and run.work in state.background
    return bool(state.turn or (state.failure and not state.closed))


def begin_due(state: State, releases: Releases) -> Iterator[r.Record]:
    """A worker's comes before its assigner's, as an inner `finally` comes before an outer one."""
    while due := _due(state):
        depth = max(*(run.depth for run in due.values()), *(work.depth for work in running(state)), 0)
        if not (deepest := [session for session, run in due.items() if run.depth == depth]):
            return
        for session in deepest:
            chart = releases.chart(due[session].release)
            limits = replace(chart.limits, seconds=bounds.COMPENSATION_SECONDS, tokens=None, cost=None)
            id, agent = f"compensation_{state.internal_jobs + 1}", due[session].agent
            yield r.CompensationBegan(job=id, session=session, limits=AssignmentLimits.of(limits))
            if agent not in chart.workflows | chart.remotes:
                yield ending(state.open_job(id), "It is no longer a workflow of the team.")


def ending(job: JobState, failure: str | None, *, is_done: bool = False) -> r.InternalEnded:
    assert job.task
    warning = failure and f"{job.agent!r} could not finish its clean-up. {failure}"
    is_put_off = is_done and job.has_open_run and job.task.task != LAST_JOB
    return r.InternalEnded(job=job.id, warning=warning, is_put_off=is_put_off or None)


def too_slow() -> str:
    return f"It has only {bounds.COMPENSATION_SECONDS:g} seconds for that."
