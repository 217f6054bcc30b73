"""The one queue for work that must wait its turn. Live work goes first, and the other ranks take turns."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from callboard.messages.steps import Rank

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._ranks: OrderedDict[Rank, OrderedDict[Hashable, T]] = OrderedDict()
        """Those with work, the one whose turn it is first."""

    def __len__(self) -> int:
        return sum(map(len, self._ranks.values()))

    def __iter__(self) -> Iterator[T]:
        return (item for items in self._ranks.values() for item in items.values())

    def count(self, rank: Rank) -> int:
        return len(self._ranks.get(rank, ()))

    def put(self, rank: Rank, key: Hashable, item: T) -> None:
        """A key that already waits keeps its place."""
        self._ranks.setdefault(rank, OrderedDict())[key] = item

    def _next_rank(self) -> Rank:
        return "live" if "live" in self._ranks else next(iter(self._ranks))

    def first(self) -> T:
        return next(iter(self._ranks[self._next_rank()].values()))

    def take(self) -> T:
        items = self._ranks.pop(rank := self._next_rank())
        _, item = items.popitem(last=False)
        if items:
            self._ranks[rank] = items
        return item

    def remove(self, key: Hashable) -> None:
        for rank, items in list(self._ranks.items()):
            items.pop(key, None)
            if not items:
                del self._ranks[rank]
