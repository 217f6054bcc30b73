"""A conversation's files, for whoever may use the conversation."""

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel
from starlette.responses import Response

from callboard.messages.errors import InvalidInput, NotFound
from callboard.messages.files.files import Files
from callboard.server import turn_files
from callboard.server.api import shapes
from callboard.server.api.shapes import Chat
from callboard.server.api.workspaces import files_held_by
from callboard.server.context import context_of, requester_of

router = APIRouter(
    prefix="/api/conversations/{conversation}/files",
    tags=["files"],
    dependencies=[shapes.TOKEN],
    responses=shapes.FAILURES,
)

BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class ListedFile(BaseModel):
    path: str
    size: int
    sha256: str
    changed_at: float


async def _files(
    request: Request,
    chat: Chat,
    workspace: Annotated[str | None, Query(description="Staff only. Another than the default.")] = None,
    holder: Annotated[
        str | None, Query(description="Staff only, to read. As `/workspaces` gives it.")
    ] = None,
) -> Files:
    if workspace is not None or holder is not None:
        requester_of(request).need_staff("Naming a workspace")
    chart = context_of(request).runtime.chart
    if not chart.has_served_workspace:
        requester_of(request).need_staff("Using files, in a team that has no workspace for them,")
    if request.method == "PUT" and chart.guards_served_workspace:
        requester_of(request).need_staff("Attach the file to a message. Adding one past the input guardrails")
    if holder is not None:
        return files_held_by(chat, chart.workspace(None, workspace), holder)
    return chat.workspace(workspace or chart.served_workspace)


ChosenFiles = Annotated[Files, Depends(_files)]


@router.get("")
async def list_files(files: ChosenFiles, folder: str = "") -> list[ListedFile]:
    """Those of the member in control, sorted by path."""
    return [
        ListedFile(path=path, size=file.size, sha256=file.digest, changed_at=file.changed_at)
        for path, file in (await files.details(folder)).items()
    ]


@router.get("/{path:path}", response_class=Response, responses={200: {"content": BYTES}})
async def get_file(
    request: Request,
    chat: Chat,
    files: ChosenFiles,
    path: str,
    turn: Annotated[str | None, Query(description="For the file as this turn wrote it.")] = None,
) -> Response:
    """Always as a download, so that no browser runs what an agent has written."""
    path = shapes.unescaped(path)
    content = await (files.get(path) if turn is None else _as_written(request, chat, turn, path))
    name = {"content-disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2], safe='')}"}
    return Response(content, headers=name, media_type="application/octet-stream")


async def _as_written(request: Request, chat: Chat, turn: str, path: str) -> bytes:
    if request.query_params.keys() & {"workspace", "holder"}:
        raise InvalidInput("turn goes only with the default workspace.")
    written = await turn_files.written_in(chat, context_of(request).runtime.chart.served_workspace)
    if not (file := written.get(turn, {}).get(path)):
        raise NotFound(f"No finished turn {turn!r:.200} wrote the file {path!r:.200}.")
    return (await anext(turn_files.contents(chat, {path: file})))[1]


@router.put("/{path:path}", status_code=204, openapi_extra={"requestBody": {"content": BYTES}})
async def put_file(request: Request, files: ChosenFiles, path: str) -> None:
    """The body is the content. This works before the first message too."""
    await files.put(shapes.unescaped(path), await request.body())


@router.delete("/{path:path}", status_code=204)
async def delete_file(files: ChosenFiles, path: str) -> None:
    await files.delete(shapes.unescaped(path))
