"""Every member's files in a conversation, for staff. A member behind a filter has files of its own."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict

from callboard.messages.errors import InvalidInput
from callboard.messages.files.client import FileClient
from callboard.messages.files.draft import Draft
from callboard.messages.files.files import Files
from callboard.messages.files.values import Location, Scope, WorkspaceTerms
from callboard.requests import GetFileAccess
from callboard.runtime.conversation import Conversation
from callboard.server.api.shapes import Chat
from callboard.server.context import context_of

router = APIRouter(prefix="/conversations/{conversation}/workspaces")


class ListedWorkspace(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    name: str
    scope: Scope
    holder: str | None
    """Set for files that are not those of the member in control. Empty for the conversation's first."""


@router.get("")
async def list_workspaces(request: Request, chat: Chat) -> list[ListedWorkspace]:
    """Pass a `name` as `workspace` to `/files`, with its `holder` if it has one."""
    found, agents = await chat.ask(GetFileAccess()), context_of(request).runtime.chart.agents
    scopes = {one.name: one.scope for agent in agents for one in agent.workspaces}
    own = [
        ListedWorkspace(name=name, scope=scope, holder=None)
        for name, scope in scopes.items()
        if scope == "conversation" or found.owner is not None
    ]
    return own + [
        ListedWorkspace(name=name, scope="conversation", holder=space)
        for name, _, space in (tree.partition(" ") for tree in found.trees)
        if name in scopes and space != found.access.space
    ]


def files_held_by(chat: Conversation, workspace: WorkspaceTerms, holder: str) -> Files:
    if workspace.scope != "conversation":
        raise InvalidInput(f"The workspace {workspace.name!r} is an owner's memory, so it takes no holder.")
    location = Location(conversation=chat.id, space=holder, workspace=workspace)
    client = FileClient(lambda _, request: chat.ask(request), location)

    @asynccontextmanager
    async def reading() -> AsyncIterator[Draft]:
        yield Draft(client, refusal="Another member's files can only be read.")

    return Files(reading)
