"""Thinking is valid only after the very system prompt, tools and messages that it was made after.

So each block is kept with a digest of those, and is left out once they have changed.
"""

import copy
import hashlib
import re

from callboard.models.request import ModelRequest
from callboard.models.transport.encoding import Json, JsonBody, Written

KINDS = ("thinking", "redacted_thinking")

_MADE_AFTER = "made_after"
_UNBOUND_MODELS = re.compile(r"claude-(3|4|[a-z]+-4|[a-z]+-5(?![-.]\d\b))")
"""Those before version 5.1 take their thinking back after any prompt."""
_SAMPLE = 4_096


class Prefix:
    """The digest of a request so far. The marks for the cache are no part of it."""

    def __init__(self, body: Json) -> None:
        self._hash = hashlib.sha256()
        self._add([*body.get("system", ()), *body.get("tools", ())])

    @classmethod
    def before_rest(cls, body: Json) -> "Prefix":
        """Up to the first message that has not settled."""
        first = body["messages"][0]
        return copy.deepcopy(first.prefix) if isinstance(first, Settled) else cls(body)

    def __deepcopy__(self, _: object) -> "Prefix":
        other = copy.copy(self)
        other._hash = self._hash.copy()
        return other

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:16]

    def add(self, message: Json) -> None:
        self._hash.update(message["role"].encode())
        self._add(message["content"])

    def _add(self, blocks: list[Json]) -> None:
        unmarked = [{name: one[name] for name in one if name != "cache_control"} for one in blocks]
        written = JsonBody.of({"": unmarked})
        self._hash.update(b"".join(written.pieces))
        for long in written.long_strings:  # An attachment is never edited, so a little tells it apart.
            self._hash.update(f"{len(long.text)} {long.text[-_SAMPLE:]}".encode(errors="replace"))


class Settled(Written):
    """The messages that are already written, with what the later ones need to know of them."""

    def __init__(self, prefix: Prefix) -> None:
        super().__init__()
        self.prefix = prefix
        self.count = 0
        self.opener: str | None = None

    def extend(self, messages: list[Json], is_bound: bool) -> None:
        for message in messages:
            _unmark(message, self.prefix if is_bound else None)
            self.prefix.add(message)
        self.add(messages)
        self.count, self.opener = self.count + len(messages), opener(messages, self.opener)


def opener(messages: list[Json], before: str | None) -> str | None:
    """The type of the block with which the model began the turn that is open, if it has."""
    for message in messages:
        kind = message["content"][0]["type"]
        if message["role"] == "assistant":
            before = before or kind
        elif kind != "tool_result":
            before = None
    return before


def marked(items: list[Json], body: Json) -> list[Json]:
    """The blocks of the response to `body`, for the journal."""
    if not any(item["type"] in KINDS for item in items):
        return items
    prefix = Prefix.before_rest(body)
    for message in body["messages"]:
        if not isinstance(message, Settled):
            prefix.add(message)
    return [item | {_MADE_AFTER: prefix.digest} if item["type"] in KINDS else item for item in items]


def is_bound(request: ModelRequest) -> bool:
    name = request.model.name.lower()
    return request.vendor.binds_thinking or ("claude" in name and not _UNBOUND_MODELS.search(name))


def keep_valid(messages: list[Json], body: Json, request: ModelRequest) -> None:
    """For the messages of the body that have not settled."""
    is_checked = is_bound(request) and any(
        _MADE_AFTER in block for one in messages for block in one["content"]
    )
    prefix = Prefix.before_rest(body) if is_checked else None
    for message in messages:
        _unmark(message, prefix)
        if prefix:
            prefix.add(message)


def _unmark(message: Json, prefix: Prefix | None) -> None:
    """Take the digests out, and with them the thinking that was made after another prefix."""
    if any(_MADE_AFTER in block for block in message["content"]):
        message["content"] = [
            {name: value for name, value in block.items() if name != _MADE_AFTER}
            for block in message["content"]
            if not prefix or block.get(_MADE_AFTER) in (None, prefix.digest)
        ]
