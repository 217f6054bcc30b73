"""A response of the Responses API as a stream of events."""

from collections.abc import Iterator, Mapping
from typing import Any

from callboard.testing.answers import Answer
from callboard.testing.faults import BadEnding
from callboard.testing.vendors import VendorProfile
from callboard.testing.wire.errors import Json
from callboard.testing.wire.exchange import Frame, Rendering, call_id, cut, deltas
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


def stream_response(
    response: Json, output: list[Json], ending: BadEnding | None, vendor: VendorProfile
) -> Rendering:
    started = {**response, "status": "in_progress", "output": []}
    started |= dict.fromkeys(("usage", "error", "incomplete_details"))
    events: list[Json] = [
        {"type": f"response.{stage}", "response": started} for stage in ("created", "in_progress")
    ]
    for index, item in enumerate(output):
        place = {} if vendor.bare_responses else {"output_index": index}
        events += ({**event, **place} for event in _item_events(item, vendor))
    frames = cut(_frames(events, 0, vendor), ending)
    return Rendering(response, frames, _frames(_closing(response, ending), len(frames), vendor))


def _frames(events: list[Json], first: int, vendor: VendorProfile) -> list[Frame]:
    return [
        Frame(
            event if vendor.bare_responses else {**event, "sequence_number": number},
            event["type"],
            is_delta="delta" in event,
        )
        for number, event in enumerate(events, first)
    ]


def _closing(response: Json, ending: BadEnding | None) -> list[Json]:
    terminal = {"type": f"response.{response['status']}", "response": response}
    if ending is None:
        return [terminal]
    error = {"code": ending.code, "message": ending.message, "param": None}
    match ending.how:
        case "flat_error":
            return [{"type": "error", **error}]
        case "nested_error":
            return [{"type": "error", "error": {"type": ending.code, **error}}]
        case "overflow":
            overflow = {**error, "type": "invalid_request_error", "param": "input"}
            return [{"type": "error", "error": overflow}, terminal]
    return [terminal]


def _item_events(item: Json, vendor: VendorProfile) -> Iterator[Json]:
    yield {"type": "response.output_item.added", "item": _just_begun(item)}
    owner = {"item_id": item.get("id") or item.get("call_id")}
    if item["type"] == "message":
        for index, part in enumerate(item["content"]):
            yield from ({**event, **owner, "content_index": index} for event in _part_events(part))
    elif item["type"] == "function_call":
        for delta in deltas(item["arguments"]):
            yield {"type": "response.function_call_arguments.delta", "delta": delta, **owner}
        if not vendor.bare_responses:
            yield {"type": "response.function_call_arguments.done", "arguments": item["arguments"], **owner}
    elif item["type"] == "reasoning":
        for index, part in enumerate(item["summary"]):
            yield from ({**event, **owner, "summary_index": index} for event in _summary_events(part))
    yield {"type": "response.output_item.done", "item": item}


def _summary_events(part: Json) -> Iterator[Json]:
    yield {"type": "response.reasoning_summary_part.added", "part": {**part, "text": ""}}
    for delta in deltas(part["text"]):
        yield {"type": "response.reasoning_summary_text.delta", "delta": delta}
    yield {"type": "response.reasoning_summary_text.done", "text": part["text"]}
    yield {"type": "response.reasoning_summary_part.done", "part": part}


def _just_begun(item: Json) -> Json:
    match item["type"]:
        case "message":
            return {**item, "status": "in_progress", "content": []}
        case "function_call":
            return {**item, "status": "in_progress", "arguments": ""}
        case "reasoning" if "encrypted_content" in item:
            # Partial at this point, so a client that replays it from here is refused.
            return {**item, "summary": [], "encrypted_content": item["encrypted_content"][:20]}
        case "reasoning":
            return item
    return {**item, "status": "in_progress"}


def _part_events(part: Json) -> Iterator[Json]:
    kind = part["type"]
    key = "text" if kind == "output_text" else "refusal"
    logprobs: Json = {"logprobs": []} if kind == "output_text" else {}
    blank = {**part, key: "", **({"annotations": []} if kind == "output_text" else {})}
    yield {"type": "response.content_part.added", "part": blank}
    for delta in deltas(part[key]):
        yield {"type": f"response.{kind}.delta", "delta": delta, **logprobs}
    for index, annotation in enumerate(part.get("annotations", ())):
        yield {
            "type": "response.output_text.annotation.added",
            "annotation_index": index,
            "annotation": annotation,
        }
    yield {"type": f"response.{kind}.done", key: part[key], **logprobs}
    yield {"type": "response.content_part.done", "part": part}
