"""The spans of turns and jobs, written as they end."""

from typing import TYPE_CHECKING

from callboard.journal import records as r
from callboard.messages.envelopes import HandoffBody, ReturnBody
from callboard.messages.usage import Usage
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.state import State

if TYPE_CHECKING:
    from callboard.telemetry.tracer import Tracer

_FAILURES = ("failed", "cancelled")


def write_spans(tracer: "Tracer", state: State, record: r.Record, team: str) -> None:
    """Call before the record is applied."""
    if isinstance(record, r.Posted) and (job := state.job(record.job or "")):
        body = record.envelope.body
        if isinstance(body, HandoffBody | ReturnBody):
            _write_job(
                tracer,
                state,
                job,
                body.outcome if isinstance(body, ReturnBody) and body.outcome in _FAILURES else None,
            )
    elif isinstance(record, r.AttemptEnded):
        _write_retry(tracer, state, state.open_job(record.job), record)
    elif isinstance(record, r.Ended):
        turn = state.current
        error = record.problem.kind if record.problem else None if record.status == "done" else record.status
        for job in turn.jobs.values():
            _write_job(tracer, state, job, error)
        usage = sum(turn.usage.values(), Usage())
        attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": team,
            "gen_ai.conversation.id": state.id,
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "callboard.turn": turn.id,
            **({} if usage.cost is None else {"callboard.cost": usage.cost}),
        }
        tracer.write(
            turn.origin,
            _turn_span(state),
            None,
            f"invoke_workflow {team}",
            (turn.began, state.now),
            attributes,
            error,
        )


def _turn_span(state: State) -> str:
    return f"turn {state.current.id} of {state.id}"


def _write_job(tracer: "Tracer", state: State, job: JobState, error: str | None) -> None:
    attributes: dict[str, str | int] = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": job.agent,
        "gen_ai.conversation.id": state.id,
    }
    if job.assignment:
        attributes |= {
            "callboard.assignment": job.id,
            "callboard.attempts": state.assignments[job.id].attempts,
        }
    parent = job.parent or (job.assignment.cause if job.assignment else _turn_span(state))
    tracer.write(
        state.tree_of(job).origin,
        job.id,
        parent,
        f"invoke_agent {job.agent}",
        (job.began, state.now),
        attributes,
        error,
    )


def _write_retry(tracer: "Tracer", state: State, job: JobState, ended: r.AttemptEnded) -> None:
    """Marks the moment at which an attempt failed. The worker's own span goes on."""
    attributes = {
        "gen_ai.agent.name": job.agent,
        "gen_ai.conversation.id": state.id,
        "callboard.attempts": job.attempt,
    }
    id, error = f"retry {job.attempt} of {job.id}", ended.problem.code or ended.problem.kind
    tracer.write(
        state.tree_of(job).origin, id, job.id, f"retry {job.agent}", (state.now, state.now), attributes, error
    )
