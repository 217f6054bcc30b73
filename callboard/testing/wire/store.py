"""What the server remembers between requests."""

import base64
import hmac
import secrets
from dataclasses import dataclass, field

from callboard.testing.faults import conversation_locked
from callboard.testing.request import Seen
from callboard.testing.wire.errors import Json, Refused, refused


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass(frozen=True, slots=True)
class WireItem:
    """An item of the Responses API. It is read once, and shared by every later request that sees it."""

    wire: Json
    seen: Seen


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class History:
    """Some items after an earlier history. A chain of responses, forks included, holds each item once."""

    earlier: "History | None" = None
    added: tuple[WireItem, ...] = ()

    def items(self) -> list[WireItem]:
        links = []
        link: History | None = self
        while link is not None:
            links.append(link.added)
            link = link.earlier
        return [item for added in reversed(links) for item in added]


@dataclass(frozen=True, slots=True)
class StoredResponse:
    wire: Json
    input: History
    whole: History


@dataclass(slots=True)
class StoredConversation:
    wire: Json
    history: History = field(default_factory=History)
    busy: bool = False

    def check_free(self) -> None:
        if self.busy:
            raise Refused("conversation_locked", conversation_locked())


class HistoryStore:
    def __init__(self) -> None:
        self.responses: dict[str, StoredResponse] = {}
        self.conversations: dict[str, StoredConversation] = {}
        self.items: dict[str, Json] = {}
        # The API knows which items belong together whether or not it stored them.
        self.item_after_reasoning: dict[str, str | None] = {}
        self.reasoning_before_item: dict[str, str] = {}
        self.expired_containers: set[str] = set()
        self._containers: list[str] = []
        self._secret = secrets.token_bytes(16)

    def forget(self) -> None:
        self.responses, self.conversations, self.items = {}, {}, {}

    def expire_containers(self) -> None:
        self.expired_containers = set(self._containers)

    def conversation(self, id: str) -> StoredConversation:
        if (found := self.conversations.get(id)) is None:
            raise refused("conversation_not_found", f"Conversation with id '{id}' not found.", status=404)
        return found

    def response(self, id: str) -> StoredResponse:
        if (found := self.responses.get(id)) is None:
            raise refused("response_not_found", f"Response with id '{id}' not found.", status=404)
        return found

    def extend(self, history: History, items: list[WireItem]) -> History:
        self.items.update((item.wire["id"], item.wire) for item in items)
        return History(history, tuple(items))

    def note_output(self, output: list[Json]) -> None:
        self._containers += [item["container_id"] for item in output if "container_id" in item]
        if output and output[0]["type"] == "reasoning":
            reasoning, *rest = (item.get("id", "") for item in output)
            self.item_after_reasoning[reasoning] = rest[0] if rest else None
            self.reasoning_before_item.update((id, reasoning) for id in rest if id)

    def seal(self) -> str:
        """An opaque token that only this emulator accepts back."""
        nonce = secrets.token_hex(8)
        return nonce + self.sign(nonce)

    def sealed_here(self, token: object) -> bool:
        return isinstance(token, str) and token[16:] == self.sign(token[:16])

    def sign(self, text: str) -> str:
        digest = hmac.digest(self._secret, text.encode(errors="surrogatepass"), "sha256")
        return base64.urlsafe_b64encode(digest).decode()
