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
from callboard.messages.errors import InvalidInput
from callboard.messages.files.draft import check_file
from callboard.runtime.blocking import BlockingFiles, BlockingRuntime


def files(
    conversation: Annotated[str, typer.Option("--conversation", "-c", metavar="ID", help="Whose files.")],
    team: OptionalTeam = None,
    put: Annotated[
        Path | None, typer.Option(metavar="FILE|FOLDER", help="Add this file, or all that is in this folder.")
    ] = None,
    to: Annotated[
        str | None, typer.Option(metavar="PATH", help="With --put FILE: its path in the workspace.")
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
    if sum(one is not None for one in (put, get, save)) > 1:
        raise WrongUsage("Give only one of --put, --get and --save.")
    if put and not (team or deployed):
        raise WrongUsage("--put needs TEAM or --deployed, since the team sets the limits.")
    if put and not put.exists():
        raise InvalidInput(f"There is no file or folder {put}.")
    if to is not None and not (put and put.is_file()):
        raise WrongUsage("--to goes with --put FILE.")
    with _opened(team, deployed, store, address, write=bool(put)) as runtime:
        chat = (
            runtime.conversation(conversation, owner=owner) if owner else runtime.conversation(conversation)
        )
        chosen = chat.workspace(workspace)
        if put:
            _put(chosen, put, to)
            return
        chat.summary()  # A mistyped id must not look like an empty workspace.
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
