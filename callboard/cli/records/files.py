"""`callboard files`. It starts no agent, so it needs no key and resumes no work."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    JsonOption,
    OptionalTeam,
    StoreOption,
    WrongUsage,
    check_deployed,
)
from callboard.cli.teams import load_team, local_time
from callboard.cli.text import aligned, as_json, one_line
from callboard.journal.base import InUse
from callboard.messages.errors import InvalidInput, NotFound
from callboard.messages.files import disk
from callboard.messages.files.draft import check_file
from callboard.messages.files.values import DEFAULT_WORKSPACE, FileWrite, Location, WorkspaceTerms
from callboard.messages.values import new_id
from callboard.requests import GetFileAccess, PutContents, WriteFiles
from callboard.runtime.blocking import BlockingConversation, BlockingFiles, BlockingRuntime


def files(
    conversation: Annotated[str, typer.Option("--conversation", "-c", metavar="ID", help="Whose files.")],
    team: OptionalTeam = None,
    put: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE|FOLDER", help="Add this file, or all that is in this folder. Repeatable."),
    ] = None,
    to: Annotated[
        str | None, typer.Option(metavar="PATH", help="With --put FILE: its path, or its folder/.")
    ] = None,
    get: Annotated[str | None, typer.Option(metavar="PATH", help="Print this file.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write all files into this.")] = None,
    workspace: Annotated[str | None, typer.Option(metavar="NAME", help="Another than the default.")] = None,
    owner: Annotated[
        str | None, typer.Option(metavar="NAME", help="The owner of a conversation that this begins.")
    ] = None,
    json: JsonOption = False,
    deployed: DeployedOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
) -> None:
    """List a conversation's files, add some, or get them."""
    check_deployed(deployed, team, store)
    if sum(one is not None for one in (put or None, get, save)) > 1:
        raise WrongUsage("Give only one of --put, --get and --save.")
    if put and not (team or deployed):
        raise WrongUsage("--put needs TEAM or --deployed, since the team sets the limits.")
    if workspace not in (None, DEFAULT_WORKSPACE) and not (team or deployed):
        raise WrongUsage("--workspace needs TEAM or --deployed, since the team declares its workspaces.")
    _check_sources(put or [], to)
    with _opened(team, deployed, store, address, write=bool(put)) as runtime:
        chat = (
            runtime.conversation(conversation, owner=owner) if owner else runtime.conversation(conversation)
        )
        chosen = chat.workspace(workspace)
        if put:
            for source in put:
                _put(chosen, source, to)
            if owner:
                _begin(chat)
            return
        chat.summary()  # A mistyped id must not look like an empty workspace.
        if not (team or deployed or workspace):
            names = {tree.partition(" ")[0] for tree in chat.ask(GetFileAccess()).trees}
            if names and DEFAULT_WORKSPACE not in names:
                raise WrongUsage(f"Give TEAM or --deployed. The files are in: {', '.join(sorted(names))}.")
        if get is not None:
            sys.stdout.buffer.write(chosen.get(get))
        elif save:
            chosen.save(save)
        else:
            _list(chosen, json=json)


@contextmanager
def _opened(
    team: str | None, deployed: str | None, store: str | None, address: str | None, *, write: bool
) -> Iterator[BlockingRuntime]:
    try:
        with (
            BlockingRuntime.attach(deployed, address=address)
            if deployed
            else BlockingRuntime.open_store(load_team(team) if team else None, store, write=write)
        ) as runtime:
            yield runtime
    except InUse:
        raise InUse(
            "Nothing was added, because the team is running elsewhere. Use --deployed NAME, or a server's "
            "PUT /api/conversations/ID/files/PATH."
        ) from None


def _check_sources(sources: list[Path], to: str | None) -> None:
    taken: dict[str, Path] = {}
    for source in sources:
        if not source.exists():
            raise InvalidInput(f"There is no file or folder {source}.")
        for path in _paths_in(source) if len(sources) > 1 else ():
            if taken.setdefault(path, source) != source:
                raise WrongUsage(f"Both {taken[path]} and {source} would become {path}.")
    if to is not None and not (sources and all(source.is_file() for source in sources)):
        raise WrongUsage("--to goes with --put FILE.")
    if to and len(sources) > 1 and not to.endswith("/"):
        raise WrongUsage(f"For several files, --to is a folder, as in {to}/.")


def _paths_in(source: Path) -> list[str]:
    if not source.is_dir():
        return [source.name]
    try:
        return [path for path, *_ in disk.walk(str(source), lambda *_: None) if not path.endswith("/")]
    except OSError as error:
        raise InvalidInput(f"{error.filename or source} cannot be read: {error.strerror}.") from None


def _begin(chat: BlockingConversation) -> None:
    """An owner's memory is stored apart. With no team running, only a write begins the conversation."""
    try:
        chat.summary()
    except NotFound:
        chat.ask(PutContents(write=(id := new_id("write")), parts=()))
        here = Location(conversation=chat.id, space="", workspace=WorkspaceTerms())
        chat.ask(WriteFiles(write=FileWrite(id=id, location=here, changes=())))


def _put(chosen: BlockingFiles, source: Path, path: str | None) -> None:
    if source.is_dir():
        chosen.put_folder(source)
        return
    try:
        check_file(source.name, source.stat().st_size)
        content = source.read_bytes()
    except OSError as error:
        raise InvalidInput(f"{source} cannot be read: {error.strerror}.") from None
    chosen.put(f"{path or ''}{source.name}" if not path or path.endswith("/") else path, content)


def _list(chosen: BlockingFiles, *, json: bool) -> None:
    found = chosen.details().items()
    if json:
        listed = [
            {"path": path, "size": file.size, "sha256": file.digest, "changed_at": file.changed_at}
            for path, file in found
        ]
        print(as_json(listed, indent=2))
    elif found:
        rows = [(f"{file.size:,}", local_time(file.changed_at), one_line(path)) for path, file in found]
        print(*aligned([("BYTES", "CHANGED", "PATH"), *rows]), sep="\n")
    else:
        print("There are no files.")
