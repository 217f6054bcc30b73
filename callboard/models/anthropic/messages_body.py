"""The request of the Messages API."""

import base64
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from callboard.messages.text_files import TextFile
from callboard.messages.transcript import Attachment, image_type_of
from callboard.models.anthropic import thinking
from callboard.models.rendering import GO_ON, OPENING, Message, Rendering, unshown
from callboard.models.request import ModelRequest
from callboard.models.schemas import for_the_wire
from callboard.models.transport.encoding import Json, by_reference, load
from callboard.models.view import FunctionCall

ANSWER_TOKENS = 16_000
"""The API has no default for `max_tokens`."""

_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_DATA_URL = re.compile(r"data:([^;,]{1,100})[^,]{0,200};base64,")
_LONGEST_TEXT = 6_000_000
"""Text has to be decoded whole, and more would fit no window."""
_MOST_UNIONS = 16
"""In an output's schema."""
_UNUSED_TOOL: Json = {
    "name": "callboard_unused",
    "description": "Unused.",
    "input_schema": {"type": "object"},
}
"""The first deferred tool changes the start of the prompt. With this one, that is so before any find."""


def body(request: ModelRequest) -> Json:
    settings = dict(request.model.settings)
    cache = settings.pop("cache_control", {"type": "ephemeral"})
    mark = (
        {"cache_control": cache} if cache and "cache_control" not in request.vendor.unsupported_fields else {}
    )
    asked = settings.get("thinking") or {}
    fields = {
        "max_tokens": ANSWER_TOKENS + asked.get("budget_tokens", 0),
        **settings,
        **in_container(settings, _open_container(request.history)),
        "model": request.model.name,
        "stream": True,
    }
    schema = _enforced_schema(request)
    if schema:
        output_format = {"type": "json_schema", "schema": schema}
        fields["output_config"] = {**settings.get("output_config", {}), "format": output_format}
    if (instructions := request.instructions(with_schema=schema is None)).strip():
        fields["system"] = [{"type": "text", "text": instructions, **mark}]
    tools: list[Json] = [
        {"name": tool.name, "description": tool.description, "input_schema": for_the_wire(tool.parameters)[0]}
        for tool in request.tools.specs
    ]
    loaded = request.loaded
    if request.loads_tools:
        deferred = [_UNUSED_TOOL, *(tool for tool in tools if tool["name"] in loaded)]
        tools = [tool for tool in tools if tool["name"] not in loaded]
        tools += (tool | {"defer_loading": True} for tool in deferred)
    request.finished(fields, tools)
    settled = None
    if request.history.settled:
        start, is_bound = thinking.Prefix(fields), thinking.is_bound(request)
        settled = request.history.fold(
            (request.encoding, start.digest, is_bound),
            partial(thinking.Settled, start),
            lambda done, more: done.extend(
                _messages(request.as_sent(more), loaded, is_first=not done.count), is_bound
            ),
        )
    messages = _messages(request.as_sent(request.history.rest), loaded, is_first=not settled)
    fields["messages"] = [settled, *messages] if settled else messages
    thinking.keep_valid(messages, fields, request)
    # Two cache breakpoints: what all of the agent's conversations share, and all of this one.
    messages[-1]["content"][-1] |= mark
    # A turn cannot start to think between two tools. Another model began it, or its thinking was lost.
    if asked.get("type") == "enabled" and thinking.opener(
        messages, settled.opener if settled else None
    ) not in (
        None,
        *thinking.KINDS,
    ):
        del fields["thinking"]
    return fields


def in_container(fields: Json, id: str | None) -> Json:
    """The field that names a container, with the skills that the settings may ask for."""
    given = fields.get("container")
    return {"container": {**given, "id": id} if isinstance(given, dict) else id} if id else {}


def _open_container(history: Rendering) -> str | None:
    """Hosted code may be waiting for the results of this turn's calls. Later, its container expires."""
    for message in chain(reversed(history.rest), reversed(history.settled)) if history.replayed else ():
        if message.role == "assistant" and not message.calls:
            break
        if message.native and (id := message.native.get("container")):
            return str(id)
    return None


def _enforced_schema(request: ModelRequest) -> Json | None:
    """The API closes every object, so it is given only a schema whose meaning that leaves alone."""
    if request.prompt.output is None or not request.enforces_schema:
        return None
    from anthropic import transform_schema

    schema, strict = for_the_wire(request.prompt.output.schema)
    return transform_schema(schema) if strict and _unions(schema) <= _MOST_UNIONS else None


def _unions(node: Any) -> int:
    if isinstance(node, list):
        return sum(map(_unions, node))
    if not isinstance(node, dict):
        return 0
    is_union = any(isinstance(node.get(name), list) for name in ("anyOf", "type"))
    return is_union + sum(map(_unions, node.values()))


def _messages(rendered: list[Message], loaded: Collection[str], *, is_first: bool) -> list[Json]:
    """The user speaks first, and the roles alternate."""
    messages: list[Json] = [{"role": "user" if is_first else "assistant", "content": []}]
    for message in rendered:
        role = "assistant" if message.role == "assistant" else "user"
        if not (blocks := list(_blocks(message, loaded))):
            continue
        # Thinking must open its message.
        if messages[-1]["role"] == role and messages[-1]["content"] and blocks[0]["type"] in thinking.KINDS:
            messages.append({"role": "user", "content": []})
        if messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    if messages[-1]["role"] == "assistant":
        messages.append({"role": "user", "content": []})
    for index, one in enumerate(messages):
        one["content"] = one["content"] or _text(GO_ON if index else OPENING)
    return messages


def _blocks(message: Message, loaded: Collection[str]) -> Iterator[Json]:
    content = [*map(_attached, message.attachments), *_text(message.text)]
    if message.role == "tool":
        # References cannot stand beside text, which here only names the same tools.
        content = [
            {"type": "tool_reference", "tool_name": one} for one in message.finds if one in loaded
        ] or content
        yield {
            "type": "tool_result",
            "tool_use_id": message.answers,
            **({"content": content} if content else {}),
            **({"is_error": True} if message.is_error else {}),
        }
    elif items := message.native_items("tool_use"):
        calls = iter(message.calls)
        yield from (item | _call(next(calls)) if item["type"] == "tool_use" else item for item in items)
    else:
        yield from content
        yield from map(_call, message.calls)


def _text(text: str) -> list[Json]:
    """The API refuses a blank block."""
    return [{"type": "text", "text": text}] if text and not text.isspace() else []


def _call(call: FunctionCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": load(call.arguments)}


def shows(attachment: Attachment) -> bool:
    return _source(attachment) is not None


def _attached(attachment: Attachment) -> Json:
    if not (source := _source(attachment)):
        return {"type": "text", "text": unshown(attachment)}
    if source["media_type"] in _IMAGES if "media_type" in source else attachment.kind == "image":
        return {"type": "image", "source": source}
    return {
        "type": "document",
        "source": source,
        **({"title": attachment.filename} if attachment.filename else {}),
    }


def _source(attachment: Attachment) -> Json | None:
    url = attachment.true_url
    if url is None:
        # OpenAI's ids begin with "file-", and mean nothing here.
        is_ours = (attachment.file_id or "").startswith("file_")
        return {"type": "file", "file_id": attachment.file_id} if is_ours else None
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    if not (head := _DATA_URL.match(url)):
        return None
    media_type = head[1].lower()
    if media_type.startswith("image/"):  # Also of a file, which is sent as an image all the same.
        with suppress(ValueError):
            media_type = image_type_of(base64.b64decode(url[head.end() : head.end() + 16])) or media_type
    if media_type in (*_IMAGES, "application/pdf"):
        return {"type": "base64", "media_type": media_type, "data": by_reference(url, head.end())}
    if len(url) <= _LONGEST_TEXT and (file := TextFile.at(url)):
        return {"type": "text", "media_type": "text/plain", "data": file.readable}
    return None
