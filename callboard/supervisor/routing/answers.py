"""The part of `apply` that opens a wait and closes it, with an answer or without."""

import hashlib
import json
from typing import Any

from callboard.messages import exact_json
from callboard.messages.envelopes import AlarmBody, Envelope, ReceiptBody, ResolutionBody, VerdictBody
from callboard.messages.waits import Approval, Awaited, Pending
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.state import Settled, State


def open_wait(state: State, job: JobState, awaited: Awaited, expires: float | None) -> None:
    times = {"created_at": state.now, "expires_at": expires and state.now + expires}
    if call := job.calls.get(awaited.call):
        call.is_deferring = False
    awaited = awaited.model_copy(update={**times, "background": bool(job.background)})
    if isinstance(awaited, Approval):
        state.tell("approval", job, approval=awaited)
    else:
        state.tell("pending", job, pending=awaited)
    state.tree_of(job).waits[awaited.id] = (awaited, job.id)


def addressee(state: State, envelope: Envelope, named: str | None) -> JobState:
    """The job that an answer is for. `named` is the job of its record."""
    match body := envelope.body:
        case AlarmBody():
            job = state.waiting_for(body.call)
        case VerdictBody():
            job = state.waiting_for(body.approval)
        case ResolutionBody():
            job = state.waiting_for(body.pending)
        case _:
            job = state.job(named or "")
    assert job, f"nothing waits for {envelope.id!r}"
    return job


def deliver(state: State, job: JobState, envelope: Envelope) -> None:
    tree = state.tree_of(job)
    state.session(job.session).inbox.append(envelope)
    state.resume(tree)
    tree.make_ready(job)
    match body := envelope.body:
        case AlarmBody():
            tree.remove_timer(body.call)
        case VerdictBody():
            edited = json.loads(body.arguments) if body.arguments else None
            details = {
                "text": body.reason,
                "by": body.by,
                "arguments": edited,
                "exact_arguments": body.arguments,
            }
            _close(state, job, body.approval, body.outcome, body.arguments, **details)
        case ResolutionBody():
            _close(state, job, body.pending, body.outcome, digest_of(body), by=body.by, target=body.handoff)
        case ReceiptBody() if call := job.calls.pop(body.call, None):
            state.tell_result(job, body.call, call, outcome=body.outcome, text=body.text)


def lapse(state: State, job: JobState, call: str | None = None) -> None:
    for awaited, asker in list(state.tree_of(job).waits.values()):
        if asker == job.id and call in (None, awaited.call):
            _close(state, job, awaited.id, "lapsed", None)


def _close(state: State, job: JobState, id: str, outcome: Any, detail: str | None, **details: Any) -> None:
    tree = state.tree_of(job)
    awaited, _ = tree.waits.pop(id)
    if isinstance(awaited, Pending):
        state.settled[id] = Settled(tree.id, outcome, detail, is_pending=True, reference=awaited.reference)
        state.tell("resolution", job, pending=awaited, outcome=outcome, **details)
    else:
        state.settled[id] = Settled(tree.id, outcome, detail)
        if outcome == "approved" and details["arguments"] is None:
            details |= {"arguments": awaited.arguments, "exact_arguments": awaited.exact_arguments}
        state.tell("decision", job, approval=awaited, outcome=outcome, **details)


def digest_of(resolution: ResolutionBody) -> str:
    """The same for two resolutions that say the same, in whatever order a result's keys come."""
    said = exact_json.loads(resolution.text) if resolution.outcome == "ok" else resolution.text
    return hashlib.sha256(exact_json.canonical([said, resolution.handoff]).encode()).hexdigest()
