"""A team that outlives its launcher, from the outside: deploying it, finding it, and taking it down."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from callboard.cluster.deploy import controller
from callboard.cluster.deploy.key_check import check_keys
from callboard.cluster.deploy.registry import (
    CurrentRelease,
    Notes,
    Probation,
    Registry,
    Release,
    deployed_teams,
)
from callboard.cluster.deploy.succession import (
    Settings,
    claim_of,
    own_digest,
    store_for,
    variables_again,
    why_pause,
    with_variables,
)
from callboard.cluster.hosts import Gone, Handle, Unreachable
from callboard.cluster.lifecycle.environment import variables_of
from callboard.cluster.lifecycle.plan import Plan, Supervision, agent_plans, shard_name
from callboard.cluster.lifecycle.scaling import DRAIN_SECONDS
from callboard.cluster.lifecycle.status import Status
from callboard.cluster.on_ray.host import RayHost
from callboard.messages.errors import CallboardError, ClusterError, Conflict, NotFound
from callboard.messages.releases import name_of_release
from callboard.messages.values import new_id
from callboard.team.chart import Chart
from callboard.team.digest import chart_with_digest
from callboard.team.names import suggestion
from callboard.team.team import Team

log = logging.getLogger("callboard")

_CHECK_SECONDS = 2.0
_STATUS_SECONDS = 60.0
_LONGEST_SECONDS = DRAIN_SECONDS + 300


async def deploy(team: Team, host: RayHost, given: Settings, id: str, traffic: float | None) -> Chart:
    """Returns once every agent serves. If one cannot, the earlier release goes on, or is brought back."""
    agents = agent_plans(team, host.ship)
    await host.open()
    claim = await asyncio.to_thread(claim_of, team, has_store=given.store is not None)
    registry = Registry(claim.name)
    with registry.lock():
        registry.check_version()
        earlier, notes = registry.last_good(), registry.notes() or Notes()
        settings = given.filled_from(earlier or notes)
        passed = variables_of(earlier.environment if earlier else None)
        if not earlier and given.pass_env is None:
            passed = variables_again(registry.team, notes)
        await host.prepare(agents, settings.ship or ())
        store, node = await asyncio.to_thread(store_for, team, given.store, registry, earlier)
        environment = host.environment()
        plan = Plan(
            chart_with_digest(team).model_copy(update={"name": claim.name}),
            agents,
            store,
            settings.shards or 1,
            settings.supervision or Supervision(),
            with_variables(environment, passed) if given.pass_env is None else environment,
            id,
        )
        await check_keys(host, plan, set(map(os.fsdecode, passed.keys() - variables_of(plan.environment))))
        _warn_of_secrets(plan)
        ship = tuple(os.path.relpath(path) for path in settings.ship or ())
        release = Release.of(
            plan.after(earlier.plan()) if earlier else plan,
            bundle_uri=host.bundle_uri,
            node=node,
            ship=ship,
            digest=plan.chart.digest or "",
            claim=claim,
            callboard=own_digest(),
        )
        pause = await _why_pause(registry, earlier, release) if earlier else None
        if traffic is not None and (pause or not earlier):
            raise Conflict(
                f"A trial runs beside a release that serves, but {pause or 'none is deployed'}. "
                "Nothing was changed."
            )
        try:
            if earlier and not pause:
                await Deployment(registry.team).add(release, traffic)
            else:
                await _replace(registry, release, earlier, pause)
        except asyncio.CancelledError:
            log.warning(
                "The new release of %r goes on starting, and is rolled back if it cannot. "
                "`callboard status` shows how it stands.",
                registry.team,
            )
            raise
    return plan.chart


async def _why_pause(registry: Registry, earlier: Release, release: Release) -> str | None:
    """Why the release needs a controller and shards of its own."""
    if reason := why_pause(earlier, release):
        return reason
    current = registry.current()
    if (
        not current
        or registry.probation(current.generation)
        or registry.generations() != {current.generation}
    ):
        return "an earlier deploy has not finished"
    try:
        async with asyncio.timeout(_STATUS_SECONDS):
            manager = registry.namespace(current.generation).handle(controller.NAME)
            status = _checked(await controller.call_through_restarts(partial(manager.call, "status"))).status
    except (CallboardError, Gone, TimeoutError):
        return "the team's actor manager does not answer"
    is_down = status and any(one.role == "supervisor" and one.state == "down" for one in status.actors)
    return "a supervisor is down" if is_down else None


async def _replace(registry: Registry, release: Release, earlier: Release | None, pause: str | None) -> None:
    if pause:
        log.warning("This deploy pauses the team, because %s. Messages wait until it serves again.", pause)
    try:
        await _launch(registry, release, Probation(fallback=earlier))
    except CallboardError as error:
        raise type(error)(f"{error} {await _undo(registry, earlier)}") from None


def _warn_of_secrets(plan: Plan) -> None:
    """Actors that restart need them again. Encrypting them would not help, as a key would be kept too."""
    secrets = [f"the value of {os.fsdecode(name)}" for name in variables_of(plan.environment)]
    if plan.store.has_password:
        secrets.append("the store's password")
    if secrets:
        log.warning(
            "Until the team is taken down, any client of this Ray cluster can read %s in Ray's key-value "
            "store. To avoid that, set secrets in the nodes' environment instead.",
            " and ".join(secrets),
        )


async def _launch(registry: Registry, release: Release, probation: Probation) -> None:
    manager = controller.launch(registry, release, probation)
    try:
        async with asyncio.timeout(_LONGEST_SECONDS):
            _checked(await controller.call_through_restarts(partial(manager.call, "ready")))
    except Gone as error:
        raise ClusterError(f"The team's actor manager cannot run on the cluster: {error}.") from None
    except TimeoutError:
        raise ClusterError(f"The team did not come up within {_LONGEST_SECONDS:g} seconds.") from None


async def _undo(registry: Registry, earlier: Release | None) -> str:
    if not earlier:
        await _remove(registry)
        return "Nothing was deployed."
    try:
        await _launch(registry, earlier, Probation(is_restored=True))
    except CallboardError as error:
        registry.save_notes(Notes.of(earlier))
        await _remove(registry)
        return f"The team is down, as its earlier release did not come back: {error}"
    return "The earlier release serves again."


async def take_down(team: str) -> None:
    registry = Registry(team)
    registry.check_version()
    if team not in deployed_teams() and not registry.generations():
        raise _not_deployed(team)
    with registry.lock():
        if notes := registry.notes():
            registry.save_notes(notes)
        await _remove(registry)


async def _remove(registry: Registry) -> None:
    await controller.retire(registry, registry.generations())
    registry.clear_current()


def _not_deployed(team: str) -> NotFound:
    return NotFound(f"No team {team!r} is deployed on this cluster. {suggestion(team, deployed_teams())}")


def _checked(packed: bytes) -> controller.ControllerReply:
    answer = controller.REPLY.unpack(packed)
    if answer.problem:
        raise answer.problem.error()
    return answer


class Deployment:
    """Stands in for the manager in an attached runtime, and follows the team from release to release."""

    def __init__(self, team: str) -> None:
        self._registry = Registry(team)
        self._registry.check_version()
        if not (current := self._registry.current()):
            raise _not_deployed(team)
        self._turn_to(current)

    def _turn_to(self, current: CurrentRelease) -> None:
        namespace = self._registry.namespace(current.generation)
        self.current = current
        self.shards: Sequence[Handle] = [namespace.handle(shard_name(n)) for n in range(current.shards)]
        self._controller = namespace.handle(controller.NAME)

    async def follow(self, on_change: Callable[[bool], Awaitable[None]]) -> None:
        """`on_change` is told whether the shards are others."""
        while True:
            await asyncio.sleep(0.5)
            try:
                current = await self._read_current()
            except ClusterError:  # The team is down. Each request reports that itself.
                continue
            if current.generation != self.current.generation:
                self._turn_to(current)
                await on_change(True)
            elif current != self.current:
                self.current = current
                await on_change(False)

    async def _read_current(self) -> CurrentRelease:
        """Raises if the team is down, or has been deployed by another version."""
        try:
            current = await asyncio.to_thread(self._registry.current)
        except Exception:  # The head node is out of reach. Requests have their own bound on that.
            return self.current
        if not current:
            await asyncio.to_thread(self._registry.check_version)
            raise ClusterError(
                f"The team {self._registry.team!r} was taken down. Open turns go on once it is deployed."
            )
        return current

    async def _ask(self, seconds: float, method: str, *args: Any) -> controller.ControllerReply:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    with suppress(Unreachable):
                        return _checked(await self._controller.call(method, *args))
                    await self._read_current()
                    await asyncio.sleep(0.25)
        raise ClusterError(
            f"The actor manager of team {self._registry.team!r} has not answered for {seconds:g} seconds. "
            "Deploying the team again replaces it."
        )

    async def ready(self) -> None:
        await self._ask(_LONGEST_SECONDS, "ready")

    async def add(self, release: Release, traffic: float | None) -> None:
        await self._see_through("add", controller.RELEASE.pack(release), traffic)

    async def promote(self) -> str:
        return await self._see_through("promote", new_id("promotion"))

    async def rollback(self) -> str:
        return await self._see_through("rollback", new_id("rollback"))

    async def _see_through(self, method: str, *args: Any) -> str:
        """Gives the name of the release that has taken over. It goes on starting if this is cancelled."""
        release, said = (await self._ask(_STATUS_SECONDS, method, *args)).awaited, 0
        assert release
        deadline = time.monotonic() + _LONGEST_SECONDS
        while time.monotonic() < deadline:
            reply = await self._ask(_STATUS_SECONDS, "outcome", release)
            for notice in reply.notices[said:]:
                log.warning("%s", notice)
            if not reply.awaited:
                return name_of_release(release)
            said = len(reply.notices)
            await asyncio.sleep(0.1)
        raise ClusterError(
            f"Release {name_of_release(release)!r} has not taken over within {_LONGEST_SECONDS:g} seconds, "
            "and goes on starting. `callboard status` shows why, and `callboard rollback` gives it up."
        )

    async def scale(self, agent: str, replicas: int) -> None:
        await self._ask(_LONGEST_SECONDS, "scale", agent, replicas)

    async def status(self) -> Status:
        status = (await self._ask(_STATUS_SECONDS, "status")).status
        assert status
        release = await asyncio.to_thread(self._registry.release, self.current.generation)
        return status.model_copy(update={"store": release.store.label}) if release else status

    async def check_shard(self, number: int) -> None:
        with suppress(Unreachable, TimeoutError):
            async with asyncio.timeout(_CHECK_SECONDS):
                await self._read_current()
                _checked(await self._controller.call("check_shard", number))
