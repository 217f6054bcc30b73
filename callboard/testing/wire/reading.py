"""Reads OpenAI's input as what the model sees. Judges nothing, so refused requests are read too."""

from collections.abc import Iterable, Sequence
from typing import Any

from callboard.testing.request import Kind, Seen
from callboard.testing.wire.errors import Json
from callboard.testing.wire.store import WireItem, new_id

ID_PREFIXES = {"message": "msg", "function_call": "fc", "function_call_output": "fc", "reasoning": "rs"}
_ROLES: dict[str, Kind] = {"user": "user", "assistant": "assistant"}


def item_type(item: Json) -> str:
    return str(item.get("type") or ("message" if "role" in item else "item_reference"))


def read_items(items: Iterable[Json], earlier: Sequence[WireItem]) -> list[WireItem]:
    """Items of the Responses API, in the form in which the server would list them."""
    tools = {item.seen.call_id: item.seen.name for item in earlier if item.seen.kind == "call"}
    read = []
    for item in items:
        seen = _read_item(item, tools)
        if seen.kind == "call":
            tools[seen.call_id] = seen.name
        read.append(WireItem(_listed(item), seen))
    return read


def read_messages(messages: Iterable[Json]) -> list[Seen]:
    """Messages of Chat Completions, where one message may hold what would be several items."""
    tools: dict[str | None, str | None] = {}
    seen = []
    for message in messages:
        if message.get("role") == "tool":
            seen.append(_result(message.get("content"), message.get("tool_call_id"), tools))
            continue
        if message.get("reasoning_content"):
            seen.append(Seen("reasoning", message["reasoning_content"]))
        calls = message.get("tool_calls") or ()
        content = message.get("content") or message.get("refusal")
        if content or not calls:
            seen.append(_message(message.get("role", ""), content))
        for call in calls:
            function = call.get("function", {})
            tools[call.get("id")] = function.get("name")
            seen.append(Seen("call", function.get("arguments", ""), function.get("name"), call.get("id")))
    return seen


def tool_names(tools: Iterable[Json] | None) -> tuple[str, ...]:
    return tuple(tool.get("function", tool).get("name") or tool.get("type", "") for tool in tools or ())


def _read_item(item: Json, tools: dict[str | None, str | None]) -> Seen:
    match kind := item_type(item):
        case "message":
            return _message(item.get("role", ""), item.get("content"))
        case "function_call":
            return Seen("call", item.get("arguments", ""), item.get("name"), item.get("call_id"))
        case "function_call_output":
            return _result(item.get("output"), item.get("call_id"), tools)
        case "reasoning":
            return Seen("reasoning", _text(item.get("summary") or item.get("content")))
    return Seen("hosted", name=kind)


def _listed(item: Json) -> Json:
    kind = item_type(item)
    listed = {**item, "type": kind, "id": item.get("id") or new_id(ID_PREFIXES.get(kind, "item"))}
    if kind in ("message", "function_call", "function_call_output"):
        listed.setdefault("status", "completed")
    if kind == "message" and isinstance(text := item.get("content"), str):
        spoken = {"type": "output_text", "text": text, "annotations": []}
        listed["content"] = [
            spoken if item.get("role") == "assistant" else {"type": "input_text", "text": text}
        ]
    return listed


def _message(role: str, content: Any) -> Seen:
    notes = [note for part in _parts(content) for note in part.get("annotations") or ()]
    citations = tuple(note.get("file_id") or note.get("url", "") for note in notes)
    kind = _ROLES.get(role, "system")
    return Seen(kind, _text(content), attachments=_attachments(content), citations=citations)


def _result(content: Any, call_id: str | None, tools: dict[str | None, str | None]) -> Seen:
    return Seen("result", _text(content), tools.get(call_id), call_id, _attachments(content))


def _parts(content: Any) -> list[Json]:
    return content if isinstance(content, list) else []


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(text for part in _parts(content) if (text := part.get("text") or part.get("refusal")))


def _attachments(content: Any) -> tuple[str, ...]:
    sources = []
    for part in _parts(content):
        # Chat Completions nests under the part's type what the Responses API puts in the part itself.
        nested = part.get(part.get("type", ""))
        fields = nested if isinstance(nested, dict) else part
        keys = ("url", "image_url", "file_url", "file_data", "file_id")
        sources += [fields[key] for key in keys if fields.get(key)][:1]
    return tuple(sources)
