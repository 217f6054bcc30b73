"""A running team."""

import os
from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Literal, Self, TypedDict, get_args

from callboard.cluster.hosts import Host
from callboard.cluster.inline import InlineHost
from callboard.cluster.keeper import Keeper, Plan, Post
from callboard.cluster.status import Status
from callboard.cluster.supervision import Supervision
from callboard.messages.errors import CallboardError, InvalidInput, TeamError
from callboard.messages.events import Approval, Summary
from callboard.messages.requests import Browse
from callboard.messages.values import new_id
from callboard.runtime.caller import Caller
from callboard.runtime.conversation import Conversation
from callboard.supervisor.journal.store import Store
from callboard.team.agent import listed
from callboard.team.chart import Chart
from callboard.team.limits import check_count
from callboard.team.team import Team

Standing = Literal["idle", "running", "waiting", "closed"]


class Options(TypedDict, total=False):
    address: str | None
    store: str | os.PathLike[str] | None
    shards: int
    supervision: Supervision | None
    pass_env: Iterable[str]


@dataclass(frozen=True)
class _Open:
    host: Host
    keeper: Keeper
    caller: Caller
    exits: AsyncExitStack


class Runtime:
    """Runs a team inside `async with`. Turns that an earlier runtime left open in the store go on.

    Args:
        address: A Ray cluster to join, or `"inline"` to host the actors in this process.
            By default, an embedded Ray, or the Ray that this process has already started.
        store: A SQLite path or a `postgresql://` URL. By default a file under `.callboard/`.
        shards: How many supervisors share the conversations.
        pass_env: Environment variables that actors on other machines get from this process.
    """

    def __init__(
        self,
        team: Team,
        *,
        address: str | None = None,
        store: str | os.PathLike[str] | None = None,
        shards: int = 1,
        supervision: Supervision | None = None,
        pass_env: Iterable[str] = (),
    ) -> None:
        if not isinstance(team, Team):
            raise TeamError(f"A runtime runs a Team, not {team!r}.")
        check_count("Runtime: shards", shards, least=1)
        self.team = team
        self.chart: Chart = team.chart()
        self._address = address
        self._store = Store.locate(store, team.name)
        self._shards = shards
        self._supervision = supervision or Supervision()
        self._pass_env = listed("Runtime: pass_env", pass_env)
        self._state: _Open | None = None

    async def __aenter__(self) -> Self:
        if self._state:
            raise CallboardError("This runtime is already open.")
        async with AsyncExitStack() as exits:
            exits.enter_context(self._store.owned())
            host = self._host()
            agents = self.team.agents.values()
            posts = {
                one.name: Post(host.ship(self.team.role(one.name)), one.placement, one.replicas)
                for one in agents
            }
            await host.open()
            keeper = Keeper(
                host,
                Plan(self.chart, posts, self._store, self._shards, self._supervision, host.surroundings()),
            )
            exits.push_async_callback(lambda: host.run(keeper.stop()))
            caller = Caller(await host.run(keeper.start()), lambda shard: host.run(keeper.check_shard(shard)))
            exits.push_async_callback(caller.close)
            self._state = _Open(host, keeper, caller, exits.pop_all())
        return self

    def _host(self) -> Host:
        if self._address == "inline":
            return InlineHost()
        from callboard.cluster.ray_host import RayHost  # Importing Ray takes a second.

        return RayHost(self._address, self._pass_env)

    async def __aexit__(self, *_: object) -> None:
        state, self._state = self._open, None
        await state.exits.aclose()

    @property
    def _open(self) -> _Open:
        if not self._state:
            raise CallboardError(
                "This runtime is not open. Use it as `async with Runtime(team) as runtime:`."
            )
        return self._state

    def conversation(self, id: str | None = None) -> Conversation:
        """The conversation with this id, or a new one. It is stored with its first message."""
        return Conversation(
            new_id("conversation") if id is None else id, self._open.caller, self.chart, self.team
        )

    async def conversations(
        self, *, status: Standing | None = None, before: float | None = None, limit: int | None = 100
    ) -> list[Summary]:
        """Newest first. For the next page, pass the last one's `updated_at` as `before`."""
        if status is not None and status not in get_args(Standing):
            raise InvalidInput(f"status is one of {', '.join(get_args(Standing))}, not {status!r}.")
        if limit is not None and not (isinstance(limit, int) and 0 < limit < 2**31):
            raise InvalidInput(f"limit is a whole number above 0, or None for all, not {limit!r}.")
        return await self._browse(Browse(status=status, before=before, limit=limit))

    async def approvals(self) -> list[Approval]:
        """Every undecided approval, in all conversations, oldest conversation first."""
        summaries = await self._browse(Browse(with_approvals=True))
        return [approval for summary in reversed(summaries) for approval in summary.approvals]

    async def _browse(self, wanted: Browse) -> list[Summary]:
        return list((await self._open.caller.ask("", wanted)).summaries or ())

    async def ready(self) -> None:
        """Wait until every agent serves. No turn needs this: agents that a turn waits for start first."""
        await self._open.host.run(self._open.keeper.ready())

    async def scale(self, agent: str, n: int) -> None:
        """Returns once the new replicas serve, or the surplus ones have finished their jobs."""
        check_count(f"The number of replicas of {agent!r}", n, least=1)
        await self._open.host.run(self._open.keeper.scale(agent, n))

    async def status(self) -> Status:
        return await self._open.host.run(self._open.keeper.status())
