"""Reading the approvals, pending calls and ended turns of all conversations."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence

from callboard.messages import requests as q
from callboard.messages.errors import InvalidInput
from callboard.messages.events import Event, Waiting
from callboard.runtime.asking import Asker

CURSOR = r"^[0-9]{1,18}(-[0-9]{1,18}){0,255}$"
"""For each shard, the number of the last item that was read."""


async def read_feed(caller: Asker, after: str | None, *, follow: bool) -> AsyncGenerator[Event]:
    if after is not None and not (isinstance(after, str) and re.fullmatch(CURSOR, after)):
        raise InvalidInput(f"after must be an event's cursor, or None for all events, not {after!r:.80}.")
    numbers = [int(number) for number in (after or "0").split("-")]
    marks: dict[int, int] = {}
    while True:
        items = await caller.ask("", q.ReadFeed(after=tuple(numbers)))
        events = await _events_of(caller, items)
        for item in items:
            numbers += [0] * (item.shard + 1 - len(numbers))
            numbers[item.shard] = item.number
            # Its conversation may have been deleted since, and even begun again.
            if (event := events.get((item.conversation, item.seq))) and event.at == item.at:
                cursor = "-".join(map(str, numbers))
                yield event.model_copy(update={"conversation": item.conversation, "cursor": cursor})
        if not items and not follow:
            return
        if not items:
            shard, marks[shard] = await caller.ask_any_shard(q.WaitForFeed(seen=tuple(marks.items())))


async def watch_inbox(caller: Asker) -> AsyncGenerator[Waiting]:
    marks = dict(await caller.ask_every_shard(q.WaitForInbox()))
    while True:
        yield await caller.ask("", q.CountWaiting())
        seen = tuple(marks.items())
        while await caller.ask_any_shard(q.WaitForInbox(seen=seen)) in seen:
            pass  # It has only waited for as long as it may.
        marks = dict(await caller.ask_every_shard(q.WaitForInbox()))


async def _events_of(caller: Asker, items: Sequence[q.FeedItem]) -> dict[tuple[str, int | None], Event]:
    wanted: defaultdict[str, list[int]] = defaultdict(list)
    for item in items:
        wanted[item.conversation].append(item.seq)
    responses = await asyncio.gather(
        *(caller.ask(id, q.ListEvents(seqs=tuple(seqs))) for id, seqs in wanted.items())
    )
    return {
        (id, event.seq): event for id, response in zip(wanted, responses, strict=True) for event in response
    }
