"""Whoever made a request: who they are, which conversations are theirs, and what they may send.

A client token's conversation has a random id that is signed with that token. The signature keeps other tokens
out, and the randomness keeps out other holders of the same token. A client who is signed in is the owner of
their conversations, which the supervisor checks.
"""

import hmac
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from callboard.messages.errors import Forbidden, InvalidInput, NotFound
from callboard.messages.events import Event
from callboard.messages.transcript import Attachment
from callboard.runtime.conversation import Conversation
from callboard.runtime.reading.views import Viewer
from callboard.runtime.runtime import Runtime

PREFIX = "web_"
SECRET_CHARACTERS = 32
"""A name that a client chooses is taken for a secret from this length on. A UUID will do."""

_MISHAPS = {"error": "The tool failed.", "unknown": "The outcome is unknown."}
_NONCE = 24
_SIGNATURE = 12


@dataclass(frozen=True, slots=True, kw_only=True)
class Requester(Viewer):
    name: str | None = None
    tenant: str | None = None
    key: bytes = field(default=b"", repr=False)
    """Differs for each client token and each signed-in client. All staff of one tenant share one."""
    data: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    @property
    def owner(self) -> str | None:
        return None if self.is_staff else self.name

    def need_staff(self, what: str = "This") -> None:
        if not self.is_staff:
            raise Forbidden(f"{what} needs a staff token or a staff sign-in.")

    def view(self, event: Event) -> Event | None:
        """A client that is shown tools is still shown no exception, and no dialogue with a worker."""
        seen = Viewer.view(self, event)
        if self.is_staff or not seen:
            return seen
        if seen.is_private:
            return None
        if seen.follows or seen.outcome == "asked":
            return seen.model_copy(update={"text": None})
        if seen.type == "tool_result" and seen.outcome in _MISHAPS:
            return seen.model_copy(update={"text": _MISHAPS[seen.outcome]})
        return seen

    # Conversations

    def digest(self, *parts: object) -> str:
        return hmac.digest(self.key, to_json(parts), "sha256").hex()

    def new_id(self, name: str | None = None) -> str:
        """A conversation id of this requester's: a random one, or always the same for a `name`."""
        nonce = (os.urandom(_NONCE).hex() if name is None else self.digest("name", name))[:_NONCE]
        return self._signed(nonce)

    def _signed(self, nonce: str) -> str:
        return f"{PREFIX}{nonce}{self.digest('owner', nonce)[:_SIGNATURE]}"

    def was_given(self, id: str) -> bool:
        return id.isascii() and hmac.compare_digest(id, self._signed(id.removeprefix(PREFIX)[:_NONCE]))

    def conversation(self, runtime: Runtime, id: str) -> Conversation:
        """Another's conversation is answered for as one that does not exist."""
        if self.owner:
            return runtime.conversation(id, owner=self.owner)
        if not (self.is_staff or self.was_given(id)):
            raise NotFound(f"There is no conversation {id!r}.")
        return runtime.conversation(id)

    def can_keep_apart(self, name: str) -> bool:
        """Whether a name of the requester's choosing is safe from guesses by others with the same token."""
        return self.is_staff or self.owner is not None or len(name) >= SECRET_CHARACTERS

    # What may be sent

    def check_attachments(self, attachments: Iterable[Attachment]) -> None:
        for attachment in attachments:
            if attachment.url is None:
                self.need_staff("Attaching a file of the provider's by its id")
            elif not attachment.url.startswith(("data:", "https://", "http://")):
                raise InvalidInput("An attachment's URL starts with data:, https:// or http://.")
            elif not attachment.url.startswith("data:"):
                # The model's server would fetch it, from inside the operator's network.
                self.need_staff("Attaching a link instead of a data: URL")
