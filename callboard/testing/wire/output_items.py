"""An answer as output items of the Responses API."""

from collections.abc import Mapping
from typing import Any

from callboard.testing.answers import Answer
from callboard.testing.wire.errors import Json
from callboard.testing.wire.exchange import call_id
from callboard.testing.wire.service import Service
from callboard.testing.wire.store import new_id

_HOSTED: dict[str, tuple[str, Json]] = {
    "web_search_call": ("ws", {"action": {"type": "search", "query": "emulated"}}),
    "file_search_call": ("fs", {"queries": ["emulated"]}),
    "code_interpreter_call": ("ci", {"code": "print(1)", "outputs": []}),
    "mcp_call": ("mcp", {"server_label": "emulated", "name": "emulated", "arguments": "{}"}),
}


def output_items(answer: Answer, service: Service) -> list[Json]:
    items = [] if answer.reasoning is None else [_reasoning(answer.reasoning, service)]
    if answer.commentary:
        items.append(_message(Answer(answer.commentary, phase="commentary")))
    items += map(_hosted, answer.hosted)
    if answer.text or answer.refusal:
        items.append(_message(answer))
    for call in answer.calls:
        item = {"type": "function_call", "status": "completed", "call_id": call_id(call, service.vendor)}
        if not service.vendor.bare_responses:
            item["id"] = new_id("fc")
        items.append({**item, "name": call.name, "arguments": call.arguments})
    return items


def _reasoning(text: str, service: Service) -> Json:
    item = {"type": "reasoning", "id": new_id("rs")}
    if service.vendor.bare_responses:
        return {**item, "summary": [], "content": [{"type": "reasoning_text", "text": text}]}
    summary = [{"type": "summary_text", "text": text}] if text else []
    return {**item, "summary": summary, "encrypted_content": service.store.seal()}


def _hosted(given: str | Mapping[str, Any]) -> Json:
    item: Json = {"type": given} if isinstance(given, str) else dict(given)
    prefix, defaults = _HOSTED.get(item["type"], ("item", {}))
    if item["type"] == "code_interpreter_call":
        item.setdefault("container_id", new_id("cntr"))
    return {"id": new_id(prefix), "status": "completed", **defaults, **item}


def _message(answer: Answer) -> Json:
    content: list[Json] = []
    if answer.text:
        annotations = [dict(citation) for citation in answer.citations]
        content.append({"type": "output_text", "text": answer.text, "annotations": annotations})
    if answer.refusal:
        content.append({"type": "refusal", "refusal": answer.refusal})
    message = {"type": "message", "id": new_id("msg"), "role": "assistant", "status": "completed"}
    return {**message, "content": content, **({"phase": answer.phase} if answer.phase else {})}
