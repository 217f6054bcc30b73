"""Deciding whether a write to files stands. It does as a whole or not at all."""

from collections.abc import Iterator

from callboard.journal import records as r
from callboard.messages.errors import Conflict, ConversationClosed, InvalidInput, NotFound
from callboard.messages.files import paths
from callboard.messages.files.draft import check_file, check_room
from callboard.messages.files.values import ABSENT, FileWrite
from callboard.messages.ownership import Ownership
from callboard.messages.requests import PutContents, WriteFiles
from callboard.supervisor.routing.file_state import Tree
from callboard.supervisor.routing.state import State

_GIVEN_UP = "The write was given up."


def upload(state: State, request: PutContents) -> Iterator[r.Record]:
    _check_writer(state, request.job)
    if request.write in state.files.given_up:
        raise Conflict(_GIVEN_UP)
    digests = tuple(dict.fromkeys(digest for digest, _, _ in request.parts))
    yield r.ContentsUploaded(write=request.write, digests=digests, job=request.job)


def write(state: State, request: WriteFiles) -> Iterator[r.Record]:
    write, key = request.write, request.write.location.tree
    if state.files.stands(write) or (
        not write.changes and (write.id in state.files.given_up or not state.exists)
    ):
        return
    if write.changes:
        _check_writer(state, request.job)
        _check(state, state.files.trees.get(key) or Tree(""), write)
        if write.id in state.files.given_up:
            raise Conflict(_GIVEN_UP)
    yield r.FilesWritten(
        write=write.id, tree=key, changes=tuple((path, file) for path, file, _ in write.changes)
    )


def while_stopped(
    state: State, request: PutContents | WriteFiles, now: float, whose: Ownership
) -> Iterator[r.Record]:
    """In a store that no team runs on. Nothing else moves, and no open turn is charged the time."""
    if records := list(upload(state, request) if isinstance(request, PutContents) else write(state, request)):
        is_new = not state.exists
        yield r.Clock(at=max(now, state.now), counted=False)
        yield from [r.Owned(**whose._asdict())] if any(whose) and is_new else []
        yield from records
        yield from remove_unused(state)


def _check_writer(state: State, job: str | None) -> None:
    if state.closed and job is None:
        raise ConversationClosed(f"Conversation {state.id!r} is closed, so its files can only be read.")
    if job is not None and not state.job(job):
        raise NotFound("The work that wrote these files is over.")


def _check(state: State, tree: Tree, write: FileWrite) -> None:
    count, size = len(tree.files), tree.size
    for path, file, expected in write.changes:
        old = tree.files.get(path)
        if expected not in (None, old.digest if old else ABSENT):
            raise Conflict(f"The file {path!r} was changed by someone else meanwhile.")
        if file and not (old or paths.is_clean(path)):
            raise InvalidInput(f"{path!r:.200} is no path in a workspace.")
        if file and file.size and file.digest not in state.files.contents:
            raise Conflict(f"The content of {path!r} is no longer in the store.")
        check_file(path, file.size if file else 0)
        count, size = (
            count + bool(file) - bool(old),
            size + (file.size if file else 0) - (old.size if old else 0),
        )
    # One whose limit was lowered can still be emptied.
    check_room(
        write.location.workspace, count if count > len(tree.files) else 0, size if size > tree.size else 0
    )
    _check_folders(tree, {path: bool(file) for path, file, _ in write.changes})


def _check_folders(tree: Tree, exists: dict[str, bool]) -> None:
    """No path may be both a file and a folder."""
    below: dict[str, int] = {}
    for path, is_there in exists.items():
        for folder in paths.folders_of(path) if is_there != (path in tree.files) else ():
            below[folder] = below.get(folder, tree.folders.get(folder, 0)) + (1 if is_there else -1)
    for path in {*below, *exists}:
        if exists.get(path, path in tree.files) and below.get(path, tree.folders.get(path)):
            raise InvalidInput(f"{path!r} cannot be both a file and a folder.")


def remove_unused(state: State) -> Iterator[r.Record]:
    for id, one in list(state.files.uploads.items()):
        if one.expires_at <= state.now or (one.job and not state.job(one.job)):
            yield r.FilesWritten(write=id, tree="", changes=())
    if state.files.unused:
        yield r.ContentsRemoved(digests=tuple(sorted(state.files.unused)))
