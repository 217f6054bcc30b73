"""A running team."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypedDict, Unpack, overload

from callboard.cluster.hosts import Host
from callboard.cluster.inline import InlineHost
from callboard.cluster.lifecycle.manager import ActorManager
from callboard.cluster.lifecycle.plan import Cluster, Plan, Supervision, agent_plans
from callboard.cluster.lifecycle.status import Status
from callboard.journal.store import Store
from callboard.journal.team_stores import find_existing, find_store
from callboard.messages import bounds
from callboard.messages.errors import (
    CallboardError,
    ClusterError,
    FailureCode,
    Forbidden,
    InvalidInput,
    TeamError,
)
from callboard.messages.events import Event, Reply, Summary, Waiting
from callboard.messages.ownership import Ownership
from callboard.messages.quotas import Quota, QuotaUse
from callboard.messages.releases import name_of_release, new_release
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
from callboard.runtime.asking import Asker, StoreAsker, TenantAsker
from callboard.runtime.batches.batch import Batch, IfEdited, check_batch, check_items, outcomes
from callboard.runtime.batches.items import Item, Outcome
from callboard.runtime.caller import Caller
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
from callboard.runtime.reading.timings import read_timings, timings_query, with_trial_figures
from callboard.runtime.reading.views import with_typed_output
from callboard.runtime.retries import Retried, retry_all
from callboard.supervisor.requests.stored import StoreAnswerer
from callboard.team.chart import Chart
from callboard.team.checks import check_count, listed
from callboard.team.digest import digest_of
from callboard.team.import_guard import refuse_to_run_on_import
from callboard.team.limits import Limits
from callboard.team.names import check_name
from callboard.team.team import Team, chart_of
from callboard.team.toolkit import check_toolkits

if TYPE_CHECKING:
    from callboard.cluster.on_ray.host import RayHost


class Options(TypedDict, total=False):
    address: str | None
    store: str | os.PathLike[str] | None
    shards: int
    supervision: Supervision | None
    pass_env: Iterable[str]
    ship: Iterable[str | os.PathLike[str]]
    take_over: bool


class _Manager(Protocol):
    """A manager, in this process or in a deployment."""

    async def ready(self) -> None: ...

    async def scale(self, agent: str, replicas: int) -> None: ...

    async def status(self) -> Status: ...


class _DefaultCount(int):
    """Told apart from the same number when that is given, which a redeploy does not replace with its own."""


class _DefaultList(tuple[Any, ...]):
    """Likewise."""


DEFAULT_SHARDS = _DefaultCount(1)
_NOTHING = _DefaultList()
_NOT_FOR_A_TENANT = "The actors serve all tenants, so that is not for one of them."


@dataclass(frozen=True)
class _Open:
    caller: Asker
    actors: tuple[Host, _Manager] | None = None
    """None if only a store is open."""
    is_confined: bool = False

    @property
    def manager(self) -> _Manager:
        if self.is_confined:
            raise Forbidden(_NOT_FOR_A_TENANT)
        if not self.actors:
            raise CallboardError("This runtime has only opened a store, so it has no actors.")
        return self.actors[1]

    async def manage(self, work: Callable[[_Manager], Coroutine[Any, Any, R]]) -> R:
        begun = work(self.manager)
        assert self.actors
        return await self.actors[0].run(begun)


class Runtime:
    """Runs a team inside `async with`. Turns that an earlier runtime left open in the store go on.

    Args:
        address: A Ray cluster to join, or `"inline"` to host the actors in this process.
            By default, an embedded Ray, or the Ray that this process has already started.
        store: A SQLite path or a `postgresql://` URL. By default a file under `.callboard/`.
        shards: How many supervisors share the conversations.
        pass_env: Environment variables that actors on other machines get from this process.
        ship: Files and folders that they get besides the team's Python code.
        take_over: Whether to stop a team that runs on the same PostgreSQL store. If not, opening raises.
    """

    tenant: str | None = None
    """Set on what `for_tenant` gives."""

    def __init__(
        self,
        team: Team,
        *,
        address: str | None = None,
        store: str | os.PathLike[str] | None = None,
        shards: int = DEFAULT_SHARDS,
        supervision: Supervision | None = None,
        pass_env: Iterable[str] = _NOTHING,
        ship: Iterable[str | os.PathLike[str]] = _NOTHING,
        take_over: bool = True,
    ) -> None:
        if not isinstance(team, Team):
            raise TeamError(f"A runtime runs a Team, not {team!r}.")
        check_count("Runtime: shards", shards, least=1)
        self.team: Team | None = team
        """None if the runtime is attached to a deployment."""
        self.chart: Chart = chart_of(team)
        self._address = address
        self._given_store = None if store is None else Store.locate(store, team.name).location
        self._project = Path.cwd() if store is None else None
        self._store: Store | None = None
        self._shards = None if shards is DEFAULT_SHARDS else shards
        self._supervision = supervision
        self._take_over = take_over
        self._pass_env = None if pass_env is _NOTHING else listed("Runtime: pass_env", pass_env)
        self._ship = None if ship is _NOTHING else listed("Runtime: ship", ship)
        self._state: _Open | None = None

    @staticmethod
    def attach(name: str, *, address: str | None = None) -> "Runtime":
        """A runtime for a deployed team, to use inside `async with`. Leaving it leaves the team running.

        By default the cluster is the one that this process has joined, or else the one on this machine.
        """
        return _Attached(name, address)

    @staticmethod
    def open_store(
        team: Team | None = None,
        store: str | os.PathLike[str] | None = None,
        *,
        write: bool = False,
        take_over: bool = False,
    ) -> "Runtime":
        """A runtime that only reads a team's store, to use inside `async with`. No actor starts.

        It disturbs no team that runs. With `write` it can also put files, delete and purge, and is refused
        while a team runs. `take_over` is like that, but stops a team that runs on PostgreSQL.
        """
        return _Stored(team, store, write, take_over)

    async def deploy(self, *, release: str | None = None, traffic: float | None = None) -> str:
        """In place of `async with`: leave the team running on the cluster, and return once it serves.

        It starts beside an earlier release of the same name, whose open turns finish where they are. That
        one's store stays, and so does each other setting that this runtime was not given.

        Args:
            release: Its name, which this gives back. By default the time, in UTC.
            traffic: For a trial: the percentage of the conversations that it takes.
        """
        from callboard.cluster.deploy import deployment, succession

        refuse_to_run_on_import()
        if not self.team:
            raise CallboardError("An attached runtime has no team to deploy.")
        if traffic is not None and not (type(traffic) in (int, float) and 0 <= traffic <= 100):
            raise InvalidInput(f"traffic is a percentage from 0 to 100, not {traffic!r:.80}.")
        id = new_release(release)
        given = succession.Settings(
            self._given_store, self._shards, self._supervision, self._pass_env, self._ship
        )
        self.chart = await deployment.deploy(
            self.team, _on_cluster(self._address, self._pass_env or ()), given, id, traffic
        )
        return name_of_release(id)

    async def promote(self) -> str:
        """In an attached runtime: give all new turns to the release on trial. Gives its name."""
        raise self._not_deployed()

    async def rollback(self) -> str:
        """In an attached runtime: end the trial, or else return to the release before.

        Gives the name of the release that serves then.
        """
        raise self._not_deployed()

    def _not_deployed(self) -> CallboardError:
        if self.tenant:
            return Forbidden(_NOT_FOR_A_TENANT)
        return CallboardError("Only a deployed team has releases. Use Runtime.attach(name).")

    @staticmethod
    async def down(name: str, *, address: str | None = None) -> None:
        """Drain a deployed team and remove its actors. Its store stays."""
        from callboard.cluster.deploy import deployment

        check_name("A team", name)
        await _on_cluster(address).open()
        await deployment.take_down(name)

    async def __aenter__(self) -> Self:
        if self._state:
            raise CallboardError("This runtime is already open.")
        async with AsyncExitStack() as exits:
            self._state = await self._start(exits)
            self._exits = exits.pop_all()
        return self

    async def _start(self, exits: AsyncExitStack) -> _Open:
        refuse_to_run_on_import()
        store = await self._claimed_store()
        if not (self._take_over or store.is_file):
            self._store = await asyncio.to_thread(store.if_unused)
        exits.enter_context(store.owned())
        host = self._host()
        manager = ActorManager(host, await self._plan(host))
        exits.push_async_callback(lambda: host.run(manager.stop()))
        caller = Caller(await host.run(manager.start()), lambda shard: host.run(manager.check_shard(shard)))
        exits.push_async_callback(caller.close)
        return _Open(caller, (host, manager))

    async def _claimed_store(self) -> Store:
        assert self.team
        if not self._store:
            find = partial(find_store, self.team, self._given_store, claim=True, project=self._project)
            self._store = await asyncio.to_thread(find) if "://" in (self._given_store or "") else find()
        return self._store

    async def _plan(self, host: Host) -> Plan:
        """Opens the host. What can be checked before any actor starts is checked here."""
        assert self.team
        agents, store = agent_plans(self.team, host.ship), await self._claimed_store()
        toolkits = [kit for agent in self.team.agents.values() for kit in agent.toolkits]
        # On a cluster, each replica checks its own node. A replay runs no command.
        if toolkits and self._address in (None, "inline") and self.team._playback is None:
            await asyncio.to_thread(check_toolkits, toolkits)
        await host.open()
        if isinstance(host, Cluster):
            await host.prepare(agents, self._ship or ())
        supervision = self._supervision or Supervision()
        return Plan(self.chart, agents, store, self._shards or 1, supervision, host.environment())

    def _host(self) -> Host:
        if self._address == "inline":
            return InlineHost()
        from callboard.cluster.on_ray.host import RayHost  # Importing Ray takes a second.

        return RayHost(self._address, self._pass_env or ())

    async def __aexit__(self, *_: object) -> None:
        self._state = None
        await self._exits.aclose()

    @property
    def _open(self) -> _Open:
        if not self._state:
            raise CallboardError(
                "This runtime is not open. Use it as `async with Runtime(team) as runtime:`."
            )
        return self._state

    def for_tenant(self, tenant: str) -> "Runtime":
        """This runtime, as far as it concerns one tenant. It needs no opening or closing of its own."""
        return _Confined(self, bounds.check_name("A tenant", tenant))

    def _for(self, tenant: str) -> "Runtime":
        return self if tenant is inputs.ANYONE else self.for_tenant(tenant)

    def conversation(
        self, id: str | None = None, *, owner: str = inputs.ANYONE, tenant: str = inputs.ANYONE
    ) -> Conversation:
        """The conversation with this id, or a new one. It is stored with its first message.

        So are its `owner` and `tenant`. If it exists without them, each of its methods raises `NotFound`.
        """
        caller, whose = self._for(tenant)._open.caller, Ownership(inputs.owner(owner))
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
            self._open.caller,
            self.conversation,
            self._digest(),
            name,
            concurrency,
            max_cost,
            if_edited,
            self.tenant,
        )

    def _digest(self) -> Callable[[], str | None]:
        """Gives that of the team that answers now."""
        assert self.team
        digest = digest_of(self.team)
        return lambda: digest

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
        return await retry_all(self._for(tenant)._open.caller, found, dry_run=dry_run)

    async def purge(
        self, *, owner: str = inputs.ANYONE, tenant: str = inputs.ANYONE, older_than: float | None = None
    ) -> int:
        """Delete the conversations of an owner or a tenant, or those unchanged for so many seconds.

        Gives their number. `older_than` spares those with open work.
        """
        wanted = purgeable(inputs.owner(owner), older_than, has_tenant=tenant is not inputs.ANYONE)
        return await purge(self._for(tenant)._open.caller, wanted)

    async def approvals(self, *, tenant: str = inputs.ANYONE) -> list[Approval]:
        """Every undecided approval, in all conversations, oldest conversation first."""
        summaries = await all_waiting(self._for(tenant)._open.caller, "approval")
        return [one for summary in summaries for one in summary.approvals]

    async def pending(self, *, tenant: str = inputs.ANYONE) -> list[Pending]:
        """Every call that waits for a result or for a person, in all conversations, oldest first."""
        summaries = await all_waiting(self._for(tenant)._open.caller, "answer")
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
        found = await find_pending(self._open.caller, inputs.resolution(id, result, **options).pending)
        chat = self.conversation(found.conversation)
        reply: Reply | None = await chat.resolve(found.id, result, wait=wait, **options)
        return reply

    async def watch_inbox(self) -> AsyncGenerator[Waiting]:
        """What `waiting` gives: now, and again whenever a conversation in which a call waits has changed."""
        async with aclosing(watch_inbox(self._open.caller)) as changes:
            async for counts in changes:
                yield counts

    async def events(self, after: str | None = None, *, follow: bool = True) -> AsyncGenerator[Event]:
        """The approvals, pending calls and ended turns of all conversations, and then those to come.

        Each has its `conversation`, and a `cursor`. Pass that as `after` to go on from there.
        """
        async with aclosing(read_feed(self._open.caller, after, follow=follow)) as events:
            async for event in events:
                yield with_typed_output(event, self.team, event.conversation or "")

    async def _browse(self, wanted: Browse) -> list[Summary]:
        return await browse(self._open.caller, wanted)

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
        await self.ask(SetQuota(tenant=bounds.check_name("A tenant", tenant), quota=quota or Quota()))
        await self._open.caller.ask_every_shard(ReloadQuota(tenant=tenant))

    async def quotas(self, *, tenant: str = inputs.ANYONE) -> list[QuotaUse]:
        """Each tenant that has a quota, with what it has spent in the present period."""
        return await self._for(tenant).ask(ListQuotas())

    async def ask(self, request: Request[R]) -> R:
        """Any of `callboard.requests` that is about the whole store, for what has no method."""
        return await self._open.caller.ask("", request)

    async def ready(self) -> None:
        """Wait until every agent serves. No turn needs this: agents that a turn waits for start first."""
        await self._open.manage(lambda manager: manager.ready())

    async def scale(self, agent: str, n: int) -> None:
        """Returns once the new replicas serve, or the surplus ones have finished their jobs."""
        if isinstance(n, bool) or not isinstance(n, int) or n < 0:
            raise InvalidInput(f"The number of replicas must be a whole number, 0 or more, not {n!r}.")
        await self._open.manage(lambda manager: manager.scale(agent, n))

    async def status(self) -> Status:
        status = await self._open.manage(lambda manager: manager.status())
        status = await with_trial_figures(self._open.caller, status)
        return status.model_copy(update={"store": self._store.label}) if self._store else status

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
        return await read_timings(self._open.caller, timings_query(since, by, minutes))

    async def queues(self) -> list[Queue]:
        """What waits now, for what and for whom, the longest wait first."""
        return merged(one for found in await self._open.caller.ask_every_shard(ListQueues()) for one in found)


class _Confined(Runtime):
    tenant: str

    def __init__(self, whole: Runtime, tenant: str) -> None:
        self._whole, self.tenant = whole, tenant

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    @property
    def _open(self) -> _Open:
        return _Open(TenantAsker(self._whole._open.caller, self.tenant), is_confined=True)

    def _digest(self) -> Callable[[], str | None]:
        return self._whole._digest()

    async def deploy(self, **_: Any) -> str:
        raise Forbidden(_NOT_FOR_A_TENANT)


class _Attached(Runtime):
    def __init__(self, name: str, address: str | None) -> None:
        check_name("A team", name)
        self.team = None
        self._name = name
        self._store = None
        self._address = address
        self._state = None

    async def _start(self, exits: AsyncExitStack) -> _Open:
        from callboard.cluster.deploy.deployment import Deployment

        host = _on_cluster(self._address)
        await host.open()
        deployment = self._deployment = await asyncio.to_thread(Deployment, self._name)
        caller = Caller(deployment.shards, deployment.check_shard)
        self.chart = deployment.current.chart
        exits.push_async_callback(caller.close)

        async def turn_to_new_release(has_new_shards: bool) -> None:
            self.chart = deployment.current.chart
            if has_new_shards:
                await caller.relink(deployment.shards)

        exits.callback(asyncio.create_task(deployment.follow(turn_to_new_release)).cancel)
        return _Open(caller, (host, deployment))

    def _digest(self) -> Callable[[], str | None]:
        return lambda: self._deployment.current.digest

    async def promote(self) -> str:
        return await self._open.manage(lambda _: self._deployment.promote())

    async def rollback(self) -> str:
        return await self._open.manage(lambda _: self._deployment.rollback())


class _Stored(Runtime):
    def __init__(
        self, team: Team | None, store: str | os.PathLike[str] | None, write: bool, take_over: bool
    ) -> None:
        self.team = team
        self.chart = chart_of(team) if team else Chart(name="", agents=(), limits=Limits())
        self._given_store = None if store is None else os.fspath(store)
        self._write, self._take_over = write, take_over
        self._state = None

    async def _start(self, exits: AsyncExitStack) -> _Open:
        if self.team and self._write:
            self._store = await asyncio.to_thread(find_store, self.team, self._given_store, claim=True)
        else:
            self._store = await asyncio.to_thread(find_existing, self.team, self._given_store)
        if self._write and not self._take_over:
            self._store = await asyncio.to_thread(self._store.if_unused)
        answerer = StoreAnswerer(self._store, write=self._write or self._take_over)
        await answerer.open(exits, may_create=bool(self.team and self._write))
        return _Open(StoreAsker(answerer))


def _on_cluster(address: str | None, pass_env: Sequence[str] = ()) -> "RayHost":
    if address == "inline":
        raise ClusterError("A deployment lives on a Ray cluster, so its address cannot be 'inline'.")
    from callboard.cluster.on_ray.host import RayHost

    return RayHost(address or "auto", pass_env)
