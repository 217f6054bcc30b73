"""A response of the Responses API as a stream of events."""

from collections.abc import Iterator

from callboard.testing.faults import BadEnding
from callboard.testing.vendors import VendorProfile
from callboard.testing.wire.errors import Json
from callboard.testing.wire.exchange import Frame, Rendering, cut, deltas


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
    yield {"type": "response.output_item.done", "item": item}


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
