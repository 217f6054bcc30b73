"""`callboard serve`, and the console for `callboard demo --web`."""

import asyncio
import importlib.util
import os
import sys
import tempfile
import webbrowser
from collections.abc import Coroutine
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Annotated, Any

import typer

from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    LocalOption,
    PassEnvOption,
    PortOption,
    ShardsOption,
    ShipOption,
    StoreOption,
    WrongUsage,
    check_deployed,
)
from callboard.cli.teams import load_function, opened_team
from callboard.cli.text import one_line
from callboard.cli.text_input import load_env
from callboard.messages.errors import CallboardError
from callboard.runtime.runtime import Runtime
from callboard.team.checks import install_extra

if TYPE_CHECKING:
    from callboard.server import Access

_EXTRA = ("fastapi", "uvicorn", "ag_ui", "prometheus_client", "linkify_it")


def serve(
    team: Annotated[
        str | None, typer.Argument(metavar="[TEAM]", help="file.py[:name] or module[:name].")
    ] = None,
    port: PortOption = 8000,
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="Any address but loopback needs a token of yours.")
    ] = "127.0.0.1",
    deployed: DeployedOption = None,
    address: AddressOption = None,
    store: StoreOption = None,
    shards: ShardsOption = 1,
    pass_env: PassEnvOption = None,
    ship: ShipOption = None,
    local: LocalOption = False,
    show_tools: Annotated[
        bool, typer.Option("--show-tools", help="Let clients see tool calls, results and workers.")
    ] = False,
    authenticate: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:NAME", help="Your own sign-in: a function from a request to a Principal."
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name under which the server is reached. Repeatable."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="A site whose pages may call the server. Repeatable."),
    ] = None,
    client_rate: Annotated[
        int, typer.Option(min=1, metavar="N", help="Requests a minute from each client.")
    ] = 600,
    staff_rate: Annotated[
        int, typer.Option(min=1, metavar="N", help="Requests a minute from staff.")
    ] = 60_000,
    max_body: Annotated[int, typer.Option(min=1, metavar="BYTES", help="The largest request.")] = 34_000_000,
    max_followers: Annotated[
        int, typer.Option(min=1, metavar="N", help="Endless event streams for each token and address.")
    ] = 100,
    drain: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="How long turns get to end after SIGTERM.")
    ] = 30,
    stdio: Annotated[
        bool, typer.Option("--stdio", help="Speak only MCP, on standard input and output, and open no port.")
    ] = False,
) -> None:
    """Serve a team over HTTP: as an OpenAI model, over AG-UI, A2A and MCP, by its own API, and in a console.

    Tokens come from CALLBOARD_STAFF_TOKEN, CALLBOARD_STAFF_TOKENS (name=token, separated by commas) and
    CALLBOARD_CLIENT_TOKENS (separated by commas). Without any, a staff token is made and printed.
    """
    check_deployed(deployed, team, store, local, shards > 1, pass_env, ship)
    need_server_extra()
    from callboard.server import Access, http_server
    from callboard.server.access import is_guarded, with_new_token
    from callboard.server.extras import is_installed

    load_env(Path.cwd())
    with ExitStack() as exits:
        if stdio:
            if authenticate or allow_host or allow_origin or (host, port) != ("127.0.0.1", 8000):
                raise WrongUsage("--stdio opens no port, so it takes no option for HTTP.")
            if not is_installed("mcp"):
                raise CallboardError(f"--stdio needs the mcp package. {install_extra('mcp')}")
            from callboard.server.mcp import stdio as over_stdio

            wire = exits.enter_context(over_stdio.private_stdout())
        if deployed:
            runtime = Runtime.attach(deployed, address=address)
        elif team:
            loaded = exits.enter_context(opened_team(team, address, local=local))
            runtime = Runtime(
                loaded, address=address, store=store, shards=shards, pass_env=pass_env or (), ship=ship or ()
            )
        else:
            raise WrongUsage("Name the team to serve, or give --deployed NAME.")
        if stdio:
            _run(over_stdio.serve(runtime, wire, show_tools=show_tools))
            return
        access = Access(
            staff_token=os.environ.get("CALLBOARD_STAFF_TOKEN", "").strip() or None,
            client_tokens=_listed("CALLBOARD_CLIENT_TOKENS"),
            staff_tokens=_named_tokens(),
            authenticate=None if authenticate is None else load_function(authenticate),
            show_tools=show_tools,
            hosts=allow_host or (),
            origins=allow_origin or (),
            client_rate=client_rate,
            staff_rate=staff_rate,
            max_body=max_body,
            max_followers=max_followers,
        )
        listener = exits.enter_context(http_server.listen(host, port, access))
        if makes_token := not is_guarded(access):
            access = with_new_token(access)
        announce = partial(_announce, runtime, access, access.staff_token if makes_token else None)
        _run(http_server.serve(runtime, listener, access, drain, announce))


def _listed(variable: str) -> list[str]:
    return [part.strip() for part in os.environ.get(variable, "").split(",") if part.strip()]


def _named_tokens() -> dict[str, str]:
    pairs = [part.partition("=") for part in _listed("CALLBOARD_STAFF_TOKENS")]
    tokens = {name.strip(): token.strip() for name, _, token in pairs}
    if len(tokens) < len(pairs) or not all(tokens.values()):  # A part may be a bare token, so none is quoted.
        raise CallboardError("CALLBOARD_STAFF_TOKENS is written as ann=TOKEN,bob=TOKEN, with each name once.")
    return tokens


def open_console(runtime: Runtime, port: int, questions: tuple[str, ...]) -> None:
    """Serves on loopback, and shows the console in a browser with some questions to try."""
    from callboard.server import Access, http_server
    from callboard.server.access import console_address, with_new_token

    access = with_new_token(Access())

    def show(url: str) -> None:
        address = console_address(url, access.staff_token)
        print(f"The console is at {address} until you press Ctrl-C.", flush=True)
        if sys.stdout.isatty():
            # Every user of the machine can read a browser's arguments, so the token goes in a private file.
            page = Path(folder, "console.html")
            page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={address}">')
            # On a thread, because a browser's launcher may not return.
            Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()

    with (
        tempfile.TemporaryDirectory(prefix="callboard-console-") as folder,
        http_server.listen("127.0.0.1", port, access) as listener,
    ):
        _run(http_server.serve(runtime, listener, access, 2, show, questions))


def need_server_extra() -> None:
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise CallboardError(f"Serving needs more packages. {install_extra('server')}")


def _announce(runtime: Runtime, access: "Access", made_token: str | None, url: str) -> None:
    from callboard.server.access import console_address
    from callboard.server.extras import is_installed

    print(f"Serving {one_line(runtime.chart.name)} at {url}")
    print(f"  Console  {console_address(url, made_token)}\n  OpenAI   {url}/v1\n  AG-UI    {url}/ag-ui")
    for extra in filter(is_installed, ("a2a", "mcp")):
        print(f"  {extra.upper()}      {url}/{extra}")
    print(f"  API      {url}/api/openapi.json")
    if made_token:
        print(
            "The token in the console's address is also the API key. To keep one, set CALLBOARD_STAFF_TOKEN."
        )
    elif not (access.staff_token or access.staff_tokens or access.authenticate):
        print("CALLBOARD_STAFF_TOKEN is not set, so nobody can use the console or give staff's approvals.")
    sys.stdout.flush()


def _run(main: Coroutine[Any, Any, None]) -> None:
    if sys.platform == "win32":
        asyncio.run(main)
    else:
        import uvloop

        uvloop.run(main)
