"""Counts the event streams that stay open for good. A rate does not bound those."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from callboard.server.errors import HttpRefusal
from callboard.server.requester import Requester

_FOR_EACH_TOKEN = 10_000


class StreamLimit:
    def __init__(self, for_each_address: int) -> None:
        self._for_each_address = for_each_address
        self._open = Counter[Hashable]()

    @contextmanager
    def admitting(self, requester: Requester, address: str) -> Iterator[None]:
        limits = {(requester, address): self._for_each_address, requester: _FOR_EACH_TOKEN}
        for caller, limit in limits.items():
            if self._open[caller] >= limit:
                message = f"Too many streams with follow=true are open: the limit is {limit:,}. Close one."
                raise HttpRefusal(429, "RateLimitExceeded", message)
        self._open.update(limits.keys())
        try:
            yield
        finally:
            for caller in limits:
                self._open[caller] -= 1
                if not self._open[caller]:
                    del self._open[caller]
