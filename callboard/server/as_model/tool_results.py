"""A request that ends on the results of a client's tools goes on with the turn that called them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from starlette.requests import Request

from callboard.messages.errors import InvalidInput, NotFound
from callboard.messages.values import well_formed
from callboard.requests import FindPending, Place
from callboard.server.as_model.missed import with_missed
from callboard.server.as_model.recognition import Recognition
from callboard.server.as_model.turn import TURN_PREFIX, Turn
from callboard.server.client_messages import ClientMessages, text_of
from callboard.server.client_tools import ClientResult, ClientTools, takes_client_tools
from callboard.server.context import context_of, requester_of
from callboard.server.retries import with_retries
from callboard.server.stored_events import newest_event_about, outlines

Json = dict[str, Any]


def read_tools(request: Request, tools: Any, choice: Any, messages: Sequence[Json]) -> ClientTools | None:
    """From Chat Completions or from Responses. Tools that are no functions are left out."""
    if not takes_client_tools(context_of(request).runtime.chart):
        return None
    if not isinstance(tools or [], list) or not all(isinstance(one, dict) for one in tools or ()):
        raise InvalidInput("tools must be a list of objects.")
    declared = [one.get("function", one) for one in tools or () if one.get("type") == "function"]
    return ClientTools(() if choice == "none" else declared, dict(_results(messages)))


def _call_of(message: Json) -> str | None:
    is_result = message.get("role") == "tool" or message.get("type") == "function_call_output"
    id = message.get("tool_call_id") or message.get("call_id")
    return id if is_result and isinstance(id, str) and id.startswith("pending_") else None


def _results(messages: Iterable[Json]) -> list[tuple[str, ClientResult]]:
    return [
        (id, ClientResult(text_of(message.get("output", message.get("content")))))
        for message in messages
        if (id := _call_of(message))
    ]


async def go_on_with_results(request: Request, messages: Sequence[Json], scope: str) -> Turn | None:
    """None if the messages end on no such result."""
    runtime, requester = context_of(request).runtime, requester_of(request)
    if not (results := _results(takewhile(_call_of, reversed(messages)))):
        return None
    try:
        if not (found := await runtime.ask(FindPending(name=well_formed(results[0][0])))):
            raise NotFound
        chat = requester.conversation(runtime, found[0].conversation)
        asked = [await newest_event_about(chat, id, "pending") for id, _ in results]
        if not all(event.pending and event.pending.resolver == "client" for event in asked):
            raise NotFound
    except NotFound:
        raise InvalidInput(
            "The messages end on the result of a tool call that this server does not know."
        ) from None
    for id, result in results:
        await chat.resolve(id, result.text, wait=False)
    # The call may be of a retry, which counts as the rest of the client's turn.
    turns = list(await outlines(chat))
    own = [turn for turn in turns[: turns.index(asked[0].turn) + 1] if turn.startswith(TURN_PREFIX)]
    place = Place(chat.id, own[-1] if own else asked[0].turn)
    turn = Turn(
        requester, place, with_missed(runtime, requester, place, with_retries(chat, chat.follow(place.turn)))
    )
    turn.results = {id for id, _ in results}
    if requester.can_keep_apart(scope):
        with suppress(InvalidInput):  # A client that names the last response sends no history.
            turn.recognition = Recognition(runtime, requester, _up_to_user(request, messages), scope)
    return turn


def _up_to_user(request: Request, messages: Sequence[Json]) -> ClientMessages:
    end = max((n + 1 for n, message in enumerate(messages) if message.get("role") == "user"), default=0)
    return ClientMessages.read(messages[:end], requester_of(request))
