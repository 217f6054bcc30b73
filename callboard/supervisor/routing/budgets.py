"""A turn's budget, and those of its assignments. Every model call needs a permit, so the count is exact."""

from collections.abc import Iterator, Mapping

from callboard.journal import records as r
from callboard.messages.envelopes import AssignmentBody, AssignmentLimits, Envelope
from callboard.messages.errors import LimitReached, Problem, TurnFailed, batch_spent
from callboard.messages.usage import BatchTag, Usage, rounded
from callboard.supervisor.routing import compensation, transfers
from callboard.supervisor.routing.job_tree import JobState, JobTree
from callboard.supervisor.routing.jobs import amount_of
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart
from callboard.team.limits import Limits

_SLACK = 1e-3
"""Seconds. A timer set for a deadline must find it reached, whatever the rounding."""


class BudgetSpent(Exception):
    """Ends the turn, or the `assignment` whose limit it is, from wherever in a decision the limit is met."""

    def __init__(
        self, limit: str, value: float, detail: str = "", assignment: JobState | None = None
    ) -> None:
        whose, where = "The turn", "Team(limits=...)"
        if assignment:
            whose, where = f"The assignment to {assignment.agent!r}", "Worker(limits=...)"
            if assignment.background == assignment.id:
                where += ", or else in Team(limits=...)"
        message = f"{whose} reached its limit of {limit}={value:g}{detail}. It is set in {where}."
        if assignment and assignment.internal == "compensation" and limit == "seconds":
            message = compensation.too_slow()
        self.problem, self.assignment = Problem.of(LimitReached(message)), assignment


class BatchBudgetSpent(BudgetSpent):
    def __init__(self, batch: BatchTag, work: JobState | None) -> None:
        self.problem, self.assignment = Problem.of(batch_spent(batch.name, batch.max_cost or 0)), work


def permit(state: State, job: JobState, chart: Chart) -> r.Permitted:
    if spent := _spent(state, job, chart):
        raise spent
    return r.Permitted(job=job.id)


def first_permit(state: State, job: JobState, chart: Chart) -> Iterator[r.Record]:
    """Saves a job the trouble of asking. Not every job calls a model."""
    if (tree := state.tree_of(job)).takeover:
        return
    if _has_max_cost(state, tree) and (state.unprompted or tree.is_from_timer):
        return  # No caller has admitted this turn, so its job asks, and the batch's spending is checked then.
    if job.agent in chart.with_model and not job.permit and not (job.task and job.task.tool_call):
        yield permit(state, job, chart)


def first_permit_if_any(state: State, job: JobState, chart: Chart) -> Iterator[r.Record]:
    """If none is left, the job will ask for one, and meet the limit then."""
    if not _spent(state, job, chart):
        yield from first_permit(state, job, chart)


def _spent(state: State, job: JobState, chart: Chart) -> BudgetSpent | None:
    turn, limits = state.tree_of(job), chart.limits
    if not job.background and turn.permits >= limits.model_calls:  # Background work has its own count.
        return BudgetSpent("model_calls", limits.model_calls)
    if state.is_batch_spent and (batch := state.batch_of(turn)):
        return BatchBudgetSpent(batch, turn.root if job.background else None)
    for _, above, own in reversed(list(_limited(turn, job))):
        if above.permits >= own.model_calls:
            return BudgetSpent("model_calls", own.model_calls, assignment=above)
    return _allowance_spent(state, job, limits, _on_their_way(state, chart) if chart.message_costs else {})


def _on_their_way(state: State, chart: Chart) -> dict[str, Usage]:
    """A message to a remote member cannot be cut short as a stream can, so it counts from its permit on."""
    return {
        job.id: Usage(cost=chart.message_costs[job.agent])
        for tree in state.trees
        for job in tree.jobs.values()
        if job.permit and job.agent in chart.message_costs
    }


def has_cost_limit(state: State, job: JobState, limits: Limits) -> bool:
    is_own = any(one.unit == "cost" and one.limit for one in job.allowances)
    return bool(limits.cost or is_own or _has_max_cost(state, state.tree_of(job)))


def _has_max_cost(state: State, tree: JobTree) -> bool:
    return bool((batch := state.batch_of(tree)) and batch.max_cost)


def check_under_way(state: State, job: JobState, limits: Limits, under_way: Mapping[str, Usage]) -> None:
    """Cuts a stream that runs on past a limit. `under_way` is what each job's model call has cost so far."""
    if spent := _allowance_spent(state, job, limits, under_way):
        raise spent


def _allowance_spent(
    state: State, job: JobState, limits: Limits, under_way: Mapping[str, Usage]
) -> BudgetSpent | None:
    tree = state.tree_of(job)
    for one in job.allowances:
        if not (limit := one.limit or getattr(limits, one.unit)):
            continue
        sharing = (usage for id, usage in under_way.items() if one in state.open_job(id).allowances)
        if (
            rounded(state.spent.get(one.key, 0) + sum(amount_of(usage, one.unit) for usage in sharing))
            >= limit
        ):
            if one.owner in tree.jobs and one.limit:
                return BudgetSpent(one.unit, limit, assignment=tree.jobs[one.owner])
            is_shared = job.background or tree.id != tree.cause
            detail = ", which it shares with the work that led to it" if is_shared else ""
            return BudgetSpent(one.unit, limit, detail, tree.root if job.background else None)
    return None


def _limited(turn: JobTree, job: JobState) -> Iterator[tuple[int, JobState, AssignmentLimits]]:
    """The assignments with limits of their own that the job is part of, each with how far above it is."""
    for distance, above in enumerate(turn.lineage(job)):
        if (task := above.task) and task.limits:
            yield distance, above, task.limits


def check_handoff(turn: JobTree, handoff: Envelope, limits: Limits) -> None:
    if turn.handoffs >= limits.handoffs and not turn.takeover:
        raise BudgetSpent(
            "handoffs", limits.handoffs, f" when {handoff.sender!r} handed off to {handoff.recipient!r}"
        )


def fan_out(turn: JobTree, assigner: JobState, limits: Limits) -> int:
    bounds = [own.fan_out for _, _, own in _limited(turn, assigner)]
    return min(bounds if assigner.background else [limits.fan_out, *bounds])


def refuse_assignment(turn: JobTree, assigner: JobState, task: AssignmentBody, limits: Limits) -> str | None:
    """Why the assigner may not have this worker too, in words for its model."""
    depths = [] if assigner.background else [(len(list(turn.lineage(assigner))), limits.depth)]
    depths += [(distance + 1, own.depth) for distance, _, own in _limited(turn, assigner)]
    for depth, most in depths:
        if depth > most:
            return f"Not run: assignments may nest only {most} deep. Do this part yourself."
    room = fan_out(turn, assigner, limits)
    if len(assigner.children) - assigner.queued + (not task.task_id) > room or not room:
        return f"Not run: only {room} assignments may run at once. Assign it again afterwards."
    return None


def check_time(state: State, limits: Limits) -> Iterator[r.Record]:
    for work in list(state.background.values()):
        yield from _check_assignments(state, work)
    if state.turn:
        if state.turn.seconds >= limits.seconds - _SLACK:
            raise BudgetSpent("seconds", limits.seconds)
        yield from _check_assignments(state, state.turn)


def is_out_of_time(tree: JobTree, job: JobState) -> bool:
    left = job.seconds_left if job.deadline is None else job.deadline - tree.seconds
    return left is not None and left <= _SLACK


def _check_assignments(state: State, tree: JobTree) -> Iterator[r.Record]:
    for job in list(tree.jobs.values()):
        if not (job.task and is_out_of_time(tree, job) and job.id in tree.jobs):
            continue
        if job.task.limits and job.seconds_beyond == 0:
            problem = BudgetSpent("seconds", job.task.limits.seconds, assignment=job).problem
        else:
            text = f"{job.agent} timed out after {job.task.timeout:g} seconds."
            problem = Problem.of(TurnFailed(text, code="unavailable"))
        yield from transfers.fail_attempt(state, job, problem)


def deadline(state: State, limits: Limits) -> float | None:
    """When time next runs out, if the same jobs go on running."""
    left = [tree.deadlines[0][0] - tree.seconds for tree in state.trees if tree.is_timed and tree.deadlines]
    if state.turn and state.turn.is_timed:
        left.append(limits.seconds - state.turn.seconds)
    return state.now + min(left) if left else None
