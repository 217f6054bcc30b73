"""Retrying many failed conversations."""

import asyncio
from collections.abc import Sequence
from typing import Any

from callboard.messages import requests as q
from callboard.messages.errors import Busy, Conflict, ConversationClosed, NotFound
from callboard.messages.events import Summary
from callboard.messages.values import Value, new_id
from callboard.runtime.asking import Asker

_AT_ONCE = 50


class Retried(Value):
    """What came of one failed conversation."""

    conversation: Summary
    """As it was found, with its `error`."""
    turn: str | None = None
    """The id of the new turn, if one was begun."""
    refusal: str | None = None
    """Why it cannot be retried, as after a guardrail's block."""


async def retry_all(caller: Asker, found: Sequence[Summary], *, dry_run: bool) -> list[Retried]:
    room = asyncio.Semaphore(_AT_ONCE)

    async def retry(summary: Summary) -> Retried:
        wanted = q.Retry(turn=new_id("turn"), job=new_id("retry"), turns=summary.turns, gives_way=True)
        request: q.Request[Any] = q.CheckRetry(retry=wanted) if dry_run else wanted
        async with room:
            try:
                await caller.ask(summary.id, request, wait=False)
            except (Busy, Conflict, ConversationClosed, NotFound) as refusal:
                return Retried(conversation=summary, refusal=str(refusal))
        return Retried(conversation=summary, turn=None if dry_run else wanted.turn)

    return await asyncio.gather(*map(retry, found))
