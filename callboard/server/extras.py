"""Routes whose protocol needs an extra. Its library takes a second to import, which waits for a first use."""

import asyncio
import importlib
import importlib.util
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from callboard.server.errors import HttpRefusal
from callboard.team.checks import install_extra

Endpoint = Callable[[Request], Awaitable[Response]]


def is_installed(extra: str) -> bool:
    return importlib.util.find_spec(extra) is not None


def route_of(extra: str, name: str) -> Endpoint:
    """The function of this name in the module `routes` of the extra's package."""
    module: Any = None

    async def endpoint(request: Request) -> Response:
        nonlocal module
        if not module:
            if not is_installed(extra):
                raise HttpRefusal(
                    501, "NotImplemented", f"This server lacks a package. {install_extra(extra)}"
                )
            module = await asyncio.to_thread(importlib.import_module, f"callboard.server.{extra}.routes")
        found: Endpoint = getattr(module, name)
        return await found(request)

    return endpoint
