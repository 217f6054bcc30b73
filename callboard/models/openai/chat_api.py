"""Chat Completions: the request, and its stream of chunks."""

from dataclasses import dataclass, field
from typing import Any

from callboard.messages.transcript import Attachment
from callboard.messages.values import well_formed
from callboard.models.failures import AttemptFailed, Kind, reported
from callboard.models.openai.citations import citations_from
from callboard.models.openai.request import finished, function_of, instructions_and_format
from callboard.models.rendering import Message
from callboard.models.stream_reader import (
    ParsedResponse,
    StreamReader,
    as_text,
    calls_from,
    cut_off,
    declined,
    usage_from,
)
from callboard.models.transport.encoding import Json, without_nulls
from callboard.models.vendors import Vendor
from callboard.models.view import Listener, Prompt
from callboard.team.model import Model

PATH = "/chat/completions"

_CUT_OFF = ("length", "model_length", "content_filter")
_FAILED = ("error", "abort", "insufficient_system_resource")


def request(model: Model, prompt: Prompt, messages: list[Message], vendor: Vendor) -> Json:
    instructions, output_format = instructions_and_format(model, prompt, vendor)
    system = [{"role": "system", "content": instructions}] if instructions else []
    body = {
        **model.settings,
        "model": model.name,
        "messages": system + [_encoded(message, vendor) for message in messages],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if output_format:
        body["response_format"] = {"type": "json_schema", "json_schema": output_format}
    tools: list[Json] = [{"type": "function", "function": function_of(tool)} for tool in prompt.tools]
    return finished(body, tools, vendor)


def _encoded(message: Message, vendor: Vendor) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.answers, "content": message.text}
    if message.calls:
        return _with_calls(message, vendor)
    if not message.attachments:
        return {"role": message.role, "content": message.text}
    text = [{"type": "text", "text": message.text}] if message.text else []
    return {"role": message.role, "content": [*text, *map(_attached, message.attachments)]}


def _with_calls(message: Message, vendor: Vendor) -> Json:
    native = message.native or {}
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
    encoded = {"role": "assistant", "content": message.text or None, "tool_calls": calls}
    if "reasoning_content" in native or vendor.wants_reasoning_content:
        encoded["reasoning_content"] = native.get("reasoning_content", "")
    return encoded


def _attached(attachment: Attachment) -> Json:
    url = attachment.url
    if attachment.kind == "image" and url:
        return {"type": "image_url", "image_url": without_nulls({"url": url, "detail": attachment.detail})}
    if url is None and attachment.kind == "file":
        return {"type": "file", "file": {"file_id": attachment.file_id}}
    if url and url.startswith("data:"):
        return {"type": "file", "file": {"file_data": url, "filename": attachment.filename or "file"}}
    # This API cannot carry a file's URL or an uploaded image. Failing would block the conversation for good.
    where = " ".join(filter(None, (attachment.filename, url or attachment.file_id)))
    return {"type": "text", "text": f"[Attached {attachment.kind}, whose content cannot be shown: {where}]"}


@dataclass(slots=True)
class _OpenCall:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: Any = None


class ChatReader(StreamReader):
    def __init__(self, listener: Listener) -> None:
        super().__init__(listener)
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._reasoning: list[str] = []
        self._annotations: list[Json] = []
        self._calls: list[_OpenCall] = []
        self._call_at: dict[int | None, _OpenCall] = {}
        self._finish_reason: str | None = None

    def _take(self, event: Json) -> str | None:
        if event.get("error"):
            raise reported(event)
        if event.get("usage"):
            self.usage = usage_from(event["usage"], "prompt_tokens", "completion_tokens")
        if not event.get("choices"):
            return None
        choice = event["choices"][0]
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        delta = choice.get("delta") or {}
        for piece in delta.get("tool_calls") or ():
            self._take_call(piece)
        if refusal := delta.get("refusal"):
            self._refusal.append(refusal)
        if reasoning := delta.get("reasoning_content"):
            self._reasoning.append(reasoning)
        if annotations := delta.get("annotations"):
            self._annotations += annotations
        text: str | list[Json] | None = delta.get("content")
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        if text:
            self._text.append(text)
        return text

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
        call.extra_content = piece.get("extra_content") or call.extra_content

    def _assemble(self) -> ParsedResponse:
        if self._finish_reason is None:
            raise AttemptFailed(Kind.BROKEN, "the stream stopped before the response was finished")
        if self._finish_reason in _FAILED:
            raise AttemptFailed(Kind.OVERLOADED, f"the response failed: {self._finish_reason}")
        if self._refusal:
            raise declined("".join(self._refusal))
        if self._finish_reason in _CUT_OFF:
            raise cut_off(self._finish_reason)
        native: Json = {}
        # Servers want reasoning back only beside calls.
        if self._calls and self._reasoning:
            native["reasoning_content"] = "".join(self._reasoning)
        if any(call.extra_content for call in self._calls):
            native["extra_content"] = [call.extra_content for call in self._calls]
        return ParsedResponse(
            text=well_formed("".join(self._text)),
            calls=calls_from((call.id, call.name, "".join(call.arguments)) for call in self._calls),
            citations=tuple(citations_from(self._annotations)),
            native=native,
        )
