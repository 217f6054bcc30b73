"""The supervisor's own answers to an agent's calls."""

from callboard.journal import records as r
from callboard.messages.envelopes import Envelope, MergeBody, Outcome, ReceiptBody
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.state import State


def receipt(
    state: State, job: JobState, call: str, outcome: Outcome, text: str, started: str | None = None
) -> r.Posted:
    handle = state.assignments[started].handle if started else None
    return answer(
        state, job, ReceiptBody(call=call, outcome=outcome, text=text, started=started, handle=handle)
    )


def answer(state: State, job: JobState, body: ReceiptBody | MergeBody) -> r.Posted:
    envelope = Envelope(
        id=f"{body.call}.{body.kind}",
        cause=job.id,
        conversation=state.id,
        sender=job.agent,
        recipient=job.agent,
        body=body,
    )
    return r.Posted(envelope=envelope, job=job.id)
