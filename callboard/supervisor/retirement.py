"""Which conversations keep a release that retires alive."""

from collections.abc import Collection

from callboard.supervisor.dispatch import Dispatcher
from callboard.supervisor.routing.job_tree import JobTree
from callboard.supervisor.storage.cached_conversation import CachedConversation
from callboard.supervisor.storage.eviction import WAITING_SECONDS

_NAMED = 5
_PATIENCE_SECONDS = 60
"""For so long a short pause, as before a retry, counts as work. A workflow may poll for good."""


class Retirement:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._since: dict[str, float] = {}

    def review(
        self, conversations: Collection[CachedConversation], now: float
    ) -> dict[str, tuple[int, tuple[str, ...]]]:
        """Gives each one's open work. One that has none and is `ending` gets no more from this shard."""
        membership, open_work = self._dispatcher.membership, {}
        self._since = {release: self._since.get(release, now) for release in membership.retiring}
        for release, since in self._since.items():
            soon = now + WAITING_SECONDS if now < since + _PATIENCE_SECONDS else 0
            states = (cached.state for cached in conversations)
            if ids := [one.id for one in states if any(_keeps(tree, release, soon) for tree in one.trees)]:
                open_work[release] = (len(ids), tuple(ids[:_NAMED]))
            elif release in membership.ending:
                self._dispatcher.end(release)
        return open_work


def _keeps(tree: JobTree, release: str, soon: float) -> bool:
    return tree.release == release and (tree.is_active or bool(tree.due and tree.due[0][0] <= soon))
