"""Approvals count once: the first decision stands, and a later one must agree with it."""

from collections.abc import Iterator

from callboard.messages.envelopes import USER, Envelope, VerdictBody
from callboard.messages.errors import Conflict, NotFound
from callboard.messages.events import Approval
from callboard.messages.requests import Decide
from callboard.supervisor.journal import records as r
from callboard.supervisor.routing.state import State

_FATES = {
    "approved": "was already approved",
    "denied": "was already denied",
    "expired": "has expired",
    "lapsed": "lapsed when its turn or assignment ended",
}


def decide(state: State, decision: Decide) -> Iterator[r.Record]:
    if earlier := state.decided.get(decision.approval):
        if decision.approve != (earlier.outcome == "approved"):
            raise Conflict(f"Approval {decision.approval} {_FATES[earlier.outcome]}.")
        if decision.arguments != earlier.arguments:
            raise Conflict(f"Approval {decision.approval} was already approved with other arguments.")
        return
    if not state.turn or decision.approval not in state.turn.approvals:
        raise NotFound(f"Conversation {state.id!r} has no approval {decision.approval!r}.")
    approval, _ = state.turn.approvals[decision.approval]
    verdict = VerdictBody(
        call=approval.call,
        approval=approval.id,
        outcome="approved" if decision.approve else "denied",
        reason=decision.reason,
        arguments=decision.arguments,
    )
    yield _post(state, approval, verdict)


def expire(state: State) -> Iterator[r.Record]:
    for approval in state.turn.pending if state.turn else ():
        if approval.expires_at is not None and approval.expires_at <= state.now:
            yield _post(
                state, approval, VerdictBody(call=approval.call, approval=approval.id, outcome="expired")
            )


def next_expiry(state: State) -> float | None:
    if not state.turn or not state.turn.approvals:
        return None
    return min((one.expires_at for one in state.turn.pending if one.expires_at is not None), default=None)


def _post(state: State, approval: Approval, verdict: VerdictBody) -> r.Posted:
    envelope = Envelope(
        id=f"{approval.id}.verdict",
        cause=approval.id,
        conversation=state.id,
        sender=USER,
        recipient=approval.agent,
        body=verdict,
    )
    return r.Posted(envelope=envelope)
