"""The ASGI app: the middleware, and behind it each protocol's routes and the console."""

import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.staticfiles import StaticFiles

from callboard.runtime.runtime import Runtime
from callboard.server import errors
from callboard.server.access import Access, console_address, is_guarded, with_new_token
from callboard.server.agui.run import run_agent
from callboard.server.api import archives, conversations, files, staff
from callboard.server.as_model import chat, models, responses
from callboard.server.context import ServerContext, StreamLimit, context_of, requester_of
from callboard.server.extras import route_of
from callboard.server.middleware import AccessMiddleware

_CONSOLE = Path(__file__).with_name("console")


def create_app(runtime: Runtime, access: Access | None = None, *, suggestions: Sequence[str] = ()) -> FastAPI:
    """Serves a runtime, which must be open on the same event loop by the time of the first request.

    `suggestions` are messages that the console offers in a new conversation.
    """
    app = FastAPI(
        title="Callboard",
        version=version("callboard"),
        openapi_url="/api/openapi.json",
        # Both pages load scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    access = access or Access()
    if not is_guarded(access):
        access = with_new_token(access)
        # Printed and not logged, since logs are kept and shipped.
        address = console_address("<the app's address>", access.staff_token)
        print(f"Callboard was given no token, so it made one. The console is at {address}", file=sys.stderr)
    context = app.state.context = ServerContext(
        runtime, suggestions, StreamLimit(access.max_followers), access.max_body
    )
    app.add_middleware(AccessMiddleware, access=access, metrics=context.metrics)
    for kind in errors.HANDLED:
        app.add_exception_handler(kind, errors.answer_error)
    # These stay out of our document: other people's protocols have their own.
    for method, path, endpoint in (
        ("POST", "/v1/responses", responses.create),
        ("POST", "/v1/chat/completions", chat.create),
        ("POST", "/ag-ui", run_agent),
        ("POST", "/a2a", route_of("a2a", "call")),
        ("POST", "/a2a/", route_of("a2a", "call")),  # Some clients take the address for a folder.
        ("POST", "/mcp", route_of("mcp", "call")),
        ("GET", "/.well-known/agent-card.json", route_of("a2a", "card")),
        ("GET", "/v1/responses/{id}", responses.retrieve),
        ("GET", "/v1/models", models.list_all),
        ("GET", "/v1/models/{id}", models.retrieve),
        ("GET", "/healthz", _health),
        ("GET", "/metrics", _metrics),
        ("GET", "/", _console),
    ):
        app.add_api_route(path, endpoint, methods=[method], include_in_schema=False)
    app.include_router(conversations.router)
    app.include_router(files.router)
    app.include_router(archives.router)
    app.include_router(staff.router)
    app.mount("/console", StaticFiles(directory=_CONSOLE))
    return app


async def _console(_: Request) -> Response:
    return FileResponse(_CONSOLE / "index.html")


async def _health(request: Request) -> Response:
    context = context_of(request)
    if context.draining.is_set():
        return JSONResponse({"status": "draining"}, 503)
    shards = [actor for actor in (await context.runtime.status()).actors if actor.role == "supervisor"]
    if any(shard.state != "serving" for shard in shards):
        return JSONResponse({"status": "recovering"}, 503)
    if any(shard.problem for shard in shards):
        return JSONResponse({"status": "cannot_write"}, 503)
    return JSONResponse({"status": "ok"})


async def _metrics(request: Request) -> Response:
    requester_of(request).need_staff()
    context = context_of(request)
    runtime = context.runtime
    waiting, spending = await runtime.waiting(), await runtime.usage(by=("agent", "model"))
    timings = await runtime.timings(since=None, by=("agent", "error"))
    body = context.metrics.render(
        await runtime.status(), waiting.approvals, waiting.pending, spending, timings
    )
    return Response(body, media_type=CONTENT_TYPE_LATEST)
