"""What HTTP says about whether a call reached its tool. The `mcp` client's errors do not tell."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import httpx2

_GAVE_UP_WAITING = (408, 424, 499)
"""A gateway may say so of a request that it has passed on."""


@dataclass(slots=True)
class Delivery:
    """Over stdio it stays as it is made."""

    status: int | None = None
    was_taken: bool = False
    is_answer: bool = True
    """If not, an error is the client's or a gateway's, and is not the server's word on the call."""

    @property
    def was_turned_away(self) -> bool:
        status = self.status or 0
        return 400 <= status < 500 and status not in _GAVE_UP_WAITING and not self.was_taken

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The transport sends each request in its caller's context."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Delivery | None] = ContextVar("delivery", default=None)


def note_response(response: httpx2.Response) -> None:
    if (delivery := _current.get()) and response.request.method == "POST":
        kind = response.headers.get("content-type", "").lower()
        delivery.status = response.status_code
        delivery.was_taken |= response.is_success
        delivery.is_answer = response.status_code == 200 and kind.startswith(
            ("application/json", "text/event-stream")
        )
