"""`callboard approvals` and `callboard pending`: finding what waits, and answering it."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Annotated

import typer

from callboard.cli.options import (
    AddressOption,
    ByOption,
    DeployedOption,
    JsonOption,
    LocalOption,
    OptionalTeam,
    StoreOption,
    WrongUsage,
    check_deployed,
)
from callboard.cli.teams import attached_or_stored, local_time, opened_team
from callboard.cli.text import arguments_in, as_json, call_text, one_line, pending_text
from callboard.cli.text_input import parse_json, parse_object
from callboard.cli.turns.replies import command_line, exit_unless_done, print_reply
from callboard.journal.base import InUse
from callboard.messages.errors import Conflict, NotFound, TurnFailed
from callboard.messages.events import Reply
from callboard.messages.waits import Approval, Awaited, Pending
from callboard.runtime.conversation import Conversation
from callboard.runtime.runtime import Runtime

Answering = Callable[[Conversation], Awaitable[Reply]]


@dataclass(frozen=True)
class Inbox:
    """That of a deployment, or of a team's store."""

    team: str | None
    deployed: str | None
    store: str | None
    address: str | None
    local: bool

    def __post_init__(self) -> None:
        check_deployed(self.deployed, self.team, self.store, self.local)

    def read(self) -> tuple[list[Approval], list[Pending]]:
        with attached_or_stored(self.team, self.store, self.deployed, self.address) as runtime:
            return runtime.approvals(), runtime.pending()

    def answer(self, awaited: Awaited, how: Answering, *, json: bool) -> None:
        """Finishes the turn, prints its reply, and exits as `callboard run` would."""
        with redirect_stdout(sys.stderr):  # What a tool prints is not the answer.
            if self.deployed:
                reply = asyncio.run(
                    _answer(Runtime.attach(self.deployed, address=self.address), awaited, how)
                )
            elif self.team:
                with opened_team(self.team, self.address, local=self.local) as loaded:
                    runtime = Runtime(loaded, address=self.address, store=self.store, take_over=False)
                    reply = asyncio.run(_answer(runtime, awaited, how))
            else:
                command = "approvals" if isinstance(awaited, Approval) else "pending"
                raise WrongUsage(f"Finishing the turn takes the team. Name it: callboard {command} TEAM ...")
        print_reply(reply, awaited.conversation, json=json)
        exit_unless_done(reply, self.command)

    def command(self, name: str, *options: str) -> str:
        which = ["--deployed", self.deployed] if self.deployed else [self.team or ""]
        return command_line(name, *which, *options, store=self.store, address=self.address, local=self.local)


async def _answer(runtime: Runtime, awaited: Awaited, how: Answering) -> Reply:
    is_approval = isinstance(awaited, Approval)
    try:
        async with runtime:
            chat = runtime.conversation(awaited.conversation)
            try:
                return await how(chat)
            except TurnFailed as failure:
                # Shown only the error, a person might well do by hand what the tool has already done.
                fate = await _fate(chat, awaited) if is_approval else "The answer counted."
                again = f"Retry conversation {chat.id!r} to go on from there."
                raise TurnFailed(f"{fate} Then the turn failed. {failure}\n  {again}") from None
    except InUse:
        done, do, what = ("decided", "Decide", "approval") if is_approval else ("resolved", "Resolve", "call")
        raise InUse(
            f"Nothing was {done}, because the team is running elsewhere. {do} there (a server has the "
            f"{what} in its console and its API, and a deployment takes --deployed NAME --address ADDRESS), "
            "or stop it first."
        ) from None


async def _fate(chat: Conversation, awaited: Awaited) -> str:
    results = [e async for e in chat.events() if e.type == "tool_result" and e.call == awaited.call]
    said = f": {one_line(results[-1].text)[:500]}" if results and results[-1].text else ""
    outcome = results[-1].outcome if results else "not_run"
    return f"The decision counted, and {awaited.tool} ended with the outcome {outcome!r}{said.rstrip('.')}."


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
        _list_approvals(waiting, json=json)
    elif approval := next((one for one in waiting if one.id == id), None):
        inbox.answer(
            approval,
            lambda chat: chat.decide(id, approve=approve is not None, reason=reason, arguments=edited, by=by),
            json=json,
        )
    else:
        raise NotFound(f"No approval {id!r} is waiting. It may be decided already, or have lapsed.")


def _list_approvals(pending: Sequence[Approval], *, json: bool) -> None:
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
        _list_pending(waiting, json=json)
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


def _list_pending(waiting: Sequence[Pending], *, json: bool) -> None:
    if json:
        print(as_json([one.model_dump(mode="json") for one in waiting], indent=2))
        return
    if not waiting:
        print("No call is pending.")
    for one in waiting:
        expiry = f", until {local_time(one.expires_at)}" if one.expires_at else ""
        print(f"{one.id}  in {one_line(one.conversation)}, since {local_time(one.created_at)}{expiry}")
        print(f"  {one_line(one.agent)} {pending_text(one)}")
