"""A request to Anthropic's Messages API, and its response whole or as events."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from callboard.testing.answers import Answer, Call
from callboard.testing.faults import BadEnding
from callboard.testing.request import Kind, Seen
from callboard.testing.wire import tokens
from callboard.testing.wire.errors import Json, messages_error, require
from callboard.testing.wire.exchange import ApiExchange, Frame, Rendering, cut, deltas
from callboard.testing.wire.messages_rules import (
    blocks_of,
    check_messages,
    is_thinking,
    leaves_code_waiting,
    signature,
    tool_references,
)
from callboard.testing.wire.store import new_id

_STOP_REASONS = {"max_output_tokens": "max_tokens", "content_filter": "refusal"}
_STATUS_OF_CODE = {"server_error": 529, "rate_limit_exceeded": 429}


class MessagesExchange(ApiExchange):
    @property
    def always_reasons(self) -> bool:
        return is_thinking(self.request.body)

    def read(self) -> None:
        body = self.request.body
        self.request.instructions = _text(blocks_of(body.get("system") or []))
        tools: dict[str, str] = {}
        messages = require(body, "messages", list)
        self.request.seen = tuple(seen for message in messages for seen in _read(message, tools))
        deferred = {tool.get("name") for tool in body.get("tools") or () if tool.get("defer_loading")}
        unseen = deferred - set(tool_references(messages))
        self.request.tools = tuple(name for name in self.request.tools if name not in unseen)

    def check(self) -> None:
        check_messages(self.request, self.service.store)

    def render(self, answer: Answer, ending: BadEnding | None) -> Rendering:
        blocks = list(self._blocks(answer))
        stop: Json = {
            "stop_reason": _stop_reason(answer, ending),
            "stop_sequence": None,
            "stop_details": None,
        }
        if stop["stop_reason"] == "refusal":
            stop["stop_details"] = {"type": "refusal", "category": None, "explanation": answer.refusal}
        if leaves_code_waiting(blocks):
            stop["container"] = {"id": new_id("container"), "expires_at": "2100-01-01T00:00:00Z"}
        head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": self.request.model}
        usage = self._usage(answer)
        body = {**head, "content": list(map(_whole, blocks)), **stop, "usage": usage}
        if not self.streamed:
            return Rendering(body)
        begun: Json = {**head, "content": [], **dict.fromkeys(stop), "usage": {**usage, "output_tokens": 1}}
        events: list[Json] = [{"type": "message_start", "message": begun}, {"type": "ping"}]
        for index, block in enumerate(blocks):
            events += ({**event, "index": index} for event in _block_events(block))
        closing: list[Json] = [
            {"type": "message_delta", "delta": stop, "usage": {"output_tokens": usage["output_tokens"]}},
            {"type": "message_stop"},
        ]
        if ending and ending.how in ("flat_error", "nested_error", "failed"):
            closing = [messages_error(_STATUS_OF_CODE.get(ending.code, 400), ending.message)]
        return Rendering(body, cut(_frames(events), ending), _frames(closing))

    def _blocks(self, answer: Answer) -> Iterator[Json]:
        if answer.reasoning is not None:
            body = self.request.body
            # The rest of a paused response belongs to the same message.
            earlier = body["messages"][: -1 if body["messages"][-1]["role"] == "assistant" else None]
            signed = signature(answer.reasoning, body, earlier, self.service.store)
            yield {"type": "thinking", "thinking": answer.reasoning, "signature": signed}
        if answer.commentary:
            yield {"type": "text", "text": answer.commentary}
        for hosted in answer.hosted:
            yield from _hosted(hosted)
        if answer.text:
            pages = [_citation(one) for one in answer.citations if one.get("type") == "url_citation"]
            yield {"type": "text", "text": answer.text, **({"citations": pages} if pages else {})}
        yield from map(_tool_use, answer.calls)

    def _usage(self, answer: Answer) -> Json:
        used = tokens.usage(self.request, answer)
        cached = used["cached_tokens"] if "cache_control" in json.dumps(self.request.body) else 0
        written = used["cache_write_tokens"]
        mark = blocks_of(self.request.body["messages"][-1]["content"])[-1].get("cache_control") or {}
        for_an_hour = written if mark.get("ttl") == "1h" else 0
        return {
            "input_tokens": used["input_tokens"] - cached - written,
            "cache_creation_input_tokens": written,
            "cache_creation": {
                "ephemeral_5m_input_tokens": written - for_an_hour,
                "ephemeral_1h_input_tokens": for_an_hour,
            },
            "cache_read_input_tokens": cached,
            "output_tokens": used["output_tokens"],
            "output_tokens_details": {"thinking_tokens": used["reasoning_tokens"]},
        }


def _read(message: Json, tools: dict[str, str]) -> Iterator[Seen]:
    """Each text block counts as a message, with the attachments ahead of it."""
    role: Kind = "assistant" if message.get("role") == "assistant" else "user"
    attached: list[Json] = []
    for block in blocks_of(message.get("content")):
        match block.get("type"):
            case "text":
                pages = tuple(one.get("url", "") for one in block.get("citations") or ())
                yield Seen(role, block["text"], attachments=_sources(attached), citations=pages)
                attached = []
            case "image" | "document":
                attached.append(block)
            case "tool_use":
                tools[block["id"]] = block["name"]
                yield Seen("call", json.dumps(block["input"], ensure_ascii=False), block["name"], block["id"])
            case "tool_result":
                id, content = block["tool_use_id"], blocks_of(block.get("content", []))
                yield Seen("result", _text(content), tools.get(id), id, _sources(content))
            case "thinking" | "redacted_thinking":
                yield Seen("reasoning", block.get("thinking", ""))
            case "server_tool_use":
                yield Seen("hosted", name=f"{block['name']}_call")
    if attached:
        yield Seen(role, attachments=_sources(attached))


def _text(blocks: list[Json]) -> str:
    words = {"text": "text", "tool_reference": "tool_name"}
    return "\n".join(block[words[block["type"]]] for block in blocks if block.get("type") in words)


def _sources(blocks: list[Json]) -> tuple[str, ...]:
    sources = (block["source"] for block in blocks if "source" in block)
    return tuple(
        one.get("url")
        or one.get("file_id")
        or f"data:{one['media_type']}{';base64' * (one['type'] == 'base64')},{one['data']}"
        for one in sources
    )


def _stop_reason(answer: Answer, ending: BadEnding | None) -> str:
    if ending and ending.how == "incomplete":
        return _STOP_REASONS.get(ending.code, ending.code)
    if answer.refusal or answer.paused:
        return "refusal" if answer.refusal else "pause_turn"
    return "tool_use" if answer.calls else "end_turn"


def _hosted(given: str | Mapping[str, Any]) -> Iterator[Json]:
    if not isinstance(given, str):
        yield dict(given)
        return
    id, name = new_id("srvtoolu"), given.removesuffix("_call")
    yield {"type": "server_tool_use", "id": id, "name": name, "input": '{"query": "emulated"}'}
    yield {"type": f"{name}_tool_result", "tool_use_id": id, "content": []}


def _citation(page: Mapping[str, Any]) -> Json:
    found = {"url": page.get("url"), "title": page.get("title"), "cited_text": "", "encrypted_index": "0"}
    return {"type": "web_search_result_location", **found}


def _tool_use(call: Call) -> Json:
    id = new_id("toolu") if call.id is None else call.id
    return {"type": "tool_use", "id": id, "name": call.name, "input": call.arguments}


def _whole(block: Json) -> Json:
    """Only a stream can carry an input that is no JSON."""
    if not isinstance(block.get("input"), str):
        return block
    try:
        return block | {"input": json.loads(block["input"])}
    except (ValueError, RecursionError):
        return block | {"input": {}}


def _block_events(block: Json) -> Iterator[Json]:
    pieces: list[Json] = []
    if block["type"] == "text":
        pieces += ({"type": "citations_delta", "citation": one} for one in block.get("citations", ()))
        pieces += ({"type": "text_delta", "text": piece} for piece in deltas(block["text"]))
        block = {"type": "text", "text": ""}
    elif block["type"] == "thinking":
        pieces += ({"type": "thinking_delta", "thinking": piece} for piece in deltas(block["thinking"]))
        pieces.append({"type": "signature_delta", "signature": block["signature"]})
        block = {"type": "thinking", "thinking": "", "signature": ""}
    elif isinstance(block.get("input"), str):
        pieces += ({"type": "input_json_delta", "partial_json": one} for one in ("", *deltas(block["input"])))
        block = block | {"input": {}}
    yield {"type": "content_block_start", "content_block": block}
    yield from ({"type": "content_block_delta", "delta": piece} for piece in pieces)
    yield {"type": "content_block_stop"}


def _frames(events: list[Json]) -> list[Frame]:
    def is_said(delta: Json) -> bool:
        return bool(delta.get("text") or delta.get("partial_json"))

    return [Frame(event, event["type"], is_said(event.get("delta", {}))) for event in events]
