"""Committing what a tool did to files. Its result is saved first, and a write is known by its id.

So after a crash the write is simply sent again, also to the other shard that has an owner's memory.
"""

import time
from collections.abc import Sequence
from typing import Any

from callboard.actors import prompts
from callboard.actors.job import JobContext
from callboard.actors.session.exchanges import CallState
from callboard.actors.tools import outcomes
from callboard.messages.errors import CallboardError, Conflict, ConversationClosed, InvalidInput
from callboard.messages.files.client import FileClient
from callboard.messages.files.values import FileWrite
from callboard.team.tools import Tool

Refusal = tuple[int, CallboardError]
"""How many of the call's workspaces were written before one was refused, and why that was."""


async def commit(job: JobContext, call: CallState) -> Refusal | None:
    assert call.returned and call.returned.files
    for number, write in enumerate(call.returned.files):
        try:
            await FileClient(job.ask_about, write.location, job.id).write(write)
        except (Conflict, ConversationClosed, InvalidInput) as refusal:
            await _give_up(job, call.returned.files[number + 1 :])
            return number, refusal
    return None


async def _give_up(job: JobContext, writes: Sequence[FileWrite]) -> list[FileWrite]:
    """Gives those that do not stand, and now never will."""
    return [one for one in writes if await FileClient(job.ask_about, one.location).give_up(one.id)]


async def settle(job: JobContext) -> None:
    """Answers the calls whose files were on their way when the last job ended, as the store has it."""
    for call in job.session.exchange.unanswered if job.session.exchange else ():
        if call.stage != "writing":
            continue
        assert call.returned and call.returned.files
        tool = next((tool for tool in job.agent.tools if tool.name == call.call.name), None)
        lost = [one.location.workspace.name for one in await _give_up(job, call.returned.files)]
        if lost or call.returned.write:
            is_undone = len(lost) == len(call.returned.files) and bool(tool and tool.on_crash == "retry")
            names = lost + ["ctx.data"] * bool(call.returned.write)
            _refuse(job, call, names, prompts.ENDED_FIRST, may_repeat=is_undone)
        elif not (tool and tool.deferred):  # Nothing waits for the result of one that is.
            outcomes.merged(job, call, None)


def _refuse(
    job: JobContext, call: CallState, names: list[str], why: str, *, may_repeat: bool = False
) -> None:
    result = outcomes.held_result(job, call)
    text = prompts.files_refused(names, why, result.text)
    job.answer(call, "error", text, omitted=result.omitted, form=None if may_repeat else "lost")


def conclude(job: JobContext, call: CallState, refusal: Refusal | None) -> None:
    if not refusal:
        outcomes.after_files(job, call)
        return
    written, error = refusal
    tool: Any = job.toolset.get(call.call.name)
    call.first_conflict = call.first_conflict or time.monotonic()
    can_repeat = isinstance(tool, Tool) and tool.on_crash == "retry" and not (written or call.is_cancelled)
    if can_repeat and isinstance(error, Conflict) and time.monotonic() - call.first_conflict < tool.timeout:
        job.stage(call, "started")  # As after a crash, it runs again, now on the other's files.
    else:
        assert call.returned and call.returned.files
        names = [write.location.workspace.name for write in call.returned.files[written:]]
        _refuse(job, call, names, str(error))
