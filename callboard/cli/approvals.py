"""`callboard approvals`."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from callboard.cli.hints import command_line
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
from callboard.cli.text_input import parse_object
from callboard.messages.errors import NotFound, TurnFailed
from callboard.messages.events import Reply
from callboard.messages.requests import Browse
from callboard.messages.waits import Approval
from callboard.runtime.conversation import Conversation
from callboard.runtime.runtime import Runtime
from callboard.supervisor.journal.sqlite import InUse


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
    approval = next((one for one in pending if one.id == decision.approval), None)
    if approval is None:
        raise NotFound(
            f"No approval {decision.approval!r} is waiting. It may be decided already, or have lapsed."
        )
    with redirect_stdout(sys.stderr):  # What a tool prints is not the answer.
        if deployed:
            reply = asyncio.run(_decide(Runtime.attach(deployed, address=address), approval, decision))
        elif team:
            with opened_team(team, address, local=local) as loaded:
                reply = asyncio.run(
                    _decide(Runtime(loaded, address=address, store=store), approval, decision)
                )
        else:
            raise WrongUsage("Finishing the turn takes the team. Name it: callboard approvals TEAM ...")
    print_reply(reply, approval.conversation, json=json)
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


async def _decide(runtime: Runtime, approval: Approval, decision: _Decision) -> Reply:
    try:
        async with runtime:
            chat = runtime.conversation(approval.conversation)
            try:
                return await chat.decide(
                    approval.id,
                    approve=decision.approve,
                    reason=decision.reason,
                    arguments=decision.arguments,
                )
            except TurnFailed as failure:
                # Shown only the error, a person might well do by hand what the tool has already done.
                fate, again = (
                    await _fate(chat, approval),
                    f"Retry conversation {chat.id!r} to go on from there.",
                )
                raise TurnFailed(f"{fate} Then the turn failed. {failure}\n  {again}") from None
    except InUse:
        raise InUse(
            "Nothing was decided, because the team is running elsewhere. Decide there (a server has the "
            "approval in its console and its API), or stop it first."
        ) from None


async def _fate(chat: Conversation, approval: Approval) -> str:
    results = [e async for e in chat.events() if e.type == "tool_result" and e.call == approval.call]
    said = f": {one_line(results[-1].text)[:500]}" if results and results[-1].text else ""
    outcome = results[-1].outcome if results else "not_run"
    return f"The decision counted, and {approval.tool} ended with the outcome {outcome!r}{said.rstrip('.')}."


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
