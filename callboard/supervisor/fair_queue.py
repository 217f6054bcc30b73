"""The one queue for work that must wait its turn.

Live work goes first, and the other ranks take turns. Within a rank, groups such as tenants take turns.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from callboard.messages.steps import Rank

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._ranks: OrderedDict[Rank, OrderedDict[Hashable, OrderedDict[Hashable, T]]] = OrderedDict()
        """By rank, group and key. Each has only those with work, the one whose turn it is first."""
        self._places: dict[Hashable, tuple[Rank, Hashable]] = {}
        self._counts: Counter[Rank] = Counter()
        self._last_served: dict[Rank, Hashable] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[T]:
        return (self._ranks[rank][group][key] for key, (rank, group) in self._places.items())

    def count(self, rank: Rank) -> int:
        return self._counts[rank]

    def put(self, rank: Rank, key: Hashable, item: T, group: Hashable = None) -> None:
        """A key that already waits keeps its place."""
        if key not in self._places:
            self._places[key] = (rank, group)
            self._counts[rank] += 1
        rank, group = self._places[key]
        groups = self._ranks.setdefault(rank, OrderedDict())
        if group not in groups:
            groups[group] = OrderedDict()
            if (last := self._last_served.get(rank)) in groups:  # It has had its turn in this round.
                groups.move_to_end(last)
        groups[group][key] = item

    def _next(self) -> tuple[Rank, Hashable, Hashable, T]:
        rank = "live" if "live" in self._ranks else next(iter(self._ranks))
        group, items = next(iter(self._ranks[rank].items()))
        return rank, group, *next(iter(items.items()))

    def first(self) -> T:
        return self._next()[-1]

    def take(self) -> T:
        rank, group, key, item = self._next()
        self._ranks.move_to_end(rank)
        self._ranks[rank].move_to_end(group)
        self._last_served[rank] = group
        self.remove(key)
        return item

    def remove(self, key: Hashable) -> T | None:
        if key not in self._places:
            return None
        rank, group = self._places.pop(key)
        self._counts[rank] -= 1
        item = self._ranks[rank][group].pop(key)
        if not self._ranks[rank][group]:
            del self._ranks[rank][group]
        if not self._ranks[rank]:
            del self._ranks[rank]
        return item
