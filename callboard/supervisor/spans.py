"""The spans of turns and jobs, written as they end."""

from typing import TYPE_CHECKING

from callboard.messages.envelopes import HandoffBody, ReturnBody
from callboard.messages.usage import Usage
from callboard.supervisor.journal import records as r
from callboard.supervisor.routing.state import State
from callboard.supervisor.routing.turn_state import JobState

if TYPE_CHECKING:
    from callboard.telemetry.tracer import Tracer


def write_spans(tracer: "Tracer", state: State, record: r.Record, team: str) -> None:
    """Call before the record is applied."""
    if isinstance(record, r.Posted) and (job := state.job(record.job or "")):
        body = record.envelope.body
        if isinstance(body, HandoffBody | ReturnBody):
            _write_job(
                tracer,
                state,
                job,
                body.outcome if isinstance(body, ReturnBody) and body.outcome != "done" else None,
            )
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
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": job.agent,
        "gen_ai.conversation.id": state.id,
    }
    parent = job.parent or _turn_span(state)
    tracer.write(
        state.current.origin,
        job.id,
        parent,
        f"invoke_agent {job.agent}",
        (job.began, state.now),
        attributes,
        error,
    )
