"""An approval or a pending call counts once: the first answer stands, and a later one must agree with it."""

import json
from collections.abc import Iterator

from callboard.journal import records as r
from callboard.messages.envelopes import USER, Envelope, ResolutionBody, VerdictBody
from callboard.messages.errors import Conflict, InvalidInput, NotFound
from callboard.messages.json_schema import schema_error
from callboard.messages.requests import Decide, Resolve
from callboard.messages.waits import Approval, Awaited, Pending
from callboard.supervisor.routing.answers import digest_of
from callboard.supervisor.routing.releases import Releases
from callboard.supervisor.routing.state import State
from callboard.team.names import suggestion

_FATES = {
    "approved": "was already approved",
    "denied": "was already denied",
    "ok": "was already resolved with another result",
    "error": "was already resolved with an error",
    "expired": "has expired",
    "lapsed": "lapsed when its turn or assignment ended",
}


def open_waits(state: State) -> dict[str, Awaited]:
    return {id: awaited for tree in state.trees for id, (awaited, _) in tree.waits.items()}


def decide(state: State, decision: Decide) -> Iterator[r.Record]:
    if (earlier := state.settled.get(decision.approval)) and not earlier.is_pending:
        if decision.approve != (earlier.outcome == "approved"):
            raise Conflict(f"Approval {decision.approval} {_FATES[earlier.outcome]}.")
        if decision.arguments != earlier.detail:
            raise Conflict(f"Approval {decision.approval} was already approved with other arguments.")
        return
    if not isinstance(approval := open_waits(state).get(decision.approval), Approval):
        raise NotFound(f"Conversation {state.id!r} has no approval {decision.approval!r}.")
    verdict = VerdictBody(
        call=approval.call,
        approval=approval.id,
        outcome="approved" if decision.approve else "denied",
        reason=decision.reason,
        arguments=decision.arguments,
        by=decision.by,
        is_users=approval.approver == "user" or None,
    )
    yield _post(approval, verdict)


def deferring(state: State) -> set[str]:
    """The calls whose reference is yet to come."""
    jobs = (job for tree in state.trees for job in tree.jobs.values())
    return {id for job in jobs for id, call in job.calls.items() if call.is_deferring}


def is_known(state: State, name: str) -> bool:
    """Whether no call that is yet to give its reference can be meant."""
    pending = (one for one in open_waits(state).values() if isinstance(one, Pending))
    return name in state.settled or any(name in (one.id, one.reference) for one in pending)


def pending_id(state: State, name: str) -> str:
    """`name` is an id, or the reference of an open call, or else that of the newest settled one."""
    pending = [one for one in open_waits(state).values() if isinstance(one, Pending)]
    found = [one.id for one in pending if name in (one.id, one.reference)]
    if len(found) > 1:
        raise Conflict(f"{len(found)} pending calls have the reference {name!r:.80}. Name one by its id.")
    found += (
        id for id, one in reversed(state.settled.items()) if one.is_pending and name in (id, one.reference)
    )
    if not found:
        raise NotFound(f"Conversation {state.id!r} has no pending call {name!r:.80}.")
    return found[0]


def resolve(state: State, resolve: Resolve, releases: Releases) -> Iterator[r.Record]:
    """The call is named by its id."""
    pending = open_waits(state).get(resolve.pending)
    resolution = ResolutionBody(
        call=pending.call if pending else "",
        pending=resolve.pending,
        outcome="ok" if resolve.error is None else "error",
        text=resolve.result if resolve.error is None else resolve.error,
        exact=resolve.exact,
        handoff=resolve.handoff,
        by=resolve.by,
        is_users=(isinstance(pending, Pending) and pending.resolver == "client") or None,
    )
    if isinstance(pending, Pending):
        tree = next(tree for tree in state.trees if pending.id in tree.waits)
        if pending.tool is None and pending.agent not in releases.chart(tree.release).names:
            raise Conflict(
                f"{pending.agent!r} is no longer in the team, so nobody would get this answer. "
                "Bring it back under that name, or cancel the work that waits for it."
            )
        _check(pending, resolve)
        _check_seen(state, pending, resolve.seen)
        yield _post(pending, resolution)
        return
    earlier = state.settled[resolve.pending]
    if (earlier.outcome, earlier.detail) != (resolution.outcome, digest_of(resolution)):
        raise Conflict(f"Pending call {resolve.pending} {_FATES[earlier.outcome]}.")


def _check(pending: Pending, resolve: Resolve) -> None:
    if resolve.handoff is not None and resolve.handoff not in pending.handoffs:
        hint = suggestion(resolve.handoff, pending.handoffs)
        raise InvalidInput(f"This answer of {pending.agent!r} cannot hand off to {resolve.handoff!r}. {hint}")
    if resolve.error is not None:
        return
    result = json.loads(resolve.result)
    if pending.tool is None:
        if not isinstance(result, str | None):
            raise InvalidInput(f"The answer of {pending.agent!r} must be text, not {type(result).__name__}.")
        if not (result or "").strip() and not resolve.handoff:
            raise InvalidInput(f"The answer of {pending.agent!r} is empty.")
    elif pending.result_schema and (mismatch := schema_error(pending.result_schema, result)):
        raise InvalidInput(f"The result does not fit the tool {pending.tool!r}: {mismatch:.500}.")


def _check_seen(state: State, pending: Pending, seen: str | None) -> None:
    """The answer ends the turn, so a message that the person has not read would count as answered."""
    job = state.waiting_for(pending.id) if seen and pending.tool is None else None
    joined = [id for one in state.session(job.session).inbox for id in one.transcript] if job else []
    if joined and seen != joined[-1]:
        raise Conflict("Another message has come since this answer was written. Read it, and answer again.")


def expire(state: State) -> Iterator[r.Record]:
    for one in open_waits(state).values():
        if one.expires_at is not None and one.expires_at <= state.now:
            yield expiry(one)


def expiry(awaited: Awaited) -> r.Posted:
    if isinstance(awaited, Approval):
        return _post(awaited, VerdictBody(call=awaited.call, approval=awaited.id, outcome="expired"))
    return _post(awaited, ResolutionBody(call=awaited.call, pending=awaited.id, outcome="expired"))


def _post(awaited: Awaited, answer: VerdictBody | ResolutionBody) -> r.Posted:
    envelope = Envelope(
        id=f"{awaited.id}.{answer.kind}",
        cause=awaited.id,
        conversation=awaited.conversation,
        sender=USER,
        recipient=awaited.agent,
        body=answer,
    )
    return r.Posted(envelope=envelope)
