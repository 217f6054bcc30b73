"""`/v1/responses`. The ids of a response and of its items spell out its conversation and its turn."""

import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import count
from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from callboard.messages.errors import CallboardError, InvalidInput, NotFound, TurnFailed
from callboard.messages.waits import Pending
from callboard.requests import Place
from callboard.server.as_model.missed import with_missed
from callboard.server.as_model.models import allows_tools
from callboard.server.as_model.recognition import mark_fetched
from callboard.server.as_model.tool_results import go_on_with_results, read_tools
from callboard.server.as_model.turn import TURN_PREFIX, Turn
from callboard.server.as_model.turn_request import TurnRequest
from callboard.server.client_messages import MOST_MESSAGES, ClientMessages
from callboard.server.context import context_of, requester_of
from callboard.server.errors import HttpRefusal, refusal_of
from callboard.server.json_body import read_json
from callboard.server.requester import PREFIX
from callboard.server.retries import with_retries
from callboard.server.sse import EventStream, frame

Json = dict[str, Any]

_ID = re.compile(r"(?:resp|msg|fc)_([0-9a-f]{36})([0-9a-f]{16})(?:[0-9a-f]{8})?")
_DELTA = (
    b"event: response.output_text.delta\n"
    b'data: {"type":"response.output_text.delta","item_id":"%s","output_index":0,"content_index":0,'
    b'"logprobs":[],"sequence_number":%d,"delta":%s}\n\n'
)


class _ResponsesBody(BaseModel):
    model: str
    input: str | list[Json]
    stream: bool | None = None
    previous_response_id: str | None = None
    conversation: Any = None
    background: Literal[False] | None = None
    metadata: dict[str, str] | None = Field(default=None, max_length=16)
    user: str | None = None
    prompt_cache_key: str | None = None
    tools: Any = None
    tool_choice: Any = None


async def create(request: Request) -> Response:
    body = _ResponsesBody.model_validate(await read_json(request))
    turn = await _begin(request, body)
    head = _head(turn, body)
    if body.stream:
        return EventStream(_events(turn, head), turn.headers)
    await turn.finish(request)
    return JSONResponse(_completed(turn, head), headers=turn.headers)


async def retrieve(request: Request) -> Response:
    """A turn's text as it stands now, which is how a client hears what followed an approval."""
    runtime, requester = context_of(request).runtime, requester_of(request)
    place = _place(request.path_params["id"])
    chat = requester.conversation(runtime, place.conversation)
    with suppress(TurnFailed):  # It may have been retried.
        await chat.wait(place.turn)
    events = with_retries(chat, chat.follow(place.turn))
    turn = Turn(requester, place, with_missed(runtime, requester, place, events))
    await turn.finish(request)
    await mark_fetched(runtime, requester, place, turn.text)
    return JSONResponse(_completed(turn, _head(turn, _ResponsesBody(model=runtime.chart.name, input=""))))


async def _begin(request: Request, body: _ResponsesBody) -> Turn:
    runtime, requester = context_of(request).runtime, requester_of(request)
    with_tools = allows_tools(request, body.model)
    if body.conversation is not None:
        message = "This server has no Conversations API. Use previous_response_id."
        raise HttpRefusal(400, "UnsupportedParameter", message, "conversation")
    previous, messages = _split_at_reference(body)
    scope = body.prompt_cache_key or body.user or ""
    tools = read_tools(request, body.tools, body.tool_choice, messages) if with_tools else None
    if tools and (turn := await go_on_with_results(request, messages, scope)):
        return turn
    prompt = ClientMessages.read(messages, requester)
    wanted = await TurnRequest.read(request, prompt, scope, tools, previous, is_streamed=bool(body.stream))
    if previous is None:
        return await wanted.begin(with_tools=with_tools)
    if not with_tools:
        raise InvalidInput(f"{body.model!r} goes on from no stored response. Send the messages themselves.")
    try:
        place = _place(previous)
        if prompt.history:
            prompt = prompt.beyond(await requester.conversation(runtime, place.conversation).transcript())
        return await replace(wanted, prompt=prompt).begin_after(place)
    except NotFound:
        if previous != body.previous_response_id:
            raise HttpRefusal(404, "NotFound", f"Item with id {previous!r:.80} not found.", "input") from None
        message = f"Previous response with id {previous!r:.80} not found."
        raise HttpRefusal(400, "PreviousResponseNotFound", message, "previous_response_id") from None


def _split_at_reference(body: _ResponsesBody) -> tuple[str | None, list[Json]]:
    """The id of the answer to go on from, and the items after it. An answer stands for all before it."""
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if len(items) > MOST_MESSAGES:
        raise InvalidInput(f"The input may have up to {MOST_MESSAGES:,} items.")
    for n, item in reversed(list(enumerate(items))):
        if item.get("type") == "item_reference" or item.keys() == {"id"}:  # Its type is optional.
            return body.previous_response_id or str(item.get("id")), items[n + 1 :]
    return body.previous_response_id, items


def _place(id: str) -> Place:
    if not (found := _ID.fullmatch(id)):
        raise NotFound(f"There is no response {id!r:.80}.")
    return Place(PREFIX + found[1], TURN_PREFIX + found[2])


def _id(kind: str, turn: Turn, call: str = "") -> str:
    """Where a client's tools split a turn into several responses, a call's id tells them apart."""
    conversation, own = (
        turn.place.conversation.removeprefix(PREFIX),
        turn.place.turn.removeprefix(TURN_PREFIX),
    )
    return f"{kind}_{conversation}{own}{(call or min(turn.results, default=''))[-8:]}"


def _head(turn: Turn, body: _ResponsesBody) -> Json:
    return {
        "id": _id("resp", turn),
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model,
        "status": "in_progress",
        "previous_response_id": body.previous_response_id,
        "metadata": body.metadata or {},
        "output": [],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "error": None,
        "incomplete_details": None,
    }


def _part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _item(turn: Turn, status: str, *parts: Json) -> Json:
    id = _id("msg", turn)
    return {"id": id, "type": "message", "role": "assistant", "status": status, "content": parts}


def _call(turn: Turn, call: Pending) -> Json:
    return {
        "id": _id("fc", turn, call.id),
        "type": "function_call",
        "status": "completed",
        "call_id": call.id,
        "name": call.tool,
        "arguments": call.exact_arguments or to_json(call.arguments).decode(),
    }


def _completed(turn: Turn, head: Json) -> Json:
    assert turn.reply
    usage = turn.reply.usage
    message = [_item(turn, "completed", _part(turn.text))] if turn.text or not turn.calls else []
    return head | {
        "status": "completed",
        "output": [*message, *(_call(turn, call) for call in turn.calls)],
        "usage": {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        },
        "callboard": turn.details(),
    }


async def _events(turn: Turn, head: Json) -> AsyncGenerator[bytes]:
    numbers = count()

    def event(kind: str, **fields: Any) -> bytes:
        return frame({"type": kind, "sequence_number": next(numbers), **fields}, kind)

    item = _item(turn, "in_progress")
    item_id = item["id"].encode()
    within = {"item_id": item["id"], "output_index": 0, "content_index": 0}

    def begin_message() -> bytes:
        added = event("response.output_item.added", output_index=0, item=item)
        return added + event("response.content_part.added", part=_part(""), **within)

    yield event("response.created", response=head)
    yield event("response.in_progress", response=head)
    has_message = False
    try:
        async with aclosing(turn.deltas()) as deltas:
            async for delta in deltas:
                if not has_message:
                    has_message = True
                    yield begin_message()
                yield _DELTA % (item_id, next(numbers), to_json(delta))
    except (CallboardError, HttpRefusal) as error:
        problem = refusal_of(error, turn.requester).for_openai()
        # The official client only raises on the nested form, and the documented form is the flat one.
        yield event("error", code=problem["code"], message=problem["message"], param=None, error=problem)
        # Here only OpenAI's own codes are valid.
        code = "server_error" if problem["type"] == "server_error" else "invalid_prompt"
        failure = {"code": code, "message": problem["message"]}
        yield event("response.failed", response=head | {"status": "failed", "error": failure})
        return
    response = _completed(turn, head)
    for index, done in enumerate(response["output"]):
        if done["type"] == "message":
            yield b"" if has_message else begin_message()
            yield event("response.output_text.done", text=turn.text, logprobs=[], **within)
            yield event("response.content_part.done", part=_part(turn.text), **within)
        else:
            at, arguments = {"item_id": done["id"], "output_index": index}, done["arguments"]
            begun = done | {"status": "in_progress", "arguments": ""}
            yield event("response.output_item.added", output_index=index, item=begun)
            yield event("response.function_call_arguments.delta", delta=arguments, **at)
            yield event("response.function_call_arguments.done", name=done["name"], arguments=arguments, **at)
        yield event("response.output_item.done", output_index=index, item=done)
    yield event("response.completed", response=response)
