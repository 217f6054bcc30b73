"""Tenants' quotas, as one shard knows them.

Every shard knows who has one. One shard counts for each tenant, and gives out a slot for each model call.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date

from callboard.journal.base import Journal
from callboard.messages.errors import CallboardError, StoreError, TurnFailed
from callboard.messages.quotas import Quota, quota_spent
from callboard.messages.slot_frames import AcquireSlot
from callboard.messages.usage import rounded
from callboard.supervisor.storage.cache import ConversationCache

_RELOAD_SECONDS = 30
"""A caller that has stored a quota may die before it has told every shard."""
_IN_USE_SECONDS = 5
_READINGS_IN_DOUBT = 10
"""A cost that stays unsaved so long is held up by a guardrail or a hook, so the store's sum lacks it."""


@dataclass(slots=True)
class Account:
    tenant: str
    on_change: Callable[[], None]
    quota: Quota = field(default_factory=Quota)
    is_known: bool = False
    """Calls wait while the store is being read."""
    doubts: int = 0
    """How often it has ceased to be known. A reading that began before the last of those is not enough."""
    since: date | None = None
    """The first day that `spent` covers."""
    spent: float = 0.0
    """At least: the store's sum and the shard's own count may each lack calls that the other has."""
    unsaved: dict[str, float] = field(default_factory=dict)
    """For each slot whose call has ended, its cost, until the replica says that the store has it."""
    readings: int = 0
    """Of the store, since `unsaved` last changed."""
    saved: float = 0.0
    """The sum of all that has left `unsaved`."""
    otherwise_stored: float = 0.0
    """The store's last sum, less what `saved` was when that reading began."""
    dearest: float = 0.0
    under_way: dict[str, float] = field(default_factory=dict)
    """For each slot, what its call may cost."""
    maybe_counted: set[str] = field(default_factory=set)
    """Of those slots: the store's sum may have brought their cost into `spent` ahead of their release."""
    used_at: float = 0.0

    def refusal(self, request: AcquireSlot) -> CallboardError | None:
        if not self.is_known or self.quota.cost is None:
            return None
        if (self.spent if self.readings < _READINGS_IN_DOUBT else self.spent_at_most) >= self.quota.cost:
            return quota_spent(self.tenant, self.quota)
        if request.may_cost is None:
            return TurnFailed(
                f"The quota of tenant {self.tenant!r} cannot hold, because the price of the model or its "
                "fallback is unknown. Give it with Model(price=Price(input=..., output=...)), or for a "
                "remote agent with Remote(cost_per_message=...)."
            )
        return None

    @property
    def has_room(self) -> bool:
        """Only while the calls under way cannot reach the limit, so that one at most passes it."""
        cost, concurrent = self.quota.cost, self.quota.concurrent
        if not self.is_known or (concurrent and len(self.under_way) >= concurrent):
            return False
        held_back = sum(max(one, self.dearest) for one in self.under_way.values())
        return cost is None or self.spent_at_most + held_back < cost

    @property
    def spent_at_most(self) -> float:
        """A call may count twice, until a reading begins after it was saved."""
        return max(self.spent, rounded(self.otherwise_stored + self.saved + sum(self.unsaved.values())))

    @property
    def is_certain(self) -> bool:
        return self.is_known and self.spent_at_most == self.spent

    def hold(self, request: AcquireSlot) -> None:
        if request.held and request.slot not in self.under_way:
            self.maybe_counted.add(request.slot)
        self.under_way[request.slot] = request.may_cost or 0

    def drop(self, slot: str, cost: float) -> None:
        self.under_way.pop(slot, None)
        if cost or slot in self.unsaved:
            self.readings = 0
        self.saved += self.unsaved.pop(slot, 0)
        if cost:
            self.unsaved[slot], self.dearest = cost, max(self.dearest, cost)
            if slot not in self.maybe_counted:
                self.spent = rounded(self.spent + cost)
        self.maybe_counted.discard(slot)


class Quotas:
    def __init__(self, cache: ConversationCache, clock: Callable[[], float]) -> None:
        self._cache, self._clock = cache, clock
        self._tenants: set[str] | None = None
        """Those with a quota. None until the store has been read."""
        self._loaded_at = 0.0
        self._changes = 0
        self._accounts: dict[str, Account] = {}

    def applies_to(self, tenant: str | None) -> bool:
        return tenant is not None and (self._tenants is None or tenant in self._tenants)

    def open(self, tenant: str, on_change: Callable[[], None]) -> Account:
        account = self._accounts[tenant] = Account(tenant, on_change)
        self._cache.spawn(self._read_quietly(account))
        return account

    def close(self, account: Account) -> None:
        del self._accounts[account.tenant]

    def use(self, account: Account, *, is_stale: bool = False) -> None:
        """After a pause the store may have more, such as a new period or another caller's quota."""
        now = self._clock()
        is_old = now > account.used_at + _IN_USE_SECONDS or account.since != account.quota.first_day(now)
        account.used_at = now
        if is_stale or (is_old and account.is_known):
            account.is_known, account.doubts = False, account.doubts + 1
            self._cache.spawn(self._read_quietly(account))

    async def load(self) -> None:
        changes = self._changes
        tenants = set(await self._cache.read(Journal.quotas, is_quick=True))
        self._tenants = tenants if changes == self._changes else tenants | (self._tenants or set())
        self._loaded_at = self._clock()

    async def reload(self, tenant: str) -> None:
        has_one = bool(await self._cache.read(Journal.quotas, tenant, is_quick=True))
        self._changes += 1
        if self._tenants is not None:
            (self._tenants.add if has_one else self._tenants.discard)(tenant)
        else:
            await self.load()
        if account := self._accounts.get(tenant):
            await self._read([account])

    async def refresh(self, *, is_shared: bool) -> None:
        """The store also has the calls that were cut short, whose cost no replica has reported."""
        now = self._clock()
        if self._tenants is None or (is_shared and now > self._loaded_at + _RELOAD_SECONDS):
            await self.load()
        accounts, lately = self._accounts.values(), now - _IN_USE_SECONDS
        await self._read([one for one in accounts if not one.is_certain or one.used_at > lately])

    def reset(self) -> None:
        self._tenants = None

    async def _read_quietly(self, account: Account) -> None:
        with suppress(StoreError):  # The next refresh tries again.
            await self._read([account])

    async def _read(self, accounts: list[Account]) -> None:
        if not accounts:
            return
        now, tenants = self._clock(), [one.tenant for one in accounts]
        before = [(one.saved, one.doubts) for one in accounts]
        stored = {
            one.tenant: one for one in await self._cache.read(Journal.quota_uses, now, tenants, is_quick=True)
        }
        for account, (saved_before, doubts) in zip(accounts, before, strict=True):
            use = stored.get(account.tenant)
            account.quota, in_store = (use.quota, use.spent) if use else (Quota(), 0)
            since = account.quota.first_day(now)
            # The store lacks the calls whose step is on its way, so within a period the sum never falls.
            known = account.spent if account.since == since else 0
            account.since, account.spent = since, max(known, in_store)
            if in_store > known:
                account.maybe_counted.update(account.under_way)
            if doubts == account.doubts:
                account.is_known, account.otherwise_stored = True, in_store - saved_before
                account.readings += saved_before == account.saved
            account.on_change()
