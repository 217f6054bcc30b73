"""Finding a key that a new release lacks, on the nodes that would run it, before anything is replaced."""

import asyncio
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from callboard.cluster.hosts import Unreachable
from callboard.cluster.lifecycle.environment import ENVIRONMENT
from callboard.cluster.lifecycle.plan import AgentPlan, Plan
from callboard.cluster.on_ray.host import RayHost
from callboard.messages.errors import CallboardError, ClusterError, TeamError
from callboard.team.mcp_places import Command
from callboard.team.remote import Remote, token_of
from callboard.team.team import Role

_SECONDS = 120
_ADVICE = "Actors read the variables of their node, and those named with --pass-env."


async def check_keys(host: RayHost, plan: Plan, dropped: Collection[str]) -> None:
    """`dropped` are the variables that the earlier release was given, and this one is not."""
    agents: dict[str, list[AgentPlan]] = {}
    for agent in plan.agents.values():
        for node in host.nodes_for(agent.placement):
            agents.setdefault(node, []).append(agent)

    async def ask(node: str) -> str | None:
        checker = host.spawn_on(node, KeyChecker)
        try:
            # A node that is lost meanwhile will run none of the agents.
            with suppress(Unreachable, TimeoutError):
                async with asyncio.timeout(_SECONDS):
                    problem: str | None = await checker.call("check", plan.environment, agents[node], dropped)
                    return problem
            return None
        finally:
            checker.kill()

    for problem in filter(None, await asyncio.gather(*map(ask, agents))):
        raise ClusterError(f"{problem} Nothing was deployed or replaced.")


class KeyChecker:
    """An actor, since the team's code may set a variable when it is imported."""

    socket_server = None

    async def check(
        self, environment: bytes | None, agents: Sequence[AgentPlan], dropped: Collection[str]
    ) -> str | None:
        if environment:
            ENVIRONMENT.unpack(environment).enter()
        for agent in agents:
            try:
                role = agent.code.load()
            except TeamError as error:
                if agent.replicas[0]:  # The release's own start reports that.
                    continue
                return str(error)
            try:
                read = set(_variables_read(role))
            except CallboardError as error:
                return f"{role.agent} cannot work on the cluster. {error} {_ADVICE}"
            if lost := sorted(name for name in read.intersection(dropped) if not os.environ.get(name)):
                return f"{role.agent} needs {lost[0]}, which only the earlier release was given. {_ADVICE}"
        return None


def _variables_read(role: Role) -> Iterator[str]:
    """Raises for one that must be set and is not."""
    from callboard.models.apis import APIS
    from callboard.models.transport.address import address_of

    model = role.model
    while model:
        yield address_of(model).key_variable
        if model.base_url is None:
            yield APIS[model.api].sdk.url_variable
        model = model.fallback
    if isinstance(role.agent, Remote):
        token_of(role.agent)
    for place in (server.place for server in role.agent.tool_sources):
        (place.environment if isinstance(place, Command) else place.headers)()
