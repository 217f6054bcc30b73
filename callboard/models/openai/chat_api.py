"""Chat Completions: the request, and its stream of chunks."""

from dataclasses import dataclass, field
from typing import Any

from callboard.messages.transcript import Attachment
from callboard.models.failures import check_finish_reason, declined, reported
from callboard.models.openai.body import citations_from, function_of, instructions_and_format
from callboard.models.rendering import Message, unshown
from callboard.models.request import ModelRequest
from callboard.models.stream_reader import ParsedResponse, StreamReader, as_text, calls_from, usage_from
from callboard.models.transport.encoding import Json, by_reference, without_nulls
from callboard.models.view import Listener


def body(request: ModelRequest) -> Json:
    instructions, output_format = instructions_and_format(request)
    system = [{"role": "system", "content": instructions}] if instructions else []
    fields = {
        **request.model.settings,
        "model": request.model.name,
        "messages": [*system, *request.items(lambda messages: [_encoded(one, request) for one in messages])],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if output_format:
        fields["response_format"] = {"type": "json_schema", "json_schema": output_format}
    tools: list[Json] = [{"type": "function", "function": function_of(one)} for one in request.tools.specs]
    return request.finished(fields, tools)


def _encoded(message: Message, request: ModelRequest) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.answers, "content": message.text}
    if message.role == "assistant":
        return _from_assistant(message, request)
    if not message.attachments:
        return {"role": message.role, "content": message.text}
    text = [{"type": "text", "text": message.text}] if message.text else []
    return {"role": message.role, "content": [*text, *map(_attached, message.attachments)]}


def _from_assistant(message: Message, request: ModelRequest) -> Json:
    native, vendor = message.native or {}, request.vendor
    encoded: Json = {"role": "assistant", "content": message.text or None}
    if "reasoning_content" in native or vendor.wants_reasoning_content:
        encoded["reasoning_content"] = native.get("reasoning_content", "")
    # A router has many vendors' models behind one address, and each takes back only its own.
    if "reasoning_details" in native and native["model"] == request.model.name:
        encoded["reasoning_details"] = native["reasoning_details"]
    if not message.calls:
        return encoded
    calls: list[Json] = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    for call, extra in zip(calls, native.get("extra_content", ()), strict=False):
        if extra:
            call["extra_content"] = extra
    if vendor.stand_in_signature and "extra_content" not in native:
        for call in calls:
            call["extra_content"] = {"google": {"thought_signature": vendor.stand_in_signature}}
    return encoded | {"tool_calls": calls}


def shows(attachment: Attachment) -> bool:
    return bool(_attached(attachment)["type"] != "text")


def _attached(attachment: Attachment) -> Json:
    url = attachment.true_url
    if attachment.kind == "image" and url:
        image = without_nulls({"url": by_reference(url), "detail": attachment.detail})
        return {"type": "image_url", "image_url": image}
    if url is None and attachment.kind == "file":
        return {"type": "file", "file": {"file_id": attachment.file_id}}
    if url and url.startswith("data:"):
        return {
            "type": "file",
            "file": {"file_data": by_reference(url), "filename": attachment.filename or "file"},
        }
    return {"type": "text", "text": unshown(attachment)}  # A file's URL, or an uploaded image.


@dataclass(slots=True)
class _OpenCall:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: Any = None


class ChatReader(StreamReader):
    def __init__(self, request: ModelRequest, listener: Listener) -> None:
        super().__init__(request, listener)
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_details: list[Json] = []
        self._annotations: list[Json] = []
        self._calls: list[_OpenCall] = []
        self._call_at: dict[int | None, _OpenCall] = {}
        self._finish_reason: str | None = None

    def _take(self, event: Json) -> str | None:
        if event.get("error") or event.get("object") == "error":
            raise reported(event)
        if "service_tier" in event:
            self.reported.tier = event["service_tier"] or self.reported.tier
        if event.get("usage"):
            self.usage = usage_from(event["usage"], "prompt_tokens", "completion_tokens")
            self.reported.counts = event["usage"]
        if not event.get("choices"):
            self.has_final_counts = self.usage is not None
            return None
        choice = event["choices"][0]
        if choice.get("error"):
            raise reported(choice)
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        self.has_final_counts = bool(self._finish_reason and self.usage)
        delta = choice.get("delta") or {}
        for piece in delta.get("tool_calls") or ():
            self._take_call(piece)
        if refusal := delta.get("refusal"):
            self._refusal.append(refusal)
        if reasoning := delta.get("reasoning_content"):
            self._reasoning.append(reasoning)
        if thought := reasoning or delta.get("reasoning"):
            self._reasoned(thought)
            self._wrote(thought)
        for piece in delta.get("reasoning_details") or ():
            self._take_reasoning_detail(piece)
            self._reasoned(None if thought else piece.get("text") or piece.get("summary"))
        if annotations := delta.get("annotations"):
            self._annotations += annotations
        text: str | list[Json] | None = delta.get("content")
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        if text:
            self._text.append(text)
        return text

    def _take_reasoning_detail(self, piece: Json) -> None:
        """Text comes in pieces, and its signature holds only for the whole."""
        last = self._reasoning_details[-1] if self._reasoning_details else {}
        name = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece.get("type", ""))
        if name and (last.get("type"), last.get("index")) == (piece["type"], piece.get("index")):
            text = (last.get(name) or "") + (piece.get(name) or "")
            last |= {key: value for key, value in piece.items() if value} | {name: text}
        else:
            self._reasoning_details.append(piece)

    def _take_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        call_id, name = piece.get("id") or "", function.get("name") or ""
        call = self._call_at.get(piece.get("index"))
        # Some servers give every call the index 0. Then a new id marks the next, or without ids a name.
        if call is None or (call_id not in ("", call.id) if call.id else bool(name and call.name)):
            call = self._call_at[piece.get("index")] = _OpenCall(call_id)
            self._calls.append(call)
        call.id = call.id or call_id
        call.name = call.name or name
        call.arguments.append(as_text(function.get("arguments")))
        self._wrote(call.arguments[-1])
        call.extra_content = piece.get("extra_content") or call.extra_content

    def _assemble(self) -> ParsedResponse:
        if self._refusal and self._finish_reason:
            raise declined("".join(self._refusal))
        check_finish_reason(self._finish_reason)
        native: Json = {}
        # Most servers want reasoning back only beside calls.
        if self._reasoning and (self._calls or self._request.vendor.wants_reasoning_content):
            native["reasoning_content"] = "".join(self._reasoning)
        if self._reasoning_details:
            native |= {"reasoning_details": self._reasoning_details, "model": self._request.model.name}
        if any(call.extra_content for call in self._calls):
            native["extra_content"] = [call.extra_content for call in self._calls]
        calls = calls_from((call.id, call.name, "".join(call.arguments)) for call in self._calls)
        return ParsedResponse(
            text=self._mending(calls)("".join(self._text)),
            calls=calls,
            citations=tuple(citations_from(self._annotations)),
            native=native,
        )
