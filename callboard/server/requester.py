"""Whoever made a request: which conversations are theirs, and what they are told.

A client's conversation has a random id that is signed with its token. The signature keeps other tokens
out, and the randomness keeps out other holders of the same token.
"""

import hmac
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic_core import to_json

from callboard.messages.errors import CallboardError, InvalidInput, NotFound, Problem
from callboard.messages.events import Event, Reply, Summary
from callboard.messages.transcript import Attachment
from callboard.messages.usage import Usage
from callboard.messages.waits import Approval, Pending

PREFIX = "web_"
SECRET_CHARACTERS = 32
"""A name that a client chooses is taken for a secret from this length on. A UUID will do."""

_Holder = TypeVar("_Holder", Reply, Summary)
_NONCE = 24
_SIGNATURE = 12
_MESSAGE_EVENTS = frozenset({"text", "text_reset", "queued", "input", "retry", "message", "closed"})
# These can quote an endpoint, a path or a tool's exception.
_INTERNAL_ERRORS = frozenset(
    {"CallboardError", "TeamError", "TurnFailed", "Diverged", "StoreError", "ClusterError"}
)


class Forbidden(CallboardError):
    """The token is valid, but does not allow this."""


@dataclass(frozen=True, slots=True)
class Requester:
    client_token: bytes = field(default=b"", repr=False)
    sees_tools: bool = True

    @property
    def is_staff(self) -> bool:
        return not self.client_token

    def need_staff(self, what: str = "This") -> None:
        if not self.is_staff:
            raise Forbidden(f"{what} needs the staff token.")

    # Conversations

    def digest(self, *parts: object) -> str:
        """A hash that differs for each token."""
        return hmac.digest(self.client_token, to_json(parts), "sha256").hex()

    def new_id(self, name: str | None = None) -> str:
        """A conversation id of this requester's: a random one, or always the same for a `name`."""
        nonce = (os.urandom(_NONCE).hex() if name is None else self.digest("name", name))[:_NONCE]
        return self._signed(nonce)

    def _signed(self, nonce: str) -> str:
        return f"{PREFIX}{nonce}{self.digest('owner', nonce)[:_SIGNATURE]}"

    def own(self, id: str) -> str:
        """Gives the id back. Another's conversation is answered for as one that does not exist."""
        nonce = id.removeprefix(PREFIX)[:_NONCE]
        if not (self.is_staff or (id.isascii() and hmac.compare_digest(id, self._signed(nonce)))):
            raise NotFound(f"There is no conversation {id!r}.")
        return id

    def can_keep_apart(self, name: str) -> bool:
        """Whether a name of the requester's choosing is safe from guesses by others with the same token."""
        return self.is_staff or len(name) >= SECRET_CHARACTERS

    # What may be sent

    def may_decide(self, approval: Approval) -> bool:
        return self.is_staff or approval.approver == "user"

    def may_resolve(self, pending: Pending) -> bool:
        return self.is_staff or pending.resolver == "client"

    def check_attachments(self, attachments: Iterable[Attachment]) -> None:
        for attachment in attachments:
            if attachment.url is None:
                self.need_staff("Attaching a file of the provider's by its id")
            elif not attachment.url.startswith(("data:", "https://", "http://")):
                raise InvalidInput("An attachment's URL starts with data:, https:// or http://.")
            elif not attachment.url.startswith("data:"):
                # The model's server would fetch it, from inside the operator's network.
                self.need_staff("Attaching a link instead of a data: URL")

    # What is told

    def view(self, event: Event) -> Event | None:
        if self.is_staff:
            return event
        if event.type == "scheduled" or (event.entry and event.entry.role == "note"):
            return None
        if event.by:
            event = event.model_copy(update={"by": None})
        if event.usage:
            event = event.model_copy(update={"usage": _without_cost(event.usage)})
        if event.reply:
            return event.model_copy(update={"reply": self.view_of(event.reply)})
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
        if isinstance(holder, Summary) and holder.error:
            holder = holder.model_copy(update={"error": self.view_problem(holder.error)})
        if not self.is_staff:
            costs: dict[str, object] = {"usage": _without_cost(holder.usage)}
            if isinstance(holder, Reply):
                costs["usage_by_agent"] = {
                    name: _without_cost(one) for name, one in holder.usage_by_agent.items()
                }
            holder = holder.model_copy(update=costs)
        if self.sees_tools:
            return holder
        told: dict[str, object] = {
            "approvals": tuple(filter(self.may_decide, holder.approvals)),
            "pending": tuple(filter(self.may_resolve, holder.pending)),
        }
        if isinstance(holder, Reply):
            told["usage_by_agent"] = {}  # It names the workers.
        return holder.model_copy(update=told)

    def view_problem(self, problem: Problem) -> Problem:
        if self.is_staff or problem.kind not in _INTERNAL_ERRORS:
            return problem
        return problem.model_copy(update={"message": "The team could not answer. Please try again."})


def _without_cost(usage: Usage) -> Usage:
    """What the operator pays is not the client's business."""
    return usage.model_copy(update={"cost": None})
