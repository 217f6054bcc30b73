"""`callboard pending`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from callboard.cli.inbox import Inbox
from callboard.cli.options import (
    AddressOption,
    ByOption,
    DeployedOption,
    JsonOption,
    LocalOption,
    OptionalTeam,
    StoreOption,
    WrongUsage,
)
from callboard.cli.stores import local_time
from callboard.cli.text import as_json, one_line, pending_text
from callboard.cli.text_input import parse_json
from callboard.messages.errors import Conflict, NotFound
from callboard.messages.waits import Pending


def pending(
    team: OptionalTeam = None,
    resolve: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Answer the call with this id or reference, and finish its turn."),
    ] = None,
    text: Annotated[
        str | None, typer.Option("--text", metavar="TEXT", help="A person's answer, or a result as text.")
    ] = None,
    result: Annotated[str | None, typer.Option(metavar="JSON", help="The result, as JSON.")] = None,
    error: Annotated[str | None, typer.Option(metavar="TEXT", help="Why there is no result.")] = None,
    handoff: Annotated[str | None, typer.Option(metavar="NAME", help="Give control to this member.")] = None,
    by: ByOption = None,
    deployed: DeployedOption = None,
    json: JsonOption = False,
    store: StoreOption = None,
    address: AddressOption = None,
    local: LocalOption = False,
) -> None:
    """List the calls that wait for a result or for a person, or resolve one."""
    answers = 3 - [text, result, error].count(None)
    if answers > 1 or (resolve is not None) != bool(answers or handoff):
        raise WrongUsage("--resolve goes with one of --text, --result and --error, or with --handoff.")
    value = text if result is None else parse_json("--result", result)
    inbox = Inbox(team, deployed, store, address, local)
    _, waiting = inbox.read()
    if resolve is None:
        _list(waiting, json=json)
        return
    found = [one for one in waiting if resolve in (one.id, one.reference)]
    if not found:
        raise NotFound(f"No call {resolve!r} is pending. It may be resolved already, or have lapsed.")
    if len(found) > 1:
        raise Conflict(f"{len(found)} pending calls have the reference {resolve!r}. Name one by its id.")
    inbox.answer(
        found[0],
        lambda chat: chat.resolve(found[0].id, value, error=error, handoff=handoff, by=by),
        json=json,
    )


def _list(waiting: Sequence[Pending], *, json: bool) -> None:
    if json:
        print(as_json([one.model_dump(mode="json") for one in waiting], indent=2))
        return
    if not waiting:
        print("No call is pending.")
    for one in waiting:
        expiry = f", until {local_time(one.expires_at)}" if one.expires_at else ""
        print(f"{one.id}  in {one_line(one.conversation)}, since {local_time(one.created_at)}{expiry}")
        print(f"  {one_line(one.agent)} {pending_text(one)}")
