"""What a program can ask of a team and its store, wherever those are."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from contextlib import aclosing
from datetime import date, timedelta
from typing import Any, Literal, Unpack, overload

from callboard.messages import bounds
from callboard.messages.errors import (
    FailureCode,
    InvalidInput,
)
from callboard.messages.events import Event, Reply, Summary, Waiting
from callboard.messages.ownership import Ownership
from callboard.messages.quotas import Quota, QuotaUse, quota_endpoint
from callboard.messages.requests import (
    Browse,
    CountWaiting,
    ListQueues,
    ListQuotas,
    R,
    ReloadQuota,
    Request,
    SetQuota,
)
from callboard.messages.timings import Queue, Timing, TimingGroup, merged
from callboard.messages.usage import Grouping, Spending
from callboard.messages.waits import Approval, Pending
from callboard.runtime import inputs
from callboard.runtime.asking import Asker
from callboard.runtime.batches.batch import Batch, IfEdited, check_batch, check_items, outcomes
from callboard.runtime.batches.items import Item, Outcome
from callboard.runtime.conversation import Conversation, Resolving
from callboard.runtime.inputs import spending_query
from callboard.runtime.reading.feed import read_feed, watch_inbox
from callboard.runtime.reading.listing import (
    Moment,
    Standing,
    all_waiting,
    browse,
    find_pending,
    inbox_page,
    listing,
    narrowed,
    purge,
    purgeable,
)
from callboard.runtime.reading.timings import read_timings, timings_query
from callboard.runtime.reading.views import with_typed_output
from callboard.runtime.retries import Retried, retry_all
from callboard.team.chart import Chart
from callboard.team.team import Team


class Client(ABC):
    team: Team | None
    chart: Chart
    tenant: str | None = None
    """Set on what `for_tenant` gives."""

    @property
    @abstractmethod
    def _caller(self) -> Asker: ...

    @abstractmethod
    def for_tenant(self, tenant: str) -> "Client": ...

    @abstractmethod
    def _digest(self) -> Callable[[], str | None]:
        """Gives that of the team that answers now."""

    def _for(self, tenant: str) -> "Client":
        return self if tenant is inputs.ANYONE else self.for_tenant(tenant)

    def conversation(
        self, id: str | None = None, *, owner: str = inputs.ANYONE, tenant: str = inputs.ANYONE
    ) -> Conversation:
        """The conversation with this id, or a new one. It is stored with its first message.

        So are its `owner` and `tenant`. If it exists without them, each of its methods raises `NotFound`.
        """
        caller, whose = self._for(tenant)._caller, Ownership(inputs.owner(owner))
        return Conversation(inputs.conversation_id(id), caller, self.chart, self.team, whose)

    async def map(
        self,
        items: Iterable[str | Item] | AsyncIterable[str | Item],
        *,
        name: str,
        concurrency: int = 50,
        max_cost: float | None = None,
        if_edited: IfEdited = "refuse",
        tenant: str = inputs.ANYONE,
    ) -> AsyncGenerator[Outcome]:
        """Give each item a conversation of its own, and yield the outcomes as they come.

        With the same `name` again, finished items cost nothing, and open and failed ones go on.
        `max_cost` is in US dollars, over all runs of that name. At an answer from before the team was
        edited, `if_edited` decides: raise `Conflict`, `"keep"` the answer, or `"rerun"` the item.
        """
        check_items(items, Iterable, AsyncIterable)
        async with aclosing(
            outcomes(await self._for(tenant)._batch(name, concurrency, max_cost, if_edited), items)
        ) as ended:
            async for outcome in ended:
                yield outcome

    async def _batch(self, name: str, concurrency: int, max_cost: float | None, if_edited: IfEdited) -> Batch:
        check_batch(self.team, name, concurrency, max_cost, if_edited)
        return Batch(
            self._caller,
            self.conversation,
            self._digest(),
            name,
            concurrency,
            max_cost,
            if_edited,
            self.tenant,
        )

    async def conversations(
        self,
        *,
        status: Standing | None = None,
        before: float | None = None,
        limit: int | None = 100,
        owner: str = inputs.ANYONE,
        tenant: str = inputs.ANYONE,
        search: str | None = None,
        failed: bool = False,
        error: FailureCode | None = None,
        since: Moment | None = None,
    ) -> list[Summary]:
        """Newest first. For the next page, pass the last one's `updated_at` as `before`.

        `search` finds those that have all its words in their messages, their id or their owner's name.
        `failed` finds those whose newest turn has failed, and `error` those where it failed with this code.
        `since` leaves out those that have not changed from then on.
        """
        wanted = listing(status, before, limit, inputs.owner(owner), search)
        return await self._for(tenant)._browse(narrowed(wanted, failed, error, since))

    async def retry_failed(
        self,
        *,
        since: Moment | None = None,
        error: FailureCode | None = None,
        owner: str = inputs.ANYONE,
        tenant: str = inputs.ANYONE,
        dry_run: bool = False,
    ) -> list[Retried]:
        """Retry the newest turn of each conversation that `conversations(failed=True, ...)` finds.

        It returns once the new turns are stored. With `dry_run` it only says what it would do.
        """
        found = await self.conversations(
            failed=True, error=error, since=since, owner=owner, tenant=tenant, limit=None
        )
        return await retry_all(self._for(tenant)._caller, found, dry_run=dry_run)

    async def purge(
        self, *, owner: str = inputs.ANYONE, tenant: str = inputs.ANYONE, older_than: float | None = None
    ) -> int:
        """Delete the conversations of an owner or a tenant, or those unchanged for so many seconds.

        Gives their number. `older_than` spares those with open work.
        """
        wanted = purgeable(inputs.owner(owner), older_than, has_tenant=tenant is not inputs.ANYONE)
        return await purge(self._for(tenant)._caller, wanted)

    async def approvals(self, *, tenant: str = inputs.ANYONE) -> list[Approval]:
        """Every undecided approval, in all conversations, oldest conversation first."""
        summaries = await all_waiting(self._for(tenant)._caller, "approval")
        return [one for summary in summaries for one in summary.approvals]

    async def pending(self, *, tenant: str = inputs.ANYONE) -> list[Pending]:
        """Every call that waits for a result or for a person, in all conversations, oldest first."""
        summaries = await all_waiting(self._for(tenant)._caller, "answer")
        return sorted(
            (one for summary in summaries for one in summary.pending), key=lambda one: one.created_at
        )

    async def inbox(self, *, after: Summary | None = None, limit: int = 100) -> list[Summary]:
        """A page of the conversations that wait for staff, the longest unchanged first.

        For the next page, pass the last one as `after`.
        """
        return await self.ask(inbox_page(after, limit))

    async def waiting(self) -> Waiting:
        """How many approvals and pending calls are open."""
        return await self.ask(CountWaiting())

    @overload
    async def resolve(
        self, id: str, result: Any = None, *, wait: Literal[True] = True, **options: Unpack[Resolving]
    ) -> Reply: ...

    @overload
    async def resolve(
        self, id: str, result: Any = None, *, wait: Literal[False], **options: Unpack[Resolving]
    ) -> None: ...

    async def resolve(
        self, id: str, result: Any = None, *, wait: Any = True, **options: Unpack[Resolving]
    ) -> Reply | None:
        """`Conversation.resolve`, for a webhook that knows only the call's reference or id."""
        found = await find_pending(self._caller, inputs.resolution(id, result, **options).pending)
        chat = self.conversation(found.conversation)
        reply: Reply | None = await chat.resolve(found.id, result, wait=wait, **options)
        return reply

    async def watch_inbox(self) -> AsyncGenerator[Waiting]:
        """What `waiting` gives: now, and again whenever a conversation in which a call waits has changed."""
        async with aclosing(watch_inbox(self._caller)) as changes:
            async for counts in changes:
                yield counts

    async def events(self, after: str | None = None, *, follow: bool = True) -> AsyncGenerator[Event]:
        """The approvals, pending calls and ended turns of all conversations, and then those to come.

        Each has its `conversation`, and a `cursor`. Pass that as `after` to go on from there.
        """
        async with aclosing(read_feed(self._caller, after, follow=follow)) as events:
            async for event in events:
                yield with_typed_output(event, self.team, event.conversation or "")

    async def _browse(self, wanted: Browse) -> list[Summary]:
        return await browse(self._caller, wanted)

    async def usage(
        self,
        *,
        by: Iterable[Grouping] = ("day", "agent", "model"),
        since: date | str | None = None,
        until: date | str | None = None,
        batch: str | None = None,
        tenant: str = inputs.ANYONE,
    ) -> list[Spending]:
        """What the store's conversations have spent, deleted ones too. Days are in UTC, and both count."""
        return await self._for(tenant).ask(spending_query(by, since, until, batch))

    async def set_quota(self, tenant: str, quota: Quota | None) -> None:
        """Store a tenant's quota, or with None remove it. It is in force on every shard when this returns."""
        if not isinstance(quota, Quota | None):
            raise InvalidInput(f"A quota is Quota(cost=..., concurrent=...) or None, not {quota!r:.80}.")
        change = SetQuota(tenant=bounds.check_name("A tenant", tenant), quota=quota or Quota())
        # The shard that counts must know first, since the others send their waiting calls back to it.
        await self._caller.ask(quota_endpoint(tenant), change)
        await self._caller.ask_every_shard(ReloadQuota(tenant=tenant))

    async def quotas(self, *, tenant: str = inputs.ANYONE) -> list[QuotaUse]:
        """Each tenant that has a quota, with what it has spent in the present period."""
        return await self._for(tenant).ask(ListQuotas())

    async def ask(self, request: Request[R]) -> R:
        """Any of `callboard.requests` that is about the whole store, for what has no method."""
        return await self._caller.ask("", request)

    async def timings(
        self,
        *,
        since: Moment | None = timedelta(minutes=15),
        by: Iterable[TimingGroup] = ("agent", "name"),
        minutes: int | None = None,
    ) -> list[Timing]:
        """How long turns, model calls, tools and waits have taken, and how many have failed.

        The store has each minute of the last two days. With `minutes` they come in steps of so many.
        With `since=None` they are the totals of all time, which tell apart only agents and errors.
        """
        return await read_timings(self._caller, timings_query(since, by, minutes))

    async def queues(self) -> list[Queue]:
        """What waits now, for what and for whom, the longest wait first."""
        return merged(one for found in await self._caller.ask_every_shard(ListQueues()) for one in found)
