"""The Responses API: the request, and its stream of events.

An old output is replayed in one of the two ways that servers accept: whole and in order, or with
no reasoning, no hosted calls and no item ids.
"""

from collections.abc import Callable, Iterator
from typing import get_args

from callboard.messages.transcript import Attachment, Citation, Phase
from callboard.models.failures import AttemptFailed, Kind, cut_off, declined, reported
from callboard.models.openai.body import citations_from, function_of, instructions_and_format
from callboard.models.rendering import Message
from callboard.models.request import ModelRequest
from callboard.models.stream_reader import (
    BETWEEN_MESSAGES,
    ParsedResponse,
    StreamReader,
    calls_from,
    usage_from,
)
from callboard.models.transport.encoding import Json, by_reference, without_nulls
from callboard.models.view import FunctionCall, Listener, ToolSpec

_ENCRYPTED_REASONING = "reasoning.encrypted_content"


def body(request: ModelRequest) -> Json:
    model, vendor = request.model, request.vendor
    instructions, output_format = instructions_and_format(request)

    loaded = request.loaded

    def encode(messages: list[Message]) -> list[Json]:
        items = [item for message in messages for item in _items(message)]
        if request.prompt.found is not None:
            items = list(_with_found_tools(items, messages, loaded))
        if "phase" in vendor.unsupported_fields:
            return [without_nulls(item | {"phase": None}) for item in items]
        return items

    items = request.items(encode)
    fields = {**model.settings, "model": model.name, "input": items, "stream": True, **request.state}
    if instructions:
        fields["instructions"] = instructions
    if output_format:
        fields["text"] = {**fields.get("text", {}), "format": {"type": "json_schema", **output_format}}
    if vendor.encrypts_on_request and _ENCRYPTED_REASONING not in (include := fields.get("include") or []):
        fields["include"] = [*include, _ENCRYPTED_REASONING]
    return request.finished(fields, [_tool(one) for one in request.tools.specs if one.name not in loaded])


def _tool(tool: ToolSpec) -> Json:
    return {"type": "function", **function_of(tool)}


def _with_found_tools(
    items: list[Json], messages: list[Message], loaded: dict[str, ToolSpec]
) -> Iterator[Json]:
    """A tool that was added in the history has a namespace of its own name, which its calls must give."""
    loads = {message.answers: message.loads for message in messages if message.loads}
    for item in items:
        if item.get("type") == "function_call":
            item = without_nulls(item | {"namespace": item["name"] if item["name"] in loaded else None})
        yield item
        names = loads.get(item["call_id"], ()) if item.get("type") == "function_call_output" else ()
        if tools := [_tool(loaded[name]) for name in names if name in loaded]:
            yield {"type": "additional_tools", "role": "developer", "tools": tools}


def _items(message: Message) -> Iterator[Json]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.answers, "output": _content(message)}
    elif items := message.native_items("function_call"):
        calls = iter(message.calls)
        for item in items:
            yield item | _call(next(calls)) if item.get("type") == "function_call" else item
    elif message.role == "assistant":
        if message.text:
            phase = message.native.get("phase") if message.native else message.phase
            item = {"type": "message", "role": "assistant", "content": message.text}
            yield item | {"phase": phase} if phase else item
        yield from map(_call, message.calls)
    else:
        yield {"type": "message", "role": message.role, "content": _content(message)}


def _content(message: Message) -> str | list[Json]:
    if not message.attachments:
        return message.text
    text = [{"type": "input_text", "text": message.text}] if message.text else []
    return [*text, *map(_attached, message.attachments)]


def _call(call: FunctionCall) -> Json:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


def _attached(attachment: Attachment) -> Json:
    url = attachment.true_url
    if attachment.kind == "image":
        source = {"image_url": by_reference(url)} if url else {"file_id": attachment.file_id}
        return {"type": "input_image", **source, "detail": attachment.detail or "auto"}
    if url is None:
        return {"type": "input_file", "file_id": attachment.file_id}
    if url.startswith("data:"):
        return {
            "type": "input_file",
            "file_data": by_reference(url),
            "filename": attachment.filename or "file",
        }
    return {"type": "input_file", "file_url": url}


def continues(response: Json) -> str | None:
    """The id of the response or conversation that the server says a response goes on from."""
    conversation = response.get("conversation")
    held_by = conversation.get("id") if isinstance(conversation, dict) else conversation
    return held_by or response.get("previous_response_id") or None


class ResponsesReader(StreamReader):
    def __init__(self, request: ModelRequest, listener: Listener) -> None:
        super().__init__(request, listener)
        self._response: Json = {}
        self._items: list[Json] = []
        self._ending = ""
        self._separator = ""

    def _take(self, event: Json) -> str | None:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            delta: str = event["delta"]
            if self._separator and delta:
                delta, self._separator = self._separator + delta, ""
            return delta
        if kind == "response.output_item.done":
            self._items.append(event["item"])
            if self.has_text and event["item"]["type"] == "message":
                self._separator = BETWEEN_MESSAGES
        elif kind == "response.created":
            self._check_history(event["response"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self.ended = self.has_final_counts = True
            self._response = event["response"]
            self._ending = self._response.get("status") or kind.removeprefix("response.")
            self.usage = usage_from(self._response.get("usage"), "input_tokens", "output_tokens")
            self.reported.counts = self._response.get("usage") or {}
            self.reported.tier = self._response.get("service_tier")
            self.reported.searches = _searches(max(self._items, self._response.get("output") or [], key=len))
        elif kind == "error" or event.get("error"):
            raise reported(event)
        else:
            self._wrote(event.get("delta"))
            if kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
                self._reasoned(event.get("delta"))
            elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
                self._reasoned(BETWEEN_MESSAGES)
        return None

    def _check_history(self, response: Json) -> None:
        if (cursor := self._request.cursor) and continues(response) != cursor.id:
            raise AttemptFailed(Kind.HISTORY_IGNORED, "the server ignored the history that it was pointed to")

    def _check_ending(self) -> None:
        if self._ending == "failed":
            raise reported(self._response.get("error") or "the response failed")
        if self._ending == "incomplete":
            raise cut_off((self._response.get("incomplete_details") or {}).get("reason") or "no reason given")
        if self._ending != "completed":
            raise AttemptFailed(Kind.BROKEN, "the stream stopped before the response was finished")
        self._check_history(self._response)
        limit = self._request.model.settings.get("max_output_tokens")
        if self.usage and self.usage.output_tokens == limit and not self._request.vendor.reports_cutoff:
            raise cut_off("max_output_tokens")

    def _assemble(self) -> ParsedResponse:
        self._check_ending()
        # Servers leave items out of one place or the other.
        items = max(self._items, self._response.get("output") or [], key=len)
        found = [item for item in items if item["type"] == "function_call"]
        calls = calls_from((item.get("call_id"), item.get("name"), item.get("arguments")) for item in found)
        text, citations = _text_of(items, mend := self._mending(calls))
        is_as_stored = [call.id for call in calls] == [item.get("call_id") for item in found]
        messages = [item for item in items if item["type"] == "message"]
        answers = [item for item in messages if item.get("phase") != "commentary"][-1:]
        phase = messages[-1].get("phase") if messages else None
        return ParsedResponse(
            text,
            calls,
            citations,
            self._native(items, bool(citations)),
            final=None if answers == messages else _text_of(answers, mend)[0],
            phase=phase if phase in get_args(Phase) else None,
            stored=self._response if is_as_stored and self._request.state["store"] else None,
        )

    def _native(self, items: list[Json], has_citations: bool) -> Json:
        """What the text and the calls alone would not bring back."""
        kinds = [item["type"] for item in items]
        if any(
            item["type"] == "reasoning" and not (item.get("encrypted_content") or item.get("content"))
            for item in items
        ):
            # Not asked for from the start, because models that do not reason refuse the request.
            self.correction = {"encrypts_on_request": True}
            items = [{**item, "id": None} for item in items if item["type"] in ("message", "function_call")]
            kinds = [item["type"] for item in items]
        after_text = kinds[1:] if kinds[:1] == ["message"] else kinds
        if has_citations or any(kind != "function_call" for kind in after_text):
            return {"items": [_to_keep(item) for item in items]}
        return {"phase": items[0]["phase"]} if items and items[0].get("phase") else {}


def _searches(items: list[Json]) -> dict[str, int]:
    """Each has a fee. Opening a page that was found has none."""
    kinds = [
        item.get("type") for item in items if (item.get("action") or {}).get("type", "search") == "search"
    ]
    return {
        "web_searches": kinds.count("web_search_call"),
        "storage_searches": kinds.count("file_search_call"),
    }


def _text_of(items: list[Json], mend: Callable[[str], str]) -> tuple[str, tuple[Citation, ...]]:
    text = ""
    citations: list[Citation] = []
    for item in items:
        if item["type"] != "message":
            continue
        separator = BETWEEN_MESSAGES if text else ""
        for part in item.get("content") or ():
            if part.get("type") == "refusal":
                raise declined(part.get("refusal") or "no reason given")
            if part.get("type") == "output_text" and part.get("text"):
                text, separator = text + separator, ""
                citations += citations_from(part.get("annotations"), len(text))
                text += mend(part["text"])
    return text, tuple(citations)


def _to_keep(item: Json) -> Json:
    kept = without_nulls(item)
    if item["type"] == "function_call":
        # The journal has these in the output's calls already.
        return {name: value for name, value in kept.items() if name not in ("call_id", "name", "arguments")}
    if item["type"] == "message":
        kept["content"] = [without_nulls(part | {"logprobs": None}) for part in item.get("content") or ()]
    return kept
