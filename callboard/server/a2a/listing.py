"""`ListTasks`: the turns of a requester's conversations, the one that changed last first."""

from collections import defaultdict

from a2a import types as a2a
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.errors import InvalidParamsError
from a2a.utils.task import (
    ListTasksCursor,
    decode_list_tasks_cursor,
    encode_list_tasks_cursor,
    validate_page_size,
)

from callboard.messages.errors import NotFound
from callboard.messages.events import Event, Summary
from callboard.runtime.conversation import Conversation
from callboard.runtime.inputs import ANYONE
from callboard.runtime.runtime import Runtime
from callboard.server.a2a import tasks
from callboard.server.requester import Requester
from callboard.server.stored_events import outlines, stored_events
from callboard.server.turn_state import TurnState, named_conversation

CONVERSATIONS = 1_000
"""Without a context, only so many of the newest are looked at."""


async def page_of(
    runtime: Runtime, requester: Requester, wanted: a2a.ListTasksRequest
) -> tuple[list[TurnState], a2a.ListTasksResponse]:
    """The turns, and the response that lacks only their tasks."""
    size = wanted.page_size if wanted.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
    validate_page_size(size)
    cursor = decode_list_tasks_cursor(wanted.page_token) if wanted.page_token else None
    if wanted.page_token and not cursor:
        raise InvalidParamsError("pageToken is not one that this server gave.")
    since = wanted.status_timestamp_after.ToNanoseconds()
    found: list[TurnState] = []
    total = 0
    for summary in await _conversations(runtime, requester, wanted.context_id):
        newest = _nanoseconds(summary.updated_at)
        if newest < since:
            break
        # Without a filter, a conversation that cannot be on this page is only counted.
        if not (wanted.status or since) and len(found) > size and newest < _key(found[size])[0]:
            total += summary.turns
            continue
        turns = [
            turn
            for turn in await _turns(requester.conversation(runtime, summary.id))
            if _key(turn)[0] >= since and wanted.status in (0, tasks.state_of(turn))
        ]
        total += len(turns)
        found += (
            one for one in turns if not cursor or _key(one) < (cursor.timestamp_ns or 0, cursor.task_id)
        )
        found = sorted(found, key=_key, reverse=True)[: size + 1]
    token = encode_list_tasks_cursor(ListTasksCursor(*_key(found[size - 1]))) if len(found) > size else ""
    return found[:size], a2a.ListTasksResponse(next_page_token=token, page_size=size, total_size=total)


async def _conversations(runtime: Runtime, requester: Requester, context: str) -> list[Summary]:
    if context:
        try:
            return [await (await named_conversation(runtime, requester, context)).summary()]
        except NotFound:
            return []
    if not (requester.is_staff or requester.owner):  # Others may have the same token.
        return []
    return await runtime.conversations(limit=CONVERSATIONS, owner=requester.owner or ANYONE)


async def _turns(chat: Conversation) -> list[TurnState]:
    events: defaultdict[str, list[Event]] = defaultdict(list)
    try:
        turns = await outlines(chat)
        for event in await stored_events(chat, turns):
            events[event.turn].append(event)
        return [await TurnState.of(chat, one, tuple(events[one.joined or one.id])) for one in turns.values()]
    except NotFound:  # It was deleted meanwhile.
        return []


def _nanoseconds(at: float) -> int:
    return int(at * 1e9)


def _key(turn: TurnState) -> tuple[int, str]:
    return _nanoseconds(tasks.time_of(turn)), tasks.task_id(turn)
