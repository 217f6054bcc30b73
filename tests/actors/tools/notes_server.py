"""A real MCP server for the tests: `notes_server.py FOLDER [PORT]`. It notes in FOLDER what it does."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import Audio, Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import BlobResourceContents, EmbeddedResource
from starlette.responses import Response

folder = Path(sys.argv[1])
server = MCPServer("notes")
arrived = asyncio.Barrier(3)


def note(file, line):
    with open(folder / file, "a") as lines:
        print(line, file=lines)


@server.tool()
def add(a: int, b: int = 0) -> int:
    """Add two numbers."""
    note("calls", f"add {a} {b}")
    return a + b


@server.tool()
def erase(name: str, ctx: Context) -> str:
    note("calls", f"erase {name}")
    note("keys", ctx.request_context.meta["callboard/key"])
    return f"Erased {name}."


@server.tool(name="notes.picture")
def picture() -> list:
    pdf = BlobResourceContents(uri="notes://cat.pdf", mime_type="application/pdf", blob="cHVycg==")
    file = EmbeddedResource(type="resource", resource=pdf)
    return ["A cat:", Image(data=b"meow", format="png"), Audio(data=b"hiss", format="wav"), file]


@server.tool()
def refuse() -> str:
    raise ToolError("the notebook is locked")


@server.tool()
def variable(name: str) -> str:
    value = os.environ.get(name, "unset")
    return f"{value} ({len(value)})"


@server.tool()
async def meet() -> str:
    """Returns once three calls are under way together."""
    await arrived.wait()
    return "met"


@server.tool()
def die() -> str:
    note("calls", "die")
    os._exit(1)


@server.tool()
async def freeze() -> str:
    """Blocks the event loop, so that the server does not even see its input close."""
    note("pids", subprocess.Popen(["sleep", "600"]).pid)
    note("calls", "freeze")
    time.sleep(600)


@server.tool()
async def unlock(ctx: Context) -> str:
    server.add_tool(lambda: "Dear diary", name="diary")
    await ctx.notify_tools_changed()
    return "Unlocked."


def guarded(app):
    async def check(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer open-sesame-1234":
            return await Response(status_code=401)(scope, receive, send)
        if (folder / "sessions").exists() and headers.get(b"mcp-protocol-version", b"") > b"2026":
            return await Response(status_code=400)(scope, receive, send)  # As an older server would.
        return await app(scope, receive, send)

    return check


note("pids", os.getpid())
if len(sys.argv) > 2:
    uvicorn.run(
        guarded(server.streamable_http_app()), host="127.0.0.1", port=int(sys.argv[2]), log_level="error"
    )
else:
    server.run()
