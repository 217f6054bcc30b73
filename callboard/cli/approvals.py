"""`callboard approvals`."""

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
from callboard.cli.text import arguments_in, as_json, call_text, one_line
from callboard.cli.text_input import parse_object
from callboard.messages.errors import NotFound
from callboard.messages.waits import Approval


def approvals(
    team: OptionalTeam = None,
    approve: Annotated[
        str | None, typer.Option(metavar="ID", help="Approve this call, and finish its turn.")
    ] = None,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="With --approve: replace all of the call's arguments.")
    ] = None,
    deny: Annotated[
        str | None, typer.Option(metavar="ID", help="Deny this call, and finish its turn.")
    ] = None,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="With --deny: tell the model why.")
    ] = None,
    by: ByOption = None,
    deployed: DeployedOption = None,
    json: JsonOption = False,
    store: StoreOption = None,
    address: AddressOption = None,
    local: LocalOption = False,
) -> None:
    """List the tool calls that wait for a person, or decide one."""
    if approve is not None and deny is not None:
        raise WrongUsage("Give --approve or --deny, not both.")
    if (arguments is not None and approve is None) or (reason is not None and deny is None):
        raise WrongUsage("--arguments goes with --approve, and --reason with --deny.")
    edited = None if arguments is None else parse_object("--arguments", arguments)
    inbox = Inbox(team, deployed, store, address, local)
    waiting, _ = inbox.read()
    if (id := deny if approve is None else approve) is None:
        _list(waiting, json=json)
    elif approval := next((one for one in waiting if one.id == id), None):
        inbox.answer(
            approval,
            lambda chat: chat.decide(id, approve=approve is not None, reason=reason, arguments=edited, by=by),
            json=json,
        )
    else:
        raise NotFound(f"No approval {id!r} is waiting. It may be decided already, or have lapsed.")


def _list(pending: Sequence[Approval], *, json: bool) -> None:
    if json:
        print(as_json([approval.model_dump(mode="json") for approval in pending], indent=2))
        return
    if not pending:
        print("Nothing waits for approval.")
    for approval in pending:
        expiry = f", until {local_time(approval.expires_at)}" if approval.expires_at else ""
        print(f"{approval.id}  in {one_line(approval.conversation)}{expiry}")
        print(
            f"  {one_line(approval.agent)} wants to call {call_text(approval.tool, arguments_in(approval))}"
        )
        if approval.reason:
            print(f"  {one_line(approval.reason)}")
