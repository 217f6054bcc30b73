"""Committing what a tool did to files. Its result is saved first, and a write is known by its id.

So after a crash the write is simply sent again, also to the other shard that has an owner's memory.
"""

import time
from typing import Any

from callboard.actors import prompts
from callboard.actors.job import JobContext
from callboard.actors.session.exchanges import CallState
from callboard.actors.tools import outcomes
from callboard.messages.errors import CallboardError, Conflict, ConversationClosed, InvalidInput
from callboard.messages.files.client import FileClient
from callboard.team.tools import Tool

Refusal = tuple[int, CallboardError]
"""How many of the call's workspaces were written before one was refused, and why that was."""


async def commit(job: JobContext, call: CallState) -> Refusal | None:
    assert call.returned and call.returned.files
    for number, write in enumerate(call.returned.files):
        try:
            await FileClient(job.ask_about, write.location, job.id).write(write)
        except (Conflict, ConversationClosed, InvalidInput) as refusal:
            return number, refusal
    return None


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
        result = outcomes.held_result(job, call)
        text = prompts.files_refused(names, str(error), result.text)
        job.answer(call, "error", text, omitted=result.omitted, form="lost")
