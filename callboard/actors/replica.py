"""What a replica sets up once and shares among its jobs: resources, tool schemas and the model client."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field

from callboard.actors import prompts, user_code
from callboard.messages.errors import TeamError
from callboard.models.view import Completer, OutputSpec, ToolSpec
from callboard.team.edges import Edge, Handoff
from callboard.team.names import tool_name
from callboard.team.signatures import schema_of
from callboard.team.team import Role
from callboard.team.tools import Tool
from callboard.telemetry.switch import open_tracer

log = logging.getLogger("callboard")

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Task(BaseModel):
    task: str = Field(description="What the worker should do.")


class ReplicaContext:
    def __init__(self, role: Role, models: Completer) -> None:
        self.role = role
        self.models = models
        self.resources: dict[str, Any] = {}
        self.quarantine = asyncio.Lock()
        """Held by the one suspect job that may run."""
        self.stopping = False
        self.tracer = open_tracer()
        output = role.agent.output
        self.output = OutputSpec(tool_name("", output.__name__), schema_of(output)) if output else None
        declared: list[Tool[..., Any] | Edge] = [*role.agent.tools, *role.agent.handoffs, *role.agent.workers]
        self._specs = {id(one): self._describe(one) for one in declared}
        self._exits = contextlib.AsyncExitStack()

    def spec(self, offered: Tool[..., Any] | Edge) -> ToolSpec:
        return self._specs.get(id(offered)) or self._describe(offered)

    def _describe(self, offered: Tool[..., Any] | Edge) -> ToolSpec:
        if isinstance(offered, Tool):
            return ToolSpec(offered.name, offered.description, offered.parameters.schema)
        about = self.role.descriptions[offered.target]
        if isinstance(offered, Handoff):
            parameters = schema_of(offered.input) if offered.input else _NO_ARGUMENTS
            return ToolSpec(offered.tool_name, prompts.handoff_description(offered.target, about), parameters)
        return ToolSpec(
            offered.tool_name,
            prompts.worker_description(offered.target, about),
            schema_of(offered.input or Task),
        )

    async def open(self) -> None:
        if self.tracer:
            self._exits.push_async_callback(asyncio.to_thread, self.tracer.close)
        self._exits.push_async_callback(self.models.close)
        for source in self.role.agent.tool_sources:
            self._exits.push_async_callback(source.close)
        for name, factory in self.role.agent.resources.items():
            try:
                self.resources[name] = await self._make(factory)
            except Exception as error:
                log.exception("The resource %r of agent %r could not be made", name, self.role.agent.name)
                await self.close()
                raise TeamError(
                    f"The resource {name!r} of agent {self.role.agent.name!r} could not be made: "
                    + user_code.describe(error)
                ) from None

    async def _make(self, factory: Callable[[], Any]) -> Any:
        if inspect.isasyncgenfunction(factory):
            factory = contextlib.asynccontextmanager(factory)
        elif inspect.isgeneratorfunction(factory):
            factory = contextlib.contextmanager(factory)
        # On the event loop, to which most async clients bind themselves.
        made = factory()
        if inspect.iscoroutine(made) and not hasattr(made, "__aenter__"):
            made = await made
        if hasattr(made, "__aenter__"):
            return await self._exits.enter_async_context(made)
        if hasattr(made, "__enter__"):
            return self._exits.enter_context(made)
        if close := getattr(made, "aclose", None) or getattr(made, "close", None):
            self._exits.push_async_callback(user_code.call, close)
        return made

    async def close(self) -> None:
        try:
            await self._exits.aclose()
        except Exception:
            log.exception("A resource of agent %r could not be closed", self.role.agent.name)
