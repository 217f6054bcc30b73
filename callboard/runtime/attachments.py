"""Where entries stand in a caller's requests and answers, so that their attachments can be swapped."""

from collections.abc import Awaitable, Callable

from callboard.messages.events import Event
from callboard.messages.requests import Ask, CallerResponse, Import, Send
from callboard.messages.transcript import Entry

Swap = Callable[[Entry], Awaitable[Entry]]


async def in_ask(ask: Ask, swap: Swap) -> Ask:
    if isinstance(ask, Send) and ask.entry.attachments:
        return ask.model_copy(update={"entry": await swap(ask.entry)})
    if isinstance(ask, Import):
        return ask.model_copy(update={"entries": await _in_entries(ask.entries, swap)})
    return ask


async def in_event(event: Event, swap: Swap) -> Event:
    if event.entry and event.entry.attachments:
        return event.model_copy(update={"entry": await swap(event.entry)})
    return event


async def in_response(response: CallerResponse, swap: Swap) -> CallerResponse:
    changes: dict[str, object] = {}
    if response.entries:
        changes["entries"] = await _in_entries(response.entries, swap)
    if response.events:
        changes["events"] = tuple([await in_event(event, swap) for event in response.events])
    if delivery := response.delivery:
        parts = {name: await _in_entries(getattr(delivery, name), swap) for name in ("entries", "withheld")}
        if received := delivery.received:
            received = received.model_copy(update={"entries": await _in_entries(received.entries, swap)})
        changes["delivery"] = delivery.model_copy(update={**parts, "received": received})
    return response.model_copy(update=changes) if changes else response


async def _in_entries(entries: tuple[Entry, ...], swap: Swap) -> tuple[Entry, ...]:
    return tuple([await swap(entry) if entry.attachments else entry for entry in entries])
