"""A turn's one budget. Every model call needs a permit from here, so the count is exact."""

from collections.abc import Iterator

from callboard.messages.envelopes import Envelope
from callboard.messages.errors import LimitReached, Problem
from callboard.supervisor.journal import records as r
from callboard.supervisor.routing import transfers
from callboard.supervisor.routing.state import JobState, State, TurnState
from callboard.team.limits import Limits

_SLACK = 1e-3
"""Seconds. A timer set for a deadline must find it reached, whatever the rounding."""


class BudgetSpent(Exception):
    """Ends the turn from wherever in a decision the limit is met."""

    def __init__(self, limit: str, value: float, detail: str = "") -> None:
        self.problem = Problem.of(
            LimitReached(
                f"The turn reached its limit of {limit}={value:g}{detail}. It is set in Team(limits=...)."
            )
        )


def permit(turn: TurnState, job: str, limits: Limits) -> r.Permitted:
    if turn.permits >= limits.model_calls:
        raise BudgetSpent("model_calls", limits.model_calls)
    if limits.tokens and sum(usage.total_tokens for usage in turn.usage.values()) >= limits.tokens:
        raise BudgetSpent("tokens", limits.tokens)
    return r.Permitted(job=job)


def check_handoff(turn: TurnState, handoff: Envelope, limits: Limits) -> None:
    if turn.handoffs >= limits.handoffs:
        raise BudgetSpent(
            "handoffs", limits.handoffs, f" when {handoff.sender!r} handed off to {handoff.recipient!r}"
        )


def refuse_assignment(turn: TurnState, assigner: JobState, limits: Limits) -> str | None:
    """Why the assigner's newest worker may not run, in words for its model."""
    if len(list(assigner.lineage())) > limits.depth:
        return f"Not run: assignments may nest only {limits.depth} deep. Do this part yourself."
    if len(turn.children(assigner)) > limits.fan_out:
        return f"Not run: only {limits.fan_out} assignments may run at once. Assign it again afterwards."
    return None


def check_time(state: State, limits: Limits) -> Iterator[r.Record]:
    if not state.turn:
        return
    if state.turn.seconds >= limits.seconds - _SLACK:
        raise BudgetSpent("seconds", limits.seconds)
    for job in list(state.turn.jobs.values()):
        timeout = job.task and job.task.timeout
        if timeout and job.seconds >= timeout - _SLACK and state.job(job.id):
            yield from transfers.send_back(
                state, job, "failed", f"{job.agent} timed out after {timeout:g} seconds."
            )


def deadline(state: State, limits: Limits) -> float | None:
    """When time next runs out, if the same jobs go on running."""
    if not state.turn or not (running := state.turn.running()):
        return None
    left = [job.task.timeout - job.seconds for job in running if job.task and job.task.timeout]
    return state.now + min([limits.seconds - state.turn.seconds, *left])
