"""A turn's one budget. Every model call needs a permit from here, so the count is exact."""

from collections.abc import Iterator

from callboard.messages.envelopes import Envelope
from callboard.messages.errors import LimitReached, Problem
from callboard.supervisor.journal import records as r
from callboard.supervisor.routing import transfers
from callboard.supervisor.routing.state import State
from callboard.supervisor.routing.turn_state import JobState, TurnState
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
    if len(list(turn.lineage(assigner))) > limits.depth:
        return f"Not run: assignments may nest only {limits.depth} deep. Do this part yourself."
    if len(assigner.children) > limits.fan_out:
        return f"Not run: only {limits.fan_out} assignments may run at once. Assign it again afterwards."
    return None


def check_time(state: State, limits: Limits) -> Iterator[r.Record]:
    if not state.turn:
        return
    if state.turn.seconds >= limits.seconds - _SLACK:
        raise BudgetSpent("seconds", limits.seconds)
    for job in list(state.turn.jobs.values()):
        left = job.seconds_left if job.deadline is None else job.deadline - state.turn.seconds
        if job.task and left is not None and left <= _SLACK and state.job(job.id):
            text = f"{job.agent} timed out after {job.task.timeout:g} seconds."
            yield from transfers.send_back(state, job, "failed", text)


def deadline(state: State, limits: Limits) -> float | None:
    """When time next runs out, if the same jobs go on running."""
    if not (turn := state.turn) or not turn.held:
        return None
    limit = min(limits.seconds, turn.deadlines[0][0]) if turn.deadlines else limits.seconds
    return state.now + limit - turn.seconds
