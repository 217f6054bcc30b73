"""The files that each turn wrote, as it wrote them. The store keeps those for forks."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping

from callboard.actors.session import changes as c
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
    changes: defaultdict[tuple[str, str], dict[str, File | None]] = defaultdict(dict)
    written: Written = {}
    turn_of: dict[str, str] = {}
    writers: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for record in records:
        if isinstance(record, r.Saved):
            turn_of |= {id: state.tree_of(state.open_job(record.job)).id for id in _writes_announced(record)}
        elif isinstance(record, r.FilesWritten) and record.write in turn_of:
            changes[turn_of[record.write], record.tree].update(record.changes)
        elif isinstance(record, r.FilesWritten):
            # What is deleted or replaced from outside may have been wrong to show.
            for path, _ in record.changes:
                for own in (own for (_, tree), own in changes.items() if tree == record.tree):
                    own.pop(path, None)
                for turn in writers.pop((record.tree, path), ()):
                    del written[turn][path]
        elif isinstance(record, r.Ended):
            # Only those of the member in control. Others may be behind a filter.
            session, turn = state.sessions.get(state.control or ""), state.current.id
            tree = f"{workspace} {(session.files if session else Access()).space}"
            written[turn] = {
                path: file
                for path, file in sorted(changes.pop((turn, tree), {}).items())
                if file and file.digest in state.files.contents and not path.endswith("/")
            }
            for path in written[turn]:
                writers[tree, path].append(turn)
        apply(state, record)
    return written


def _writes_announced(step: r.Saved) -> Iterator[str]:
    """Their ids. A tool's result is saved with its changes before those are sent."""
    for change in c.CHANGES.unpack(step.progress.log) if b"returned" in step.progress.log else ():
        if isinstance(change, c.Returned):
            yield from (write.id for write in change.files or ())
