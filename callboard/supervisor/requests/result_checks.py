"""Having a replica check a result from outside, since only it has the result's type and its validators."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from callboard.messages.agent_frames import CheckResult, ResultChecked
from callboard.messages.errors import ClusterError, InvalidInput
from callboard.messages.releases import member_in
from callboard.messages.requests import Resolve
from callboard.messages.values import new_id
from callboard.messages.waits import Pending
from callboard.supervisor.dispatch import STRANDED_SECONDS, Dispatcher
from callboard.supervisor.routing.state import State

_LOOK_SECONDS = 0.1


class ResultChecks:
    def __init__(self, dispatcher: Dispatcher, on_demand: Callable[[], None]) -> None:
        self.waiting: Counter[str] = Counter()
        """The checks that have no replica, by agent."""
        self._dispatcher = dispatcher
        self._on_demand = on_demand
        self._open: dict[str, asyncio.Future[str | None]] = {}

    async def check(self, state: State, pending: Pending, resolve: Resolve) -> None:
        assert pending.tool and pending.result_schema
        release = next((tree.release for tree in state.trees if pending.id in tree.waits), "")
        frame = CheckResult(
            id=new_id("check"),
            tool=pending.tool,
            result_schema=pending.result_schema,
            result=resolve.result,
            exact=resolve.exact,
        )
        self._open[frame.id] = asyncio.get_running_loop().create_future()
        try:
            mismatch = await self._ask(state, release, pending.agent, frame)
        finally:
            del self._open[frame.id]
        if mismatch:
            raise InvalidInput(f"The result does not fit the tool {pending.tool!r}: {mismatch:.500}.")

    async def _ask(self, state: State, release: str, agent: str, frame: CheckResult) -> str | None:
        dispatcher, answer, asked = self._dispatcher, self._open[frame.id], None
        for look in count():
            releases = dispatcher.releases(state)
            member = member_in(releases.standing_for(release), agent)
            if answer.done() or agent not in releases.chart(release).names:
                break
            if member in dispatcher.membership.down or look * _LOOK_SECONDS > STRANDED_SECONDS:
                raise ClusterError(
                    f"Agent {agent!r} is down, so the result cannot be checked. The call stays open."
                )
            if asked := dispatcher.choose(member, earlier := asked):
                if asked is not earlier:
                    asked.send(frame)
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(answer), _LOOK_SECONDS)
            else:
                await self._wait_for_replica(member)
        return answer.result() if answer.done() else None

    async def _wait_for_replica(self, agent: str) -> None:
        self.waiting[agent] += 1
        self._on_demand()
        try:
            await asyncio.sleep(_LOOK_SECONDS)
        finally:
            self.waiting -= Counter([agent])

    def receive(self, checked: ResultChecked) -> None:
        if (answer := self._open.get(checked.id)) and not answer.done():
            answer.set_result(checked.mismatch)
