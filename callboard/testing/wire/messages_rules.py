"""The rules of the Messages API."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from callboard.testing.request import Request
from callboard.testing.wire.errors import Json, refused
from callboard.testing.wire.store import HistoryStore

_FIELDS = {"model", "messages", "max_tokens", "stream", "system", "tools", "tool_choice", "thinking"}
_FIELDS |= {"output_config", "cache_control", "container", "metadata", "stop_sequences", "service_tier"}
_FIELDS |= {"inference_geo", "speed", "diagnostics", "temperature", "top_p", "top_k"}
_BLOCK_FIELDS = {
    "text": {"text", "citations"},
    "image": {"source", "transformations"},
    "document": {"source", "title", "context", "citations"},
    "tool_use": {"id", "name", "input", "caller", "toolset_name"},
    "tool_result": {"tool_use_id", "content", "is_error", "status", "toolset_name"},
}
_MEDIA_TYPES = {
    "image": ("image/jpeg", "image/png", "image/gif", "image/webp"),
    "document": ("application/pdf", "text/plain"),
}
_THINKING = ("thinking", "redacted_thinking")
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_NOT_IN_FORMATS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "maxItems")
_MOST_BREAKPOINTS = 4


def blocks_of(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def is_thinking(body: Json) -> bool:
    return (body.get("thinking") or {}).get("type") in ("enabled", "adaptive")


def check_messages(request: Request, store: HistoryStore) -> None:
    body = request.body
    _need("missing_version", "anthropic-version" in request.headers, "anthropic-version: header is required")
    _check_fields(body, _FIELDS, "")
    _need("missing_parameter", "max_tokens" in body, "max_tokens: Field required")
    _need("no_input", body["messages"], "messages: at least one message is required")
    for index, message in enumerate(body["messages"]):
        _check_message(message, f"messages.{index}", request.model, store)
    turns = [(message["role"], blocks_of(message["content"])) for message in body["messages"]]
    _check_calls(turns)
    role, last = turns[-1]
    is_paused = any(block["type"] == "server_tool_use" for block in last)
    problem = "This model does not support assistant message prefill. "
    problem += "The conversation must end with a user message."
    _need("trailing_assistant", role == "user" or is_paused, problem)
    if (body.get("thinking") or {}).get("type") == "enabled":
        _check_thinking(body, turns)
    for index, tool in enumerate(body.get("tools") or ()):
        _check_tool(tool, f"tools.{index}")
    if output_format := (body.get("output_config") or {}).get("format"):
        _check_format(output_format["schema"])
    marked = [
        body,
        *body.get("tools", ()),
        *blocks_of(body.get("system", [])),
        *(b for _, t in turns for b in t),
    ]
    marks = sum(bool(one.get("cache_control")) for one in marked)
    problem = f"A maximum of {_MOST_BREAKPOINTS} blocks with cache_control may be provided. Found {marks}."
    _need("too_many_breakpoints", marks <= _MOST_BREAKPOINTS, problem)


def _need(rule: str, holds: object, message: str) -> None:
    if not holds:
        raise refused(rule, message)


def _check_fields(holder: Json, allowed: Collection[str], prefix: str) -> None:
    for name in holder:
        _need("unknown_parameter", name in allowed, f"{prefix}{name}: Extra inputs are not permitted")


def _check_message(message: Json, path: str, model: str, store: HistoryStore) -> None:
    _check_fields(message, ("role", "content"), f"{path}.")
    _need(
        "unknown_role",
        message["role"] in ("user", "assistant"),
        f'messages: Unexpected role "{message["role"]}".',
    )
    blocks = blocks_of(message["content"])
    _need("empty_content", blocks, f"{path}: all messages must have non-empty content")
    for index, block in enumerate(blocks):
        where = f"{path}.content.{index}"
        _check_block(block, where)
        if block["type"] == "thinking":
            _check_fields(block, ("type", "thinking", "signature"), f"{where}.thinking.")
            is_signed = block["signature"] == store.sign(f"{model} {block['thinking']}")
            _need("foreign_thinking", is_signed, f"{where}: Invalid `signature` in `thinking` block")
            problem = "If an assistant message contains any thinking blocks, the first block must be thinking"
            _need("thinking_not_first", blocks[0]["type"] in _THINKING, f"{path}.content.0: {problem}")


def _check_block(block: Json, path: str) -> None:
    kind = block["type"]
    path = f"{path}.{kind}"
    if kind in _BLOCK_FIELDS:
        _check_fields(block, {"type", "cache_control", *_BLOCK_FIELDS[kind]}, f"{path}.")
    match kind:
        case "text":
            problem = "messages: text content blocks must contain non-whitespace text"
            _need("blank_text", block["text"].strip(), problem)
        case "image" | "document" if "media_type" in block["source"]:
            problem = f"{path}.source.base64.media_type: Input should be one of {_MEDIA_TYPES[kind]}"
            _need("wrong_media_type", block["source"]["media_type"] in _MEDIA_TYPES[kind], problem)
        case "tool_use":
            for name, rule in (("id", "call_id_format"), ("name", "tool_name")):
                _check_name(rule, block[name], f"{path}.{name}")
            problem = f"{path}.input: Input should be a valid dictionary"
            _need("malformed_arguments", isinstance(block["input"], dict), problem)
        case "tool_result" if isinstance(block.get("content"), list):
            for index, part in enumerate(block["content"]):
                _check_block(part, f"{path}.content.{index}")


def _check_name(rule: str, name: str, path: str) -> None:
    _need(rule, _NAME.fullmatch(name), f"{path}: String should match pattern '^{_NAME.pattern}$'")


def _check_calls(turns: list[tuple[str, list[Json]]]) -> None:
    """Each call's result is at the start of the next message."""
    made: set[str] = set()
    waiting: list[str] = []
    for index, (_, blocks) in enumerate([*turns, ("user", [{"type": "text"}])]):
        calls = []
        for block in blocks:
            if block["type"] == "tool_result":
                id = block["tool_use_id"]
                problem = f"messages.{index}: unexpected `tool_use_id` found in `tool_result` blocks: {id}."
                _need("output_without_call", id in waiting, problem)
                waiting.remove(id)
                continue
            problem = "`tool_use` ids were found without `tool_result` blocks immediately after"
            _need(
                "call_without_output", not waiting, f"messages.{index - 1}: {problem}: {', '.join(waiting)}."
            )
            if block["type"] == "tool_use":
                _need(
                    "duplicate_call",
                    block["id"] not in made,
                    f"messages.{index}: `tool_use` ids must be unique",
                )
                made.add(block["id"])
                calls.append(block["id"])
        waiting += calls


def _check_thinking(body: Json, turns: list[tuple[str, list[Json]]]) -> None:
    problem = "`max_tokens` must be greater than `thinking.budget_tokens`."
    _need("thinking_budget", body["max_tokens"] > body["thinking"]["budget_tokens"], problem)
    spoken = [
        at for at, (role, blocks) in enumerate(turns) if role == "user" and blocks[0]["type"] != "tool_result"
    ]
    if spoken and spoken[-1] + 1 < len(turns):
        found = turns[spoken[-1] + 1][1][0]["type"]
        problem = (
            f"messages.{spoken[-1] + 1}.content.0.type: Expected `thinking` or `redacted_thinking`, "
            f"but found `{found}`. When `thinking` is enabled, a final `assistant` message must start "
            "with a thinking block."
        )
        _need("missing_thinking", found in _THINKING, problem)


def _check_tool(tool: Json, path: str) -> None:
    if tool.get("type", "custom") == "custom":
        _check_name("tool_name", tool["name"], f"{path}.custom.name")
        problem = f"{path}.custom.input_schema.type: Input should be 'object'"
        _need("tool_schema", tool["input_schema"].get("type") == "object", problem)


def _check_format(schema: Json) -> None:
    for node in _nodes(schema):
        is_closed = node.get("type") != "object" or node.get("additionalProperties") is False
        problem = "For 'object' type, 'additionalProperties' must be explicitly set to false"
        _need("strict_schema", is_closed, f"output_config.format.schema: {problem}")
        for name in _NOT_IN_FORMATS:
            _need(
                "strict_schema", name not in node, f"output_config.format.schema: '{name}' is not supported"
            )


def _nodes(node: Json) -> Iterator[Json]:
    yield node
    children = [*node.get("properties", {}).values(), *node.get("$defs", {}).values(), *node.get("anyOf", ())]
    for child in [*children, node["items"]] if "items" in node else children:
        yield from _nodes(child)
