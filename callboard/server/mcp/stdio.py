"""The team as a desktop client or an editor starts it: one user, on standard input and output."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from mcp.server.stdio import stdio_server

from callboard.runtime.runtime import Runtime
from callboard.server.mcp.tools import TeamTools
from callboard.server.requester import Requester


@contextmanager
def private_stdout() -> Iterator[io.TextIOWrapper]:
    """From here on, whatever the team or Ray prints goes to standard error."""
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8", newline="\n") as wire:
        os.dup2(2, 1)
        yield wire


async def serve(runtime: Runtime, wire: io.TextIOWrapper, *, show_tools: bool) -> None:
    """Until the client closes its end. The caller is a model, so it gets only a client's rights."""
    requester = Requester(is_staff=False, sees_tools=show_tools, key=b"stdio client")
    async with runtime, stdio_server(stdout=anyio.wrap_file(wire)) as (incoming, outgoing):
        server = TeamTools(runtime, requester).server()
        await server.run(incoming, outgoing, server.create_initialization_options())
