"""How far one shard's commits have come, and which of them the store has lost, as in a failover.

A position numbers a commit. None is used twice within a run, so whoever was told something at a position
can later learn whether that is still true.
"""

_BITS_FOR_ONE_LIFE = 40
NOTHING = -1
"""What a store has of a shard that it does not know."""


class Positions:
    def __init__(self) -> None:
        self.stored: int | None = None
        """The newest that the store is known to have. None for a store that cannot lose commits."""
        self.acknowledged: int | None = None
        """The newest that the store has ever said it had. Whatever the shard says rests on no later one."""
        self.newest = NOTHING
        """The newest that was given to a commit, whatever became of it."""
        self.has_lost = False
        """Set from when a loss is found until the shard has dropped all that it remembered."""
        self._gaps: tuple[range, ...] = ()

    def advance(self, attempt: int) -> int:
        """Each incarnation begins above all that the ones before it can have used."""
        self.newest = max(self.newest + 1, attempt << _BITS_FOR_ONE_LIFE)
        return self.newest

    def acknowledge(self) -> None:
        self.stored = self.acknowledged = self.newest

    def found(self, stored: int) -> None:
        """The store has nothing past this position."""
        self._gaps += (range(stored + 1, self.newest + 1),)
        self.has_lost |= self.stored is not None and stored < self.stored
        self.stored = stored

    def lost_up_to(self, seen: int | None) -> range | None:
        """The lost positions that end with `seen`, if that one is lost."""
        starts = [gap.start for gap in self._gaps if seen is not None and seen in gap]
        return range(min(starts), seen + 1) if starts and seen is not None else None
