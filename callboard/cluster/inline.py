"""A host that runs the same actor classes in this process, on this event loop, for tests and debuggers."""

import asyncio
from collections.abc import Coroutine
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from callboard.cluster.hosts import AgentCode, Handle, Unreachable
from callboard.team.agent import Placement
from callboard.team.team import Role

T = TypeVar("T")

IN_INLINE_ACTOR = ContextVar("in_inline_actor", default=False)


class InlineHost:
    parallel_starts = 1_000

    async def open(self) -> None:
        pass

    def spawn(
        self, name: str, kind: type, placement: Placement, *, replicas: int = 1, beside_store: bool = False
    ) -> Handle:
        return _InlineHandle(kind)

    def ship(self, role: Role) -> AgentCode:
        return _LocalCode(role)

    def environment(self) -> None:
        return None

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """As on Ray, the actors that this starts inherit none of the caller's context variables."""
        context = Context()
        context.run(IN_INLINE_ACTOR.set, True)
        return await asyncio.create_task(work, context=context)


@dataclass(frozen=True)
class _LocalCode:
    role: Role

    def load(self) -> Role:
        return self.role


class _InlineHandle:
    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._actor: Any = kind()

    async def call(self, method: str, *args: Any) -> Any:
        if self._actor is None:
            raise Unreachable
        return await getattr(self._actor, method)(*args)

    async def socket_address(self) -> None:
        return None

    def restart(self) -> None:
        self._actor = self._kind()

    def kill(self) -> None:
        self._actor = None
