"""A request to Chat Completions, and its response whole or in chunks."""

import time
from collections.abc import Iterator

from callboard.testing.answers import Answer
from callboard.testing.faults import BadEnding
from callboard.testing.wire import tokens
from callboard.testing.wire.chat_rules import check_chat
from callboard.testing.wire.errors import Json, require
from callboard.testing.wire.exchange import ApiExchange, Frame, Rendering, call_id, cut, deltas
from callboard.testing.wire.reading import read_messages
from callboard.testing.wire.store import new_id

_DETAIL = {"type": "reasoning.text", "index": 0}


class ChatExchange(ApiExchange):
    def read(self) -> None:
        seen = read_messages(require(self.request.body, "messages", list))
        reach = len(seen) if self.service.vendor.hoists_system_messages else 1
        self.request.instructions = "\n".join(each.text for each in seen[:reach] if each.kind == "system")
        self.request.seen = (*(each for each in seen[:reach] if each.kind != "system"), *seen[reach:])

    def check(self) -> None:
        check_chat(self.request.body, self.request.model, self.service.vendor)

    def render(self, answer: Answer, ending: BadEnding | None) -> Rendering:
        head = {"id": new_id("chatcmpl"), "created": int(time.time()), "model": self.request.model}
        message, usage = self._message(answer), self._usage(answer)
        finish = self._finish_reason(answer, ending)
        choice = {"index": 0, "message": message, "finish_reason": finish}
        body = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
        if not self.streamed:
            return Rendering(body)
        head["object"] = "chat.completion.chunk"
        frames = cut(list(self._chunks(head, message)), ending)
        if ending and ending.how in ("flat_error", "nested_error", "failed"):
            error = {"message": ending.message, "type": ending.code, "param": None, "code": ending.code}
            flat = ending.how == "flat_error"
            return Rendering(
                body, frames, [Frame({"object": "error", **error} if flat else {"error": error})]
            )
        closing = [Frame({**head, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})]
        if (self.request.body.get("stream_options") or {}).get("include_usage"):
            closing.append(Frame({**head, "choices": [], "usage": usage}))
        return Rendering(body, frames, [*closing, Frame("[DONE]")])

    def _message(self, answer: Answer) -> Json:
        vendor = self.service.vendor
        content = answer.text or (None if answer.calls or answer.refusal else "")
        message: Json = {"role": "assistant", "content": content, "refusal": answer.refusal}
        if vendor.reasoning_content:
            message["reasoning_content"] = answer.reasoning or ""
        if vendor.reasoning_details and answer.reasoning:
            signature = self.service.store.sign(answer.reasoning)
            message["reasoning_details"] = [{**_DETAIL, "text": answer.reasoning, "signature": signature}]
        if pages := [dict(each) for each in answer.citations if each.get("type") == "url_citation"]:
            message["annotations"] = [{"type": page.pop("type"), "url_citation": page} for page in pages]
        if answer.calls:
            message["tool_calls"] = [
                {
                    "id": call_id(call, vendor),
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in answer.calls
            ]
            if vendor.signs_calls:
                signed = {"google": {"thought_signature": self.service.store.seal()}}
                message["tool_calls"][0]["extra_content"] = signed
        return message

    def _finish_reason(self, answer: Answer, ending: BadEnding | None) -> str:
        if ending and ending.how == "incomplete":
            return "length" if ending.code == "max_output_tokens" else ending.code
        if not answer.calls:
            return "stop"
        return self.service.vendor.streamed_calls_finish if self.streamed else "tool_calls"

    def _usage(self, answer: Answer) -> Json:
        used = tokens.usage(self.request, answer)
        apart = used["reasoning_tokens"] if self.service.vendor.reasoning_counted_apart else 0
        return {
            "prompt_tokens": used["input_tokens"],
            "prompt_tokens_details": {
                "cached_tokens": used["cached_tokens"],
                "cache_write_tokens": used["cache_write_tokens"],
            },
            "completion_tokens": used["output_tokens"] - apart,
            "completion_tokens_details": {"reasoning_tokens": used["reasoning_tokens"]},
            "total_tokens": used["input_tokens"] + used["output_tokens"],
        }

    def _chunks(self, head: Json, message: Json) -> Iterator[Frame]:
        vendor = self.service.vendor

        def chunk(delta: Json, *, is_delta: bool = False) -> Frame:
            choice = {"index": 0, "delta": delta, "finish_reason": None}
            return Frame({**head, "choices": [choice]}, is_delta=is_delta)

        if vendor.filter_chunks:
            yield Frame({**head, "choices": [], "prompt_filter_results": []})
        yield chunk({"role": "assistant", "content": ""})
        for piece in deltas(message.get("reasoning_content", "")):
            yield chunk({"reasoning_content": piece})
        for detail in message.get("reasoning_details", ()):
            for piece in deltas(detail["text"]):
                yield chunk({"reasoning_details": [{**_DETAIL, "text": piece}]})
            yield chunk({"reasoning_details": [{**_DETAIL, "signature": detail["signature"]}]})
        for key in ("content", "refusal"):
            for piece in deltas(message[key] or ""):
                yield chunk({key: piece}, is_delta=True)
        if "annotations" in message:
            yield chunk({"annotations": message["annotations"]})
        for position, call in enumerate(message.get("tool_calls", ())):
            index = 0 if vendor.calls_share_index else position
            yield chunk(
                {"tool_calls": [{**call, "index": index, "function": call["function"] | {"arguments": ""}}]}
            )
            for piece in deltas(call["function"]["arguments"]):
                yield chunk(
                    {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}, is_delta=True
                )
        if vendor.filter_chunks:
            yield Frame(
                {**head, "choices": [{"index": 0, "finish_reason": None, "content_filter_results": {}}]}
            )
