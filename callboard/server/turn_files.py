"""The files that each turn wrote, as it wrote them. The store keeps those for forks."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping

from callboard.journal import records as r
from callboard.messages.files.client import FileClient
from callboard.messages.files.values import Access, File, Location, WorkspaceTerms
from callboard.runtime.conversation import Conversation
from callboard.runtime.reading.stored_sessions import stored_records
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State

Written = dict[str, dict[str, File]]
"""By turn, and then by path."""


async def written_in(chat: Conversation, workspace: str) -> Written:
    """For each turn that has ended. Background work counts for the turn that its outcome starts."""
    return await asyncio.to_thread(_written, State(chat.id), await stored_records(chat), workspace)


def contents(chat: Conversation, files: Mapping[str, File]) -> AsyncIterator[tuple[str, bytes]]:
    anywhere = Location(conversation=chat.id, space="", workspace=WorkspaceTerms())  # They go by digest.
    return FileClient(lambda _, request: chat.ask(request), anywhere).contents(files)


def _written(state: State, records: Iterable[r.Record], workspace: str) -> Written:
    changes: defaultdict[tuple[str | None, str], dict[str, File | None]] = defaultdict(dict)
    written: Written = {}
    for record in records:
        if isinstance(record, r.FilesWritten):
            changes[_writer(state, record), record.tree].update(record.changes)
        elif isinstance(record, r.Ended):
            # Only those of the member in control. Others may be behind a filter.
            session, turn = state.sessions.get(state.control or ""), state.current.id
            tree = f"{workspace} {(session.files if session else Access()).space}"
            written[turn] = {
                path: file
                for path, file in sorted(changes.pop((turn, tree), {}).items())
                if file and file.digest in state.files.contents and not path.endswith("/")
            }
        apply(state, record)
    return written


def _writer(state: State, write: r.FilesWritten) -> str | None:
    """The turn or the background work. None for the application."""
    if upload := state.files.uploads.get(write.write):
        return state.tree_of(job).id if (job := state.job(upload.job or "")) else None
    # Without contents, as for an empty file, no job is named. It is taken for the newest running call's.
    running = (
        (call.started_at or 0, tree.id)
        for tree in state.trees
        for job in tree.jobs.values()
        for call in job.calls.values()
        if call.started
    )
    return max(running, default=(0, None))[1]
