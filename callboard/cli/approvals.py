"""`callboard approvals`."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, redirect_stdout
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from callboard.cli.hints import command_line
from callboard.cli.incoming import parse_object
from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    JsonOption,
    LocalOption,
    OptionalTeam,
    StoreOption,
    WrongUsage,
    check_deployed,
)
from callboard.cli.replies import exit_unless_done, print_reply
from callboard.cli.stores import local_time, reading
from callboard.cli.teams import opened_team
from callboard.cli.text import as_json, call_text, one_line
from callboard.messages.errors import NotFound
from callboard.messages.events import Approval, Reply
from callboard.messages.requests import Browse
from callboard.runtime.runtime import Runtime


@dataclass(frozen=True)
class _Decision:
    approval: str
    approve: bool
    reason: str | None
    arguments: dict[str, Any] | None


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
    deployed: DeployedOption = None,
    json: JsonOption = False,
    store: StoreOption = None,
    address: AddressOption = None,
    local: LocalOption = False,
) -> None:
    """List the tool calls that wait for a person, or decide one."""
    decision = _decision(approve, deny, reason, arguments)
    check_deployed(deployed, team, store, local)
    pending = asyncio.run(_ask_deployed(deployed, address)) if deployed else _read(team, store)
    if not decision:
        _list(pending, json=json)
        return
    conversation = next((one.conversation for one in pending if one.id == decision.approval), None)
    if conversation is None:
        raise NotFound(
            f"No approval {decision.approval!r} is waiting. It may be decided already, or have lapsed."
        )
    with redirect_stdout(sys.stderr):  # What a tool prints is not the answer.
        if deployed:
            reply = asyncio.run(_decide(Runtime.attach(deployed, address=address), conversation, decision))
        elif team:
            with opened_team(team, local=local) as loaded:
                reply = asyncio.run(
                    _decide(Runtime(loaded, address=address, store=store), conversation, decision)
                )
        else:
            raise WrongUsage("Finishing the turn takes the team. Name it: callboard approvals TEAM ...")
    print_reply(reply, conversation, json=json)
    which = ["--deployed", deployed] if deployed else [team or ""]
    exit_unless_done(
        reply,
        lambda id: command_line(
            "approvals", *which, "--approve", id, store=store, address=address, local=local
        ),
    )


def _decision(
    approve: str | None, deny: str | None, reason: str | None, arguments: str | None
) -> _Decision | None:
    if approve is not None and deny is not None:
        raise WrongUsage("Give --approve or --deny, not both.")
    if (arguments is not None and approve is None) or (reason is not None and deny is None):
        raise WrongUsage("--arguments goes with --approve, and --reason with --deny.")
    edited = None if arguments is None else parse_object("--arguments", arguments)
    id = deny if approve is None else approve
    return None if id is None else _Decision(id, approve is not None, reason, edited)


def _read(team: str | None, store: str | None) -> list[Approval]:
    with reading(team, store) as journal:
        summaries = journal.browse(Browse(with_approvals=True))
    return [approval for summary in reversed(summaries) for approval in summary.approvals]


async def _ask_deployed(name: str, address: str | None) -> list[Approval]:
    async with Runtime.attach(name, address=address) as runtime:
        return await runtime.approvals()


async def _decide(
    opening: AbstractAsyncContextManager[Runtime], conversation: str, decision: _Decision
) -> Reply:
    async with opening as runtime:
        return await runtime.conversation(conversation).decide(
            decision.approval, approve=decision.approve, reason=decision.reason, arguments=decision.arguments
        )


def _list(pending: Sequence[Approval], *, json: bool) -> None:
    if json:
        print(as_json([approval.model_dump(mode="json") for approval in pending], indent=2))
        return
    if not pending:
        print("Nothing waits for approval.")
    for approval in pending:
        expiry = f", until {local_time(approval.expires_at)}" if approval.expires_at else ""
        print(f"{approval.id}  in {one_line(approval.conversation)}{expiry}")
        print(f"  {one_line(approval.agent)} wants to call {call_text(approval.tool, approval.arguments)}")
        if approval.reason:
            print(f"  {one_line(approval.reason)}")
