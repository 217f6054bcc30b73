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
from callboard.messages.files.values import Location, WorkspaceTerms
from callboard.runtime.asking import Asker
from callboard.team.chart import Chart


def files_of(caller: Asker, chart: Chart, conversation: str, owner: str | None, name: str | None) -> Files:
    @asynccontextmanager
    async def committing() -> AsyncIterator[Draft]:
        # Asked each time, since control may have passed to a member with other files.
        found = await caller.ask(conversation, q.GetFileAccess(), owner=owner)
        workspace = chart.workspace(found.member, name)
        draft = Draft(
            FileClient(partial(_ask, caller), locate(workspace, found.access, conversation, found.owner))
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
    return await caller.ask(location.conversation, request, owner=location.owner)


async def export_files(caller: Asker, conversation: str, owner: str | None) -> list[dict[str, Any]]:
    """Every member's, with their contents. An owner's memory belongs to no one conversation."""
    found = []
    for tree in (await caller.ask(conversation, q.GetFileAccess(), owner=owner)).trees:
        name, _, space = tree.partition(" ")
        location = Location(
            conversation=conversation, owner=owner, space=space, workspace=WorkspaceTerms(name=name)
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
