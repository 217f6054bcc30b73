"""The Responses API: the request, and its stream of events.

An old output is replayed in one of the two ways that servers accept: whole and in order, or with
no reasoning, no hosted calls and no item ids.
"""

from collections.abc import Iterator

from callboard.messages.transcript import Attachment, Citation
from callboard.messages.values import well_formed
from callboard.models.failures import AttemptFailed, Kind, reported
from callboard.models.openai.citations import citations_from
from callboard.models.openai.request import finished, function_of, instructions_and_format
from callboard.models.rendering import Message
from callboard.models.stream_reader import (
    ParsedResponse,
    StreamReader,
    calls_from,
    cut_off,
    declined,
    usage_from,
)
from callboard.models.transport.encoding import Json, without_nulls
from callboard.models.vendors import Vendor
from callboard.models.view import FunctionCall, Listener, Prompt
from callboard.team.model import Model

PATH = "/responses"

_BETWEEN_MESSAGES = "\n\n"
_ENCRYPTED_REASONING = "reasoning.encrypted_content"


def request(model: Model, prompt: Prompt, messages: list[Message], vendor: Vendor, state: Json) -> Json:
    """`state` holds the fields that say who keeps the history."""
    instructions, output_format = instructions_and_format(model, prompt, vendor)
    items = [item for message in messages for item in _items(message)]
    body = {**model.settings, "model": model.name, "input": items, "stream": True, **state}
    if instructions:
        body["instructions"] = instructions
    if output_format:
        body["text"] = {**body.get("text", {}), "format": {"type": "json_schema", **output_format}}
    if vendor.encrypts_on_request and _ENCRYPTED_REASONING not in (include := body.get("include") or []):
        body["include"] = [*include, _ENCRYPTED_REASONING]
    tools = [{"type": "function", **function_of(tool)} for tool in prompt.tools]
    return finished(body, tools + [dict(tool) for tool in prompt.hosted_tools], vendor)


def _items(message: Message) -> Iterator[Json]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.answers, "output": message.text}
    elif items := _native_items(message):
        calls = iter(message.calls)
        for item in items:
            yield item | _call(next(calls)) if item["type"] == "function_call" else item
    elif message.role == "assistant":
        if message.text:
            phase = {"phase": message.native["phase"]} if message.native and "phase" in message.native else {}
            yield {"type": "message", "role": "assistant", "content": message.text, **phase}
        yield from map(_call, message.calls)
    elif message.attachments:
        text = [{"type": "input_text", "text": message.text}] if message.text else []
        yield {"type": "message", "role": "user", "content": [*text, *map(_attached, message.attachments)]}
    else:
        yield {"type": "message", "role": message.role, "content": message.text}


def _native_items(message: Message) -> list[Json]:
    """Nothing if a call was added or removed since, as the output could then not be replayed whole."""
    if not message.native:
        return []
    items: list[Json] = message.native.get("items", [])
    return items if sum(item["type"] == "function_call" for item in items) == len(message.calls) else []


def _call(call: FunctionCall) -> Json:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


def _attached(attachment: Attachment) -> Json:
    url = attachment.url
    if attachment.kind == "image":
        source = {"image_url": url} if url else {"file_id": attachment.file_id}
        return {"type": "input_image", **source, "detail": attachment.detail or "auto"}
    if url is None:
        return {"type": "input_file", "file_id": attachment.file_id}
    if url.startswith("data:"):
        return {"type": "input_file", "file_data": url, "filename": attachment.filename or "file"}
    return {"type": "input_file", "file_url": url}


def continues(response: Json) -> str | None:
    """The id of the response or conversation that the server says a response goes on from."""
    conversation = response.get("conversation")
    held_by = conversation.get("id") if isinstance(conversation, dict) else conversation
    return held_by or response.get("previous_response_id") or None


class ResponsesReader(StreamReader):
    """`relies_on` is the id of the server-held history without which the request makes no sense."""

    def __init__(self, listener: Listener, relies_on: str | None, unreported_limit: int | None) -> None:
        super().__init__(listener)
        self.response: Json = {}
        self.lacks_encrypted_reasoning = False
        self.renamed_calls = False
        self._relies_on = relies_on
        self._unreported_limit = unreported_limit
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
            if self._told and event["item"]["type"] == "message":
                self._separator = _BETWEEN_MESSAGES
        elif kind == "response.created":
            self._check_history(event["response"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self.ended = True
            self.response = event["response"]
            self._ending = self.response.get("status") or kind.removeprefix("response.")
            self.usage = usage_from(self.response.get("usage"), "input_tokens", "output_tokens")
        elif kind == "error" or event.get("error"):
            raise reported(event)
        return None

    def _check_history(self, response: Json) -> None:
        if self._relies_on and continues(response) != self._relies_on:
            raise AttemptFailed(Kind.HISTORY_IGNORED, "the server ignored the history that it was pointed to")

    def _check_ending(self) -> None:
        if self._ending == "failed":
            raise reported(self.response.get("error") or "the response failed")
        if self._ending == "incomplete":
            raise cut_off((self.response.get("incomplete_details") or {}).get("reason") or "no reason given")
        if self._ending != "completed":
            raise AttemptFailed(Kind.BROKEN, "the stream stopped before the response was finished")
        self._check_history(self.response)
        if self.usage and self.usage.output_tokens == self._unreported_limit:
            raise cut_off("max_output_tokens")

    def _assemble(self) -> ParsedResponse:
        self._check_ending()
        # Servers leave items out of one place or the other.
        items = max(self._items, self.response.get("output") or [], key=len)
        text, citations = _text_of(items)
        found = [item for item in items if item["type"] == "function_call"]
        calls = calls_from((item.get("call_id"), item.get("name"), item.get("arguments")) for item in found)
        self.renamed_calls = [call.id for call in calls] != [item.get("call_id") for item in found]
        return ParsedResponse(text, calls, citations, self._native(items, bool(citations)))

    def _native(self, items: list[Json], has_citations: bool) -> Json:
        """What the text and the calls alone would not bring back."""
        kinds = [item["type"] for item in items]
        self.lacks_encrypted_reasoning = any(
            item["type"] == "reasoning" and not (item.get("encrypted_content") or item.get("content"))
            for item in items
        )
        if self.lacks_encrypted_reasoning:
            items = [{**item, "id": None} for item in items if item["type"] in ("message", "function_call")]
            kinds = [item["type"] for item in items]
        after_text = kinds[1:] if kinds[:1] == ["message"] else kinds
        if has_citations or any(kind != "function_call" for kind in after_text):
            return {"items": [_to_keep(item) for item in items]}
        return {"phase": items[0]["phase"]} if items and items[0].get("phase") else {}


def _text_of(items: list[Json]) -> tuple[str, tuple[Citation, ...]]:
    text = ""
    citations: list[Citation] = []
    for item in items:
        if item["type"] != "message":
            continue
        separator = _BETWEEN_MESSAGES if text else ""
        for part in item.get("content") or ():
            if part.get("type") == "refusal":
                raise declined(part.get("refusal") or "no reason given")
            if part.get("type") == "output_text" and part.get("text"):
                text, separator = text + separator, ""
                citations += citations_from(part.get("annotations"), len(text))
                text += well_formed(part["text"])
    return text, tuple(citations)


def _to_keep(item: Json) -> Json:
    kept = without_nulls(item)
    if item["type"] == "function_call":
        # The journal has these in the output's calls already.
        return {name: value for name, value in kept.items() if name not in ("call_id", "name", "arguments")}
    if item["type"] == "message":
        kept["content"] = [without_nulls(part | {"logprobs": None}) for part in item.get("content") or ()]
    return kept
