"""The tools that a `/v1` or AG-UI client declares, and the results that it brings for their calls."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Unpack

from callboard.messages.errors import Conflict, NotFound
from callboard.messages.events import Event, Reply, Summary
from callboard.messages.waits import Pending
from callboard.runtime.conversation import Conversation, Sending
from callboard.server.client_messages import BETWEEN_MESSAGES
from callboard.server.stored_events import outlines
from callboard.team.chart import Chart


class ClientResult(NamedTuple):
    text: str | None = None
    error: str | None = None


_NO_RESULT = ClientResult(error="the user wrote again, and the call got no result")


def takes_client_tools(chart: Chart) -> bool:
    """If not, a request's tools are not even read."""
    return any(agent.client_tools for agent in chart.agents)


def calls_for_client(holder: Reply | Summary) -> list[Pending]:
    return [one for one in holder.pending if one.resolver == "client"]


@dataclass(frozen=True)
class ClientTools:
    declared: Sequence[Mapping[str, Any]] = ()
    results: Mapping[str, ClientResult] = field(default_factory=dict)
    """By the id of the pending call, or of the model's call."""

    async def stream(
        self, chat: Conversation, text: str, **options: Unpack[Sending]
    ) -> AsyncGenerator[Event]:
        """`chat.stream`, after the open calls are answered. A new message must not wait behind them."""
        options["client_tools"], calls = self.declared, []
        with suppress(NotFound):
            calls = calls_for_client(await chat.summary())
        if is_new := bool(calls) and options.get("id") not in await outlines(chat):
            # With no words between them, the client's last two messages have been read as one.
            said = [entry.text for entry in await chat.transcript() if entry.role == "user"]
            text, options["when_busy"] = text.removeprefix(said[-1] + BETWEEN_MESSAGES), "steer"
            await chat.post(text, **options)
        for call in calls:
            if result := self.results.get(call.id) or self.results.get(call.call) or (is_new and _NO_RESULT):
                with suppress(Conflict):  # Another request was first.
                    await chat.resolve(call.id, result.text, error=result.error, wait=False)
        async with aclosing(chat.stream(text, **options)) as events:
            async for event in events:
                yield event


async def stream_with(
    tools: ClientTools | None, chat: Conversation, text: str, **options: Unpack[Sending]
) -> AsyncGenerator[Event]:
    """The turn's id comes from the client's request, so a known id is a repeat.

    Its text may differ all the same, since that depends on what the conversation lacked at the time.
    """
    events = tools.stream(chat, text, **options) if tools else chat.stream(text, **options)
    try:
        first = await anext(events)
    except Conflict:
        if not (turn := options.get("id")) or turn not in await outlines(chat):
            raise
        first = await anext(events := chat.follow(turn))
    async with aclosing(events):
        yield first
        async for event in events:
            yield event
