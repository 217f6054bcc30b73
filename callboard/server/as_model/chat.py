"""`/v1/chat/completions`."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from callboard.messages.errors import CallboardError
from callboard.server.as_model.models import allows_tools
from callboard.server.as_model.tool_results import go_on_with_results, read_tools
from callboard.server.as_model.turn import Turn
from callboard.server.as_model.turn_request import TurnRequest
from callboard.server.client_messages import MOST_MESSAGES, ClientMessages
from callboard.server.context import requester_of
from callboard.server.errors import HttpRefusal, refusal_of
from callboard.server.json_body import read_json
from callboard.server.sse import EventStream, frame


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _ChatBody(BaseModel):
    model: str
    messages: list[dict[str, Any]] = Field(max_length=MOST_MESSAGES)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Literal[1] | None = None
    user: str | None = None
    prompt_cache_key: str | None = None
    tools: Any = None
    tool_choice: Any = None


async def create(request: Request) -> Response:
    body = _ChatBody.model_validate(await read_json(request))
    turn = await _begin(request, body)
    head = {"id": f"chatcmpl-{turn.place.turn}", "created": int(time.time()), "model": body.model}
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        chunks = _chunks(turn, {**head, "object": "chat.completion.chunk"}, with_usage)
        return EventStream(chunks, turn.headers)
    await turn.finish(request)
    message: dict[str, Any] = {"role": "assistant", "content": turn.text, "refusal": None}
    if turn.calls:
        message |= {"content": turn.text or None, "tool_calls": _calls(turn)}
    rest = {
        "object": "chat.completion",
        "choices": [
            {"index": 0, "message": message, "finish_reason": _finish_reason(turn), "logprobs": None}
        ],
        "usage": _usage(turn),
        "callboard": turn.details(),
    }
    return JSONResponse(head | rest, headers=turn.headers)


async def _begin(request: Request, body: _ChatBody) -> Turn:
    with_tools, scope = allows_tools(request, body.model), body.prompt_cache_key or body.user or ""
    tools = read_tools(request, body.tools, body.tool_choice, body.messages) if with_tools else None
    if tools and (turn := await go_on_with_results(request, body.messages, scope)):
        return turn
    prompt = ClientMessages.read(body.messages, requester_of(request))
    wanted = await TurnRequest.read(request, prompt, scope, tools, is_streamed=bool(body.stream))
    return await wanted.begin(with_tools=with_tools)


def _calls(turn: Turn) -> list[dict[str, Any]]:
    return [
        {
            "id": one.id,
            "type": "function",
            "function": {
                "name": one.tool,
                "arguments": one.exact_arguments or to_json(one.arguments).decode(),
            },
        }
        for one in turn.calls
    ]


def _finish_reason(turn: Turn) -> str:
    return "tool_calls" if turn.calls else "stop"


async def _chunks(turn: Turn, head: dict[str, Any], with_usage: bool) -> AsyncGenerator[bytes]:
    def chunk(delta: dict[str, Any], finish: str | None = None, **more: Any) -> bytes:
        return frame({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more})

    before, _, after = chunk({"content": ""}).rpartition(b'""')
    yield chunk({"role": "assistant", "content": ""})
    try:
        async with aclosing(turn.deltas()) as deltas:
            async for delta in deltas:
                yield before + to_json(delta) + after
    except (CallboardError, HttpRefusal) as error:
        yield frame({"error": refusal_of(error, turn.requester).for_openai()})
        return
    for index, call in enumerate(_calls(turn)):
        yield chunk({"tool_calls": [{"index": index, **call}]})
    yield chunk({}, _finish_reason(turn), callboard=turn.details())
    if with_usage:
        yield frame({**head, "choices": [], "usage": _usage(turn)})
    yield b"data: [DONE]\n\n"


def _usage(turn: Turn) -> dict[str, Any]:
    assert turn.reply
    usage = turn.reply.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
