"""Adds each model call to the store's totals, in the commit that records it, and holds batches to theirs."""

from collections.abc import Iterable, Mapping

from callboard.journal import records as r
from callboard.journal.base import Journal
from callboard.journal.writes import SetupRow, SpendingRow
from callboard.messages.releases import name_of_release
from callboard.messages.requests import GetSpending
from callboard.messages.steps import Step
from callboard.messages.usage import Usage, rounded
from callboard.supervisor.routing.state import State
from callboard.supervisor.storage.cache import ConversationCache
from callboard.supervisor.storage.cached_conversation import CachedConversation
from callboard.team.chart import Chart

IDLE_BATCHES = 1_000
"""The totals of so many are kept. An older one's is read again once it runs, as after a restart."""


class Ledger:
    def __init__(self, cache: ConversationCache) -> None:
        self._cache = cache
        self._batches: dict[tuple[str, str], float] = {}
        """The least that each batch with a `max_cost` has cost, by tenant and name. Other shards' part lags.

        It is kept while no item runs, since an item's timer may yet start a turn. The oldest is first.
        """
        self._active: set[tuple[str, str]] = set()
        """Those that have spent since the last refresh, which a short turn may not live to see."""

    def before_step(self, cached: CachedConversation, step: Step, now: float) -> None:
        state = cached.state
        for digest, data in (step.setups or {}).items():
            self._cache.write(SetupRow(digest, data))
        if step.spent:
            self._add(state, step.job, step.spent, now)
        batch = state.batch
        if batch and batch.max_cost and not state.is_batch_spent and self._total(state) >= batch.max_cost:
            self._cache.record(cached, r.BatchSpent())

    def cut_short(
        self, cached: CachedConversation, job: str, spent: dict[str, Usage], chart: Chart, *, is_lost: bool
    ) -> None:
        """A call that is lost with its replica is made again under the same permit, and counts only then."""
        agent = cached.state.open_job(job).agent
        model = next((one.model for one in chart.agents if one.name == agent), "")
        last = next(reversed(spent), model)
        spent = {
            name: usage.model_copy(update={"model_calls": int(name == last and not is_lost)})
            for name, usage in (spent or {model: Usage()}).items()
        }
        if (usage := sum(spent.values(), Usage())) != Usage():
            self._add(cached.state, job, spent, cached.state.now)
            self._cache.record(cached, r.Charged(job=job, usage=usage))

    def _add(self, state: State, job: str, by_model: Mapping[str, Usage], now: float) -> None:
        agent, tree = state.open_job(job).agent, state.tree_of(state.open_job(job))
        batch, release = state.batch_of(tree), name_of_release(tree.release)
        whose = (batch.name if batch else "", state.owner or "", state.tenant or "", release)
        for model, usage in by_model.items():
            self._cache.write(SpendingRow(now, agent, model, usage, *whose))
            if batch and batch.max_cost:
                self._batches[_batch_of(state)] = rounded(self._total(state) + (usage.cost or 0))
                self._active.add(_batch_of(state))

    def _total(self, state: State) -> float:
        assert state.batch
        return max(self._batches.get(_batch_of(state), 0), state.batch.spent)

    async def refresh(self, running: Iterable[CachedConversation]) -> None:
        """Learn what other shards, and earlier runs, have spent on the batches that run here."""
        keys, self._active = self._active, set()
        keys |= {_batch_of(one.state) for one in running if one.state.batch and one.state.batch.max_cost}
        for key in keys:
            wanted = GetSpending(tenant=key[0], batch=key[1])
            (stored,) = await self._cache.read(Journal.spending, wanted, is_quick=True)
            self._batches[key] = max(self._batches.pop(key, 0), stored.known_cost)
        idle = [key for key in self._batches if key not in keys and key not in self._active]
        for key in idle[:-IDLE_BATCHES]:
            del self._batches[key]

    def reset(self) -> None:
        self._batches.clear()


def _batch_of(state: State) -> tuple[str, str]:
    assert state.batch
    return state.tenant or "", state.batch.name
