"""`callboard tell`."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from callboard.cli.inbox import Inbox
from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    LocalOption,
    StoreOption,
    WrongUsage,
    check_deployed,
)
from callboard.cli.teams import opened_team, reading
from callboard.cli.text import one_line
from callboard.cli.text_input import load_env
from callboard.cli.turns.replies import exit_unless_done, print_reply, unfinished_text
from callboard.journal.base import InUse
from callboard.messages.errors import CallboardError, Conflict, NotFound
from callboard.messages.events import Assignment
from callboard.requests import ListEvents
from callboard.runtime.blocking import BlockingRuntime

_SERVER_SECONDS = 60


def tell(
    conversation: Annotated[
        str, typer.Option("--conversation", "-c", metavar="ID", help="The conversation that it works in.")
    ],
    to: Annotated[str, typer.Option(metavar="WORKER", help="Its handle, or its assignment's id.")],
    text: Annotated[str, typer.Option("--text", metavar="TEXT", help="What it reads before its next step.")],
    team: Annotated[
        str | None,
        typer.Argument(metavar="[TEAM]", help="A team that is stopped. It is run to finish the work."),
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Who says it, for the record.")] = None,
    server: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="In place of TEAM: a `callboard serve`. Needs CALLBOARD_STAFF_TOKEN."
        ),
    ] = None,
    deployed: DeployedOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
    local: LocalOption = False,
) -> None:
    """Correct a worker that has not ended yet."""
    check_deployed(deployed, team, store, local)
    if not text.strip():
        raise WrongUsage("--text is empty.")
    if server and any((team, deployed, store, address, local, by)):
        raise WrongUsage("--server goes only with -c, --to and --text. The server records the token's name.")
    if server:
        _post(server, conversation, to, text)
        _confirm(to)
    elif deployed:
        with BlockingRuntime.attach(deployed, address=address) as runtime:
            runtime.conversation(conversation).tell(to, text, by=by)
        _confirm(to)
    elif team:
        _tell_and_finish(Inbox(team, None, store, address, local), conversation, to, text, by)
    else:
        raise WrongUsage("Say where the team is: give TEAM, --server URL or --deployed NAME.")


def _confirm(worker: str) -> None:
    print(f"Sent. {one_line(worker)} reads it before its next step.", file=sys.stderr)


def _post(server: str, conversation: str, worker: str, text: str) -> None:
    import httpx2  # Slow to import.

    load_env(Path.cwd())
    token = os.environ.get("CALLBOARD_STAFF_TOKEN", "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise CallboardError("Set CALLBOARD_STAFF_TOKEN to one of the server's staff tokens.")
    path = f"/api/conversations/{quote(conversation, safe='')}/assignments/{quote(worker, safe='')}/tell"
    try:
        answer = httpx2.post(
            server.partition("#")[0].rstrip("/") + path,  # The console's address may be pasted whole.
            json={"text": text},
            headers={"authorization": f"Bearer {token}"},
            timeout=_SERVER_SECONDS,
        )
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise CallboardError(f"The server gave no answer: {error}") from None
    if answer.status_code != 202:
        try:
            raise CallboardError(answer.json()["error"]["message"])
        except (ValueError, LookupError, TypeError):
            raise CallboardError(
                f"The answer, a {answer.status_code}, is not from a Callboard server."
            ) from None


def _tell_and_finish(where: Inbox, conversation: str, worker: str, text: str, by: str | None) -> None:
    """To start the team is to resume its work. Stopping it again at once would cut off running tools."""
    assert where.team
    with reading(where.team, where.store) as stored:
        _check_open(stored.conversation(conversation).assignments(), worker)
    try:
        with (
            redirect_stdout(sys.stderr),  # What a tool prints is not the answer.
            opened_team(where.team, where.address, local=where.local) as loaded,
            BlockingRuntime(loaded, address=where.address, store=where.store, take_over=False) as runtime,
        ):
            chat = runtime.conversation(conversation)
            envelope = chat.tell(worker, text, by=by)
            _confirm(worker)
            told = next(event for event in chat.ask(ListEvents()) if event.envelope == envelope)
            reply = chat.wait(told.turn)
            if left := unfinished_text(chat.summary()):
                print(left)
    except InUse:
        raise InUse(
            "Nothing was sent, because the team is running elsewhere. In its chat, type /tell. For a server, "
            "give --server URL, and for a deployment, --deployed NAME --address ADDRESS."
        ) from None
    print_reply(reply, conversation, json=False)
    exit_unless_done(reply, where.command)


def _check_open(assignments: tuple[Assignment, ...], name: str) -> None:
    """Refused now, a wrong name resumes no work."""
    named = [one for one in assignments if name in (one.id, one.handle)]
    if not named:
        raise NotFound(
            f"There is no worker {name!r}. To list them, use `callboard show -c ID --assignments`."
        )
    if all(one.ended_at is not None for one in named):
        raise Conflict(f"The assignment {name!r} has ended as {named[-1].status!r}, so it was told nothing.")
