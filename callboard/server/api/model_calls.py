"""What each model of a conversation was shown, for staff."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict

from callboard.actors.session.changes import CHANGES, Prompted
from callboard.journal.records import Record, Saved
from callboard.messages.errors import FailureCode
from callboard.messages.model_calls import RecordedCall
from callboard.messages.usage import Usage
from callboard.runtime.reading.stored_sessions import StoredSessions, stored_records
from callboard.server.api.shapes import Chat, without_content

router = APIRouter(prefix="/conversations/{conversation}/model-calls")


class CallOutline(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    number: int
    turn: str
    agent: str
    assignment: str | None
    at: float
    after: int
    """The `seq` of the last event before the call ended. What it said and called comes after that."""
    purpose: Literal["step", "summary"]
    error: FailureCode | None
    usage: Usage
    seconds: float | None
    waited: float


@router.get("")
async def list_model_calls(
    chat: Chat,
    start: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    brief: Annotated[bool, Query(description="Leave out the instructions, tools and items.")] = False,
) -> list[RecordedCall]:
    """What each model was shown, and what it answered. Embedded attachments come without their content."""
    calls = await chat.model_calls(start=start, limit=limit)
    if brief:
        return [call.model_copy(update=dict.fromkeys(("instructions", "tools", "items"))) for call in calls]
    return [
        call.model_copy(update={"items": call.items and tuple(map(without_content, call.items))})
        for call in calls
    ]


@router.get("/outline")
async def outline_model_calls(chat: Chat) -> list[CallOutline]:
    """All the calls, without what was said in them. Pass one's `number` as `start` to read it."""
    records = await stored_records(chat)
    return await asyncio.to_thread(lambda: list(_outlines(chat.id, records)))


def _outlines(conversation: str, records: Sequence[Record]) -> Iterator[CallOutline]:
    stored = StoredSessions(conversation)
    state = stored.state
    steps = (
        (record, usage)
        for record in stored.records(records)
        if isinstance(record, Saved) and (usage := record.progress.usage)
    )
    for number, (step, usage) in enumerate(steps):
        job = state.open_job(step.job)
        prompted = next((one for one in CHANGES.unpack(step.progress.log) if isinstance(one, Prompted)), None)
        yield CallOutline(
            number=number,
            turn=state.tree_of(job).id,
            agent=job.agent,
            assignment=job.assignment_id,
            at=state.now,
            after=len(state.events),
            purpose="summary" if prompted and prompted.summarised else "step",
            error=prompted.error if prompted else None,
            usage=usage,
            seconds=prompted.ms / 1_000 if prompted else None,
            waited=(prompted.waited_ms or 0) / 1_000 if prompted else 0,
        )
