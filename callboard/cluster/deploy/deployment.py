"""A team that outlives its launcher, from the outside: deploying it, finding it, and taking it down."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from callboard.cluster.deploy import controller
from callboard.cluster.deploy.registry import Registry, Release, Sign, deployed_teams
from callboard.cluster.hosts import Gone, Handle, Unreachable
from callboard.cluster.lifecycle.plan import Plan, shard_name
from callboard.cluster.lifecycle.scaling import DRAIN_SECONDS
from callboard.cluster.lifecycle.status import Status
from callboard.cluster.on_ray.host import on_this_node
from callboard.messages.errors import Busy, CallboardError, ClusterError, NotFound
from callboard.messages.values import new_id
from callboard.team.names import suggestion

_ON_THE_HEAD = {"node:__internal_head__": 0.001}
"""A cluster does not outlive its head node, so the keeper is safest there."""
_CHECK_SECONDS = 2.0
_STATUS_SECONDS = 60.0
_LONGEST_SECONDS = DRAIN_SECONDS + 300


async def deploy(plan: Plan, code: str | None) -> None:
    """Returns once every agent serves. If one cannot, the earlier release is brought back."""
    registry = Registry(plan.chart.name)
    with _alone(registry):
        earlier = registry.release(sign.release) if (sign := registry.sign()) else None
        try:
            await _launch(registry, Release.of(plan, code))
        except CallboardError as error:
            raise type(error)(f"{error} {await _undo(registry, earlier)}") from None


async def _launch(registry: Registry, release: Release) -> None:
    id, earlier = new_id("release"), registry.releases()
    registry.add(id, release)
    where: dict[str, Any] = (
        {"scheduling_strategy": NodeAffinitySchedulingStrategy(release.node, soft=False)}
        if release.node
        else {"resources": _ON_THE_HEAD}
    )
    keeper = registry.quarters(id).create(
        controller.NAME, controller.Steward, registry.team, id, earlier, num_cpus=0, **where
    )
    try:
        async with asyncio.timeout(_LONGEST_SECONDS):
            _checked(await controller.call_through_restarts(partial(keeper.call, "ready")))
    except Gone as error:
        raise ClusterError(f"The team's keeper cannot run on the cluster: {error}.") from None
    except TimeoutError:
        raise ClusterError(f"The team did not come up within {_LONGEST_SECONDS:g} seconds.") from None


async def _undo(registry: Registry, earlier: Release | None) -> str:
    if not earlier:
        await _remove(registry)
        return "Nothing was deployed."
    try:
        await _launch(registry, earlier)
    except CallboardError as error:
        await _remove(registry)
        return f"The team is down, as its earlier release did not come back: {error}"
    return "The earlier release serves again."


async def take_down(team: str) -> None:
    registry = Registry(team)
    if team not in deployed_teams() and not registry.releases():
        raise _not_deployed(team)
    with _alone(registry):
        await _remove(registry)


async def _remove(registry: Registry) -> None:
    await controller.retire(registry, registry.releases())
    registry.take_down()


@contextmanager
def _alone(registry: Registry) -> Iterator[None]:
    """Holds an actor's name, which Ray frees if this process dies."""

    class Launcher:
        """Local, so that its process has nothing to import."""

    launcher: Any = ray.remote(Launcher)
    here = {"num_cpus": 0, "scheduling_strategy": on_this_node()}  # Or another node's loss would free it.
    try:
        actor = launcher.options(name="launcher", namespace=registry.namespace, **here).remote()
    except ValueError:
        raise Busy(
            f"Someone else is deploying {registry.team!r} or taking it down. Try again later."
        ) from None
    try:
        yield
    finally:
        ray.kill(actor)


def _not_deployed(team: str) -> NotFound:
    return NotFound(f"No team {team!r} is deployed on this cluster. {suggestion(team, deployed_teams())}")


def _checked(packed: bytes) -> controller.Answer:
    answer = controller.ANSWER.unpack(packed)
    if answer.problem:
        raise answer.problem.error()
    return answer


class Deployment:
    """Stands in for the keeper in an attached runtime, and follows the team from release to release."""

    def __init__(self, team: str) -> None:
        self._registry = Registry(team)
        if not (sign := self._registry.sign()):
            raise _not_deployed(team)
        self._turn_to(sign)

    def _turn_to(self, sign: Sign) -> None:
        quarters = self._registry.quarters(sign.release)
        self.sign = sign
        self.shards: Sequence[Handle] = [quarters.handle(shard_name(n)) for n in range(sign.shards)]
        self._steward = quarters.handle(controller.NAME)

    async def follow(self, on_release: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(0.5)
            try:
                sign = await self._read_sign()
            except ClusterError:  # Each request finds that out for itself.
                continue
            if sign.release != self.sign.release:
                self._turn_to(sign)
                await on_release()

    async def _read_sign(self) -> Sign:
        """Raises if the team is down, or has been deployed by another version."""
        try:
            sign = await asyncio.to_thread(self._registry.sign)
        except ClusterError:
            raise
        except Exception:  # The head node is out of reach. Requests have their own bound on that.
            return self.sign
        if not sign:
            raise ClusterError(
                f"The team {self._registry.team!r} was taken down. Open turns go on once it is deployed."
            )
        return sign

    async def _ask(self, seconds: float, method: str, *args: Any) -> controller.Answer:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    with suppress(Unreachable):
                        return _checked(await self._steward.call(method, *args))
                    await self._read_sign()
                    await asyncio.sleep(0.25)
        raise ClusterError(
            f"The keeper of team {self._registry.team!r} has not answered for {seconds:g} seconds. "
            "Deploying the team again replaces it."
        )

    async def ready(self) -> None:
        await self._ask(_LONGEST_SECONDS, "ready")

    async def scale(self, agent: str, replicas: int) -> None:
        await self._ask(_LONGEST_SECONDS, "scale", agent, replicas)

    async def status(self) -> Status:
        status = (await self._ask(_STATUS_SECONDS, "status")).status
        assert status
        return status

    async def check_shard(self, number: int) -> None:
        with suppress(Unreachable, TimeoutError):
            async with asyncio.timeout(_CHECK_SECONDS):
                await self._read_sign()
                _checked(await self._steward.call("check_shard", number))
