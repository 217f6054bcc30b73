"""What `callboard approvals` and `callboard pending` share: finding what waits, and answering it."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout
from dataclasses import dataclass

from callboard.cli.hints import command_line
from callboard.cli.options import WrongUsage, check_deployed
from callboard.cli.replies import exit_unless_done, print_reply
from callboard.cli.stores import reading
from callboard.cli.teams import opened_team
from callboard.cli.text import one_line
from callboard.messages.errors import TurnFailed
from callboard.messages.events import Reply
from callboard.messages.waits import Approval, Awaited, Pending
from callboard.runtime.blocking import BlockingRuntime
from callboard.runtime.conversation import Conversation
from callboard.runtime.runtime import Runtime
from callboard.supervisor.journal.sqlite import InUse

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
        attached = self.deployed and BlockingRuntime.attach(self.deployed, address=self.address)
        with attached or reading(self.team, self.store) as runtime:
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
                    reply = asyncio.run(
                        _answer(Runtime(loaded, address=self.address, store=self.store), awaited, how)
                    )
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
            f"{what} in its console and its API), or stop it first."
        ) from None


async def _fate(chat: Conversation, awaited: Awaited) -> str:
    results = [e async for e in chat.events() if e.type == "tool_result" and e.call == awaited.call]
    said = f": {one_line(results[-1].text)[:500]}" if results and results[-1].text else ""
    outcome = results[-1].outcome if results else "not_run"
    return f"The decision counted, and {awaited.tool} ended with the outcome {outcome!r}{said.rstrip('.')}."
