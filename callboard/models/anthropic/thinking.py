"""Thinking is valid only after the very system prompt, tools and messages that it was made after.

So each block is kept with a digest of those, and is left out once they have changed.
"""

import hashlib
import re

from callboard.models.request import ModelRequest
from callboard.models.transport.encoding import Json, JsonBody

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


def marked(items: list[Json], body: Json) -> list[Json]:
    """The blocks of the response to `body`, for the journal."""
    if not any(item["type"] in KINDS for item in items):
        return items
    prefix = Prefix(body)
    for message in body["messages"]:
        prefix.add(message)
    return [item | {_MADE_AFTER: prefix.digest} if item["type"] in KINDS else item for item in items]


def keep_valid(body: Json, request: ModelRequest) -> None:
    """Take the digests out of a body's messages, and with them the thinking that would be refused."""
    messages, name = body["messages"], request.model.name.lower()
    is_bound = request.vendor.binds_thinking or ("claude" in name and not _UNBOUND_MODELS.search(name))
    thinks = [any(_MADE_AFTER in block for block in message["content"]) for message in messages]
    prefix = Prefix(body) if is_bound and any(thinks) else None
    for message, has_thinking in zip(messages, thinks, strict=True):
        if has_thinking:
            message["content"] = [
                {name: value for name, value in block.items() if name != _MADE_AFTER}
                for block in message["content"]
                if not prefix or block.get(_MADE_AFTER) in (None, prefix.digest)
            ]
        if prefix:
            prefix.add(message)
