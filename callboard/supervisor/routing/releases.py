"""Which release a conversation's work runs under. Each job tree keeps to the one that it began with."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from callboard.journal import records as r
from callboard.supervisor.routing.job_tree import JobTree
from callboard.team.chart import Chart


class Releases(NamedTuple):
    charts: Mapping[str, Chart]
    """Of those that have not ended."""
    newest: str
    """For this conversation, which may be in a trial."""

    def standing_for(self, release: str) -> str:
        return release if release in self.charts else self.newest

    def chart(self, release: str | None = None) -> Chart:
        return self.charts[self.newest if release is None else self.standing_for(release)]

    def take_over(self, tree: JobTree) -> Iterator[r.Record]:
        """Work whose release has ended goes on under the newest."""
        if tree.release not in self.charts:
            yield r.Released(release=self.newest, tree=tree.id)
