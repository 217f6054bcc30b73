"""What the emulator records. Doubled or lost history gets HTTP 200, so tests assert on these instead."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from callboard.team.model import Api

Kind = Literal["user", "assistant", "system", "call", "result", "reasoning", "hosted"]


@dataclass(frozen=True, slots=True)
class Seen:
    """One thing that the model saw, in a form that is the same for every API and state mode."""

    kind: Kind
    text: str = ""
    """A message's text, a call's arguments, a tool's output or a summary of reasoning."""
    name: str | None = None
    """The tool of a call or a result, or the item type of a hosted call."""
    call_id: str | None = field(default=None, compare=False)
    attachments: tuple[str, ...] = ()
    """The URL (`data:` included) or file id of each image and file."""
    citations: tuple[str, ...] = ()
    """The file id or URL of each annotation."""

    def __repr__(self) -> str:
        # Failed comparisons print long tuples of these, so empty fields are left out.
        extras = {"name": self.name, "attachments": self.attachments, "citations": self.citations}
        shown = "".join(f", {key}={value!r}" for key, value in extras.items() if value)
        return f"Seen({self.kind!r}, {self.text!r}{shown})"


@dataclass(eq=False)
class Request:
    """One request for a model's response."""

    agent: str | None
    api: Api
    model: str = ""
    instructions: str = ""
    tools: tuple[str, ...] = ()
    """The names of the functions on offer, and the types of the hosted tools."""
    seen: tuple[Seen, ...] = ()
    """All that the model saw besides its instructions, including history that the server held."""
    body: dict[str, Any] = field(default_factory=dict, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    path: str = field(default="", repr=False)
    """With the query string."""
    size: int = 0
    """Of the body, in bytes."""
    aborted: bool = False
    """The client hung up before the end."""

    @property
    def last(self) -> Seen:
        return self.seen[-1]

    def texts(self, *kinds: Kind) -> list[str]:
        """The text of everything seen of these kinds, or of every kind if none is given."""
        return [seen.text for seen in self.seen if not kinds or seen.kind in kinds]

    @property
    def results(self) -> tuple[Seen, ...]:
        """The results of the newest calls, if the request ends on them."""
        newest_first = takewhile(lambda seen: seen.kind == "result", reversed(self.seen))
        return tuple(newest_first)[::-1]


@dataclass(frozen=True, slots=True)
class Refusal:
    """A request that a real server would have refused too."""

    rule: str
    status: int
    error: Mapping[str, Any]
    """As on the wire: `message`, `type`, `param` and `code`."""
    request: Request | None = field(default=None, repr=False)
    """None unless it was a request for a model's response."""
