"""Events as each reader gets them: an end user's view, and a structured answer as its model."""

import logging
from dataclasses import dataclass
from typing import Literal, TypeVar

from pydantic import ValidationError

from callboard.messages.errors import InvalidInput, Problem
from callboard.messages.events import Event, Reply, Summary
from callboard.messages.quotas import is_out_of_funds
from callboard.messages.typed.carrying import adapter_of, as_json, read
from callboard.messages.usage import Usage
from callboard.messages.waits import Approval, Pending
from callboard.team.signatures import mismatches, parse_answer
from callboard.team.team import Team

View = Literal["staff", "user"]

_Holder = TypeVar("_Holder", Reply, Summary)
_MESSAGE_EVENTS = frozenset({"text", "text_reset", "queued", "input", "retry", "message", "closed"})
_FOR_STAFF = frozenset({"scheduled", "takeover", "correction", "reasoning", "compaction"})
# These can quote an endpoint, a path or a tool's exception.
_INTERNAL_ERRORS = frozenset(
    {"CallboardError", "TeamError", "TurnFailed", "Diverged", "StoreError", "ClusterError"}
)

log = logging.getLogger("callboard")

_OUTDATED = (
    "The answer of turn %r in conversation %r no longer fits %s (%s), so reply.output is a dict. "
    "Give each new field a default."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Viewer:
    is_staff: bool = True
    sees_tools: bool = True

    def may_decide(self, approval: Approval) -> bool:
        return self.is_staff or approval.approver == "user"

    def may_resolve(self, pending: Pending) -> bool:
        return self.is_staff or pending.resolver == "client"

    def view(self, event: Event) -> Event | None:
        if self.is_staff:
            return event
        if event.type in _FOR_STAFF or (event.entry and event.entry.role == "note"):
            return None
        if event.by or event.usage:
            usage = event.usage and _without_cost(event.usage)
            event = event.model_copy(update={"by": None, "usage": usage, "usage_by_agent": None})
        if event.reply:
            return event.model_copy(update={"reply": self.view_of(event.reply), "exact_output": None})
        if event.error and not event.assignment:
            problem = self.view_problem(event.error)
            return event.model_copy(update={"error": problem, "text": problem.message})
        if event.outcome == "failed" or event.error:
            event = event.model_copy(update={"text": "The worker failed.", "error": None})
        if self.sees_tools or (event.type in _MESSAGE_EVENTS and event.assignment is None):
            return event
        if event.type == "handoff":
            return event.model_copy(update={"text": None, "envelope": None})
        # A workflow's progress is written for the user, also where the workflow is a worker.
        is_asked = event.approval and self.may_decide(event.approval)
        if event.is_progress or is_asked or (event.pending and self.may_resolve(event.pending)):
            return event.model_copy(update={"assignment": None})
        return None

    def view_of(self, holder: _Holder) -> _Holder:
        if self.is_staff:
            return holder
        told: dict[str, object] = {"usage": _without_cost(holder.usage)}
        if isinstance(holder, Reply):  # It names the workers.
            by_agent = holder.usage_by_agent if self.sees_tools else {}
            told["usage_by_agent"] = {name: _without_cost(usage) for name, usage in by_agent.items()}
        elif holder.error:
            told["error"] = self.view_problem(holder.error)
        if not self.sees_tools:
            told["approvals"] = tuple(filter(self.may_decide, holder.approvals))
            told["pending"] = tuple(filter(self.may_resolve, holder.pending))
        return holder.model_copy(update=told)

    def view_problem(self, problem: Problem) -> Problem:
        if not self.is_staff and is_out_of_funds(problem.code, problem.message):  # It names sums of money.
            return problem.model_copy(update={"message": "The account has reached its limit. Try later."})
        if self.is_staff or problem.kind not in _INTERNAL_ERRORS:
            return problem
        return problem.model_copy(update={"message": "The team could not answer. Please try again."})


def viewer_for(view: View) -> Viewer:
    if view not in ("staff", "user"):
        raise InvalidInput(f"view is 'staff' or 'user', not {view!r:.80}.")
    return Viewer(is_staff=view == "staff", sees_tools=view == "staff")


def _without_cost(usage: Usage) -> Usage:
    """What the operator pays is not the user's business."""
    return usage.model_copy(update={"cost": None})


def with_typed_output(event: Event, team: Team | None, conversation: str) -> Event:
    """Turn a structured answer back into its model, if this process has the team and it still fits."""
    reply, exact = event.reply, event.exact_output
    if not reply or reply.output is None:
        return event
    if team and (agent := team.agents.get(reply.agent)) and (model := agent.output):
        try:
            output = (
                read(adapter_of(model), as_json(reply.output), exact)
                if exact
                else parse_answer(model, reply.text)
            )
        except ValidationError as error:
            log.warning(_OUTDATED, reply.id, conversation, model.__name__, mismatches(error))
        else:
            reply = reply.model_copy(update={"output": output})
    return event.model_copy(update={"reply": reply, "exact_output": None})
