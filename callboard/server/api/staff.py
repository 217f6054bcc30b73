"""The routes that need the staff token."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request

from callboard.cluster.lifecycle.status import Status
from callboard.messages.events import Assignment, Delivery, Event, Summary
from callboard.messages.waits import Approval
from callboard.runtime.runtime import Standing
from callboard.server.api import shapes
from callboard.server.api.shapes import Chat, Forking, Named, PathId
from callboard.server.context import context_of, requester_of
from callboard.server.stored_events import approval_event
from callboard.team.chart import Chart


async def _only_staff(request: Request) -> None:
    requester_of(request).need_staff()


router = APIRouter(
    prefix="/api",
    tags=["staff"],
    dependencies=[shapes.TOKEN, Depends(_only_staff)],
    responses=shapes.FAILURES,
)


@router.get("/team")
async def get_team(request: Request) -> Chart:
    return context_of(request).runtime.chart


@router.get("/suggestions")
async def list_suggestions(request: Request) -> list[str]:
    """Messages that the console offers in a new conversation."""
    return list(context_of(request).suggestions)


@router.get("/status")
async def get_status(request: Request) -> Status:
    return await context_of(request).runtime.status()


@router.get("/approvals")
async def list_approvals(request: Request) -> list[Approval]:
    """Every undecided approval, oldest conversation first."""
    return await context_of(request).runtime.approvals()


@router.get("/conversations")
async def list_conversations(
    request: Request,
    status: Standing | None = None,
    before: Annotated[float | None, Query(allow_inf_nan=False)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> list[Summary]:
    """Newest first. For the next page, pass the last one's `updated_at` as `before`."""
    return await context_of(request).runtime.conversations(status=status, before=before, limit=limit)


@router.get("/conversations/{conversation}/assignments")
async def list_assignments(
    chat: Chat,
    longest: Annotated[int | None, Query(ge=1, description="Cut tasks and results to this length.")] = None,
) -> list[Assignment]:
    """Those of all turns, in the order in which they were given."""
    return [
        one.model_copy(update={"task": one.task[:longest], "result": one.result and one.result[:longest]})
        for one in await chat.assignments()
    ]


@router.post("/conversations/{conversation}/assignments/{assignment}/cancel", status_code=204)
async def cancel_assignment(chat: Chat, assignment: PathId) -> None:
    """Ends it and those below it. Its assigner is told, and the turn goes on."""
    await chat.cancel(assignment=shapes.unescaped(assignment))


@router.get("/conversations/{conversation}/deliveries/{envelope}")
async def get_delivery(chat: Chat, envelope: PathId) -> Delivery:
    """What a transfer carried, and what cleaning or a filter kept back."""
    return await chat.delivery(shapes.unescaped(envelope))


@router.get("/conversations/{conversation}/approvals/{approval}")
async def get_approval(chat: Chat, approval: PathId) -> Event:
    """The approval's `decision` event, or while it is undecided, its `approval` event."""
    return await approval_event(chat, approval)


@router.get("/conversations/{conversation}/export")
async def export_conversation(chat: Chat) -> dict[str, Any]:
    """The summary, transcript, data, events and assignments."""
    return await chat.export()


@router.post("/conversations/{conversation}/fork", status_code=201)
async def fork_conversation(chat: Chat, how: Forking | None = None) -> Named:
    how = how or Forking()
    return Named(id=(await chat.fork(how.id and shapes.unreserved(how.id), after=how.after)).id)


@router.delete("/conversations/{conversation}", status_code=204)
async def delete_conversation(chat: Chat) -> None:
    await chat.delete()
