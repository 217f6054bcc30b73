"""A request to the Responses API: the history that it continues, its rules, and what is stored after it."""

import time

from callboard.testing.answers import Answer
from callboard.testing.faults import BadEnding
from callboard.testing.request import Request
from callboard.testing.wire import tokens
from callboard.testing.wire.errors import Json, refused, require
from callboard.testing.wire.exchange import ApiExchange, Rendering
from callboard.testing.wire.item_rules import (
    check_calls_answered,
    check_item,
    check_reasoning_pairs,
    check_unique_ids,
    resolve,
)
from callboard.testing.wire.reading import item_type, read_items, tool_names
from callboard.testing.wire.response_events import output_items, stream_response
from callboard.testing.wire.service import Service
from callboard.testing.wire.store import History, StoredConversation, StoredResponse, WireItem, new_id
from callboard.testing.wire.tool_rules import check_function, check_output_format


class ResponsesExchange(ApiExchange):
    def __init__(self, request: Request, service: Service) -> None:
        super().__init__(request, service)
        self._input: list[Json] = []
        self._previous_id: str | None = None
        self._conversation_id: str | None = None
        self._conversation: StoredConversation | None = None
        self._history: History | None = None
        self._held: list[WireItem] = []
        self._sent: list[WireItem] = []
        self._response: Json = {}

    @property
    def items(self) -> list[WireItem]:
        return self._held + self._sent

    def read(self) -> None:
        body, store, vendor = self.request.body, self.service.store, self.service.vendor
        given = body.get("input") or []
        self._input = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if vendor.previous_response == "followed":
            self._previous_id = body.get("previous_response_id")
        if vendor.conversations and (named := body.get("conversation")):
            self._conversation_id = named if isinstance(named, str) else named["id"]
        if continued := store.responses.get(self._previous_id or ""):
            self._history = continued.whole
        elif conversation := store.conversations.get(self._conversation_id or ""):
            self._history = conversation.history
        self._held = self._history.items() if self._history else []
        self._sent = read_items((resolve(item, self.service) for item in self._input), self._held)
        self.request.instructions = require(body, "instructions", str) if body.get("instructions") else ""
        self.request.seen = tuple(item.seen for item in self.items)
        self.request.tools += self._added_tools()

    def _added_tools(self) -> tuple[str, ...]:
        added = (item.wire["tools"] for item in self.items if item.seen.name == "additional_tools")
        return tool_names(tool for tools in added for tool in tools)

    def check(self) -> None:
        conversation = self._check_state()
        self._check_settings()
        for index, item in enumerate(self._input):
            check_item(item, f"input[{index}]", self.service)
        check_unique_ids(self.items)
        if not self.service.vendor.bare_responses:
            check_reasoning_pairs(self._held, self._sent, self.service.store)
        check_calls_answered(self.items)
        added = self._added_tools()
        for call in (item for item in self._input if item_type(item) == "function_call"):
            if call["name"] in added and not call.get("namespace"):
                message = f"Missing namespace for function_call '{call['name']}'."
                raise refused("missing_namespace", f"{message} It does not exist in the default namespace.")
        if conversation:
            conversation.busy = True
            self._conversation = conversation

    def render(self, answer: Answer, ending: BadEnding | None) -> Rendering:
        output = output_items(answer, self.service)
        self.service.store.note_output(output)
        self._response = self._completed(answer, output)
        if ending and ending.how in ("failed", "overflow"):
            error = {"code": ending.code, "message": ending.message}
            self._response |= {"status": "failed", "error": error, "output": [], "usage": None}
        elif ending and ending.how == "incomplete" and not self.service.vendor.bare_responses:
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": ending.code}}
            if output and "status" in output[-1]:
                output[-1]["status"] = "incomplete"
        if not self.streamed:
            return Rendering(self._response)
        return stream_response(self._response, output, ending, self.service.vendor)

    def commit(self) -> None:
        store = self.service.store
        if not self._response["store"] and not self._conversation:
            return
        asked = store.extend(self._history or History(), self._sent)
        whole = store.extend(asked, read_items(self._response["output"], ()))
        if self._response["store"]:
            store.responses[self._response["id"]] = StoredResponse(self._response, asked, whole)
        if self._conversation:
            self._conversation.history = whole

    def release(self) -> None:
        if self._conversation:
            self._conversation.busy = False
            self._conversation = None

    def usage(self, answer: Answer) -> Json:
        used = tokens.usage(self.request, answer)
        return {
            "input_tokens": used["input_tokens"],
            "input_tokens_details": {
                "cached_tokens": used["cached_tokens"],
                "cache_write_tokens": used["cache_write_tokens"],
            },
            "output_tokens": used["output_tokens"],
            "output_tokens_details": {"reasoning_tokens": used["reasoning_tokens"]},
            "total_tokens": used["input_tokens"] + used["output_tokens"],
        }

    def _check_state(self) -> StoredConversation | None:
        if self._previous_id is not None and self._conversation_id:
            message = (
                "Mutually exclusive parameters: ''. Ensure you are only providing one of: "
                "'previous_response_id' or 'conversation'."
            )
            raise refused("chain_and_conversation", message, code="mutually_exclusive_parameters")
        if self._previous_id is not None and self._history is None:
            rule = "previous_response_not_found"
            message = f"Previous response with id '{self._previous_id}' not found."
            raise refused(rule, message, param="previous_response_id", code=rule)
        if self._conversation_id:
            conversation = self.service.store.conversation(self._conversation_id)
            conversation.check_free()
            return conversation
        if not self._input and self._history is None:
            message = 'One of "input" or "previous_response_id" or "conversation" must be provided.'
            raise refused("no_input", message, code="missing_required_parameter")
        return None

    def _check_settings(self) -> None:
        body, vendor = self.request.body, self.service.vendor
        for index, tool in enumerate(body.get("tools") or ()):
            if require(tool, "type", str, f"tools[{index}]") == "function":
                check_function(tool, f"tools[{index}]", 128, vendor)
        if (format := (body.get("text") or {}).get("format") or {}).get("type") == "json_schema":
            check_output_format(format, "text.format", vendor)
        if (most := body.get("max_output_tokens")) is not None and most < 16:
            message = (
                "Invalid 'max_output_tokens': integer below minimum value. "
                f"Expected a value >= 16, but got {most} instead."
            )
            raise refused(
                "output_limit_too_low", message, param="max_output_tokens", code="integer_below_min_value"
            )
        if self.service.reasoning is False and "reasoning.encrypted_content" in (body.get("include") or ()):
            message = "Encrypted content is not supported with this model."
            raise refused("encrypted_content_unsupported", message, param="include")

    def _completed(self, answer: Answer, output: list[Json]) -> Json:
        body = self.request.body
        return {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.request.model,
            "status": "completed",
            "error": None,
            "incomplete_details": None,
            "instructions": body.get("instructions"),
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice", "auto"),
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            "metadata": body.get("metadata") or {},
            "store": self.service.vendor.stores and body.get("store") is not False,
            "previous_response_id": self._previous_id,
            "conversation": {"id": self._conversation_id} if self._conversation_id else None,
            "output": output,
            "usage": self.usage(answer),
        }
