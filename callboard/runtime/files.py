"""A conversation's files, from the application's side."""

import base64
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from callboard.messages import requests as q
from callboard.messages.files.client import FileClient, locate
from callboard.messages.files.draft import Draft
from callboard.messages.files.files import Files
from callboard.messages.files.values import Access, Location, WorkspaceTerms
from callboard.messages.ownership import Ownership
from callboard.runtime.asking import Asker
from callboard.team.chart import Chart


def files_of(
    caller: Asker, chart: Chart, conversation: str, whose: Ownership, name: str | None, holder: str | None
) -> Files:
    @asynccontextmanager
    async def committing() -> AsyncIterator[Draft]:
        # Asked each time, since control may have passed to a member with other files.
        found = await caller.ask(conversation, q.GetFileAccess(), whose=whose)
        workspace = chart.workspace(holder or found.member, name)
        access = found.access if holder is None else Access(space=holder, member=holder)
        draft = Draft(
            FileClient(
                partial(_ask, caller),
                locate(workspace, access, conversation, Ownership(found.owner, found.tenant)),
            )
        )
        try:
            yield draft
        except Exception:
            await draft.discard()
            raise
        if write := await draft.finish():
            await draft.client.write(write)

    return Files(committing)


async def _ask(caller: Asker, location: Location, request: q.Request[Any]) -> Any:
    return await caller.ask(location.conversation, request, whose=Ownership(location.owner, location.tenant))


async def export_files(caller: Asker, conversation: str, whose: Ownership) -> list[dict[str, Any]]:
    """Every member's, with their contents. An owner's memory belongs to no one conversation."""
    found = []
    for tree in (await caller.ask(conversation, q.GetFileAccess(), whose=whose)).trees:
        name, _, space = tree.partition(" ")
        location = Location(
            conversation=conversation, space=space, workspace=WorkspaceTerms(name=name), **whose._asdict()
        )
        client = FileClient(partial(_ask, caller), location)
        files = {
            path: file for path, file in sorted((await client.listing()).items()) if not path.endswith("/")
        }
        async for path, content in client.contents(files):
            found.append({"workspace": name, "holder": space or None, "path": path, **_as_json(content)})
    return found


def _as_json(content: bytes) -> dict[str, str]:
    try:
        return {"text": content.decode()}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(content).decode()}
