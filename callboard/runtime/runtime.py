"""A running team."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypedDict

from callboard.cluster.hosts import Host
from callboard.cluster.inline import InlineHost
from callboard.cluster.interpreter import collecting_later
from callboard.cluster.lifecycle.manager import ActorManager
from callboard.cluster.lifecycle.plan import Cluster, Plan, Supervision, agent_plans
from callboard.cluster.lifecycle.status import Status
from callboard.journal.store import Store
from callboard.journal.team_stores import find_existing, find_store
from callboard.messages import bounds
from callboard.messages.errors import (
    CallboardError,
    ClusterError,
    Forbidden,
    InvalidInput,
    TeamError,
)
from callboard.messages.releases import name_of_release, new_release
from callboard.messages.requests import (
    R,
)
from callboard.runtime.asking import Asker, StoreAsker, TenantAsker
from callboard.runtime.caller import Caller
from callboard.runtime.client import Client
from callboard.runtime.reading.timings import with_trial_figures
from callboard.supervisor.requests.stored import StoreAnswerer
from callboard.team.chart import Chart
from callboard.team.checks import check_count, listed
from callboard.team.digest import chart_with_digest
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


class Runtime(Client):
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
        self.chart: Chart = chart_with_digest(team)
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
        if self._address == "inline":
            exits.enter_context(collecting_later())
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

    @property
    def _caller(self) -> Asker:
        return self._open.caller

    def _digest(self) -> Callable[[], str | None]:
        return lambda: self.chart.digest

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
