"""A server's requests for input, put one at a time. No connection is held while one waits."""

import json
from collections.abc import Callable
from typing import Any, Self

from mcp import types
from pydantic import BaseModel

from callboard.actors.tools.input_request import InputGiven, InputNeeded
from callboard.messages import bounds, exact_json
from callboard.messages.values import well_formed

_CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
_ACTIONS = {"ok": "accept", "error": "decline", "expired": "cancel"}
_MESSAGE_CHARACTERS = 10_000
_KEYWORDS = frozenset(
    {"type", "title", "description", "default", "format", "enum", "const", "required"}
    | {"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"}
)


class Unanswerable(Exception):
    """Callboard will not put this request to anyone."""


class InputRequired(Exception):
    def __init__(self, result: dict[str, Any]) -> None:
        self.result = result


async def ask_outside(message: Any, call_next: Any) -> Any:
    """Middleware. Only a server without a handshake is told of it, since an older one would hold its call."""
    if message.method != "tools/call" or _CAPABILITIES not in message.meta:
        return await call_next(message)
    able = {**message.meta[_CAPABILITIES], "elicitation": {"form": {}}}
    result = await call_next(message.with_meta({_CAPABILITIES: able}))
    if result.get("resultType") == "input_required" and result.get("inputRequests"):
        raise InputRequired(result)
    return result


class Questions(BaseModel):
    """What the journal keeps of a call between two of its requests."""

    request_state: str | None = None
    open: dict[str, tuple[str, dict[str, Any]]] = {}
    answers: dict[str, types.ElicitResult] = {}
    count: int = 0

    @classmethod
    def after(cls, given: InputGiven | None) -> Self:
        if not given:
            return cls()
        questions = cls.model_validate(given.state)
        del questions.open[key := next(iter(questions.open))]
        content = given.value if given.outcome == "ok" else None
        answer = {"action": _ACTIONS[given.outcome], "content": content}
        questions.answers[key] = types.ElicitResult.model_validate(answer)
        return questions

    def next_round(self, result: dict[str, Any], without_secrets: Callable[[str], str]) -> "Questions":
        text = exact_json.dumps(result)
        if len(text) > bounds.DATA_CHARACTERS:
            raise Unanswerable(f"its request has more than {bounds.DATA_CHARACTERS:,} characters")
        asked = types.InputRequiredResult.model_validate(json.loads(well_formed(without_secrets(text))))
        if asked.request_state != result.get("requestState"):
            raise Unanswerable("its request cannot be stored, as it holds a secret")
        forms = {}
        for key, request in (asked.input_requests or {}).items():
            if not isinstance(form := request.params, types.ElicitRequestFormParams):
                raise Unanswerable("it asks for something other than a form")
            forms[key] = form.message[:_MESSAGE_CHARACTERS], _form(form.requested_schema)
        if self.count + len(forms) > bounds.QUESTIONS:
            raise Unanswerable(f"it has asked more than {bounds.QUESTIONS} questions")
        return Questions(request_state=asked.request_state, open=forms, count=self.count + len(forms))

    def next(self) -> InputNeeded:
        message, schema = next(iter(self.open.values()))
        return InputNeeded(message, schema, self.model_dump(mode="json", exclude_none=True))


def _form(schema: dict[str, Any]) -> dict[str, Any]:
    """The protocol's flat form. The supervisor checks answers by it, and must run no stranger's pattern."""
    fields = schema.get("properties")
    fields = {name: _field(one) for name, one in fields.items()} if isinstance(fields, dict) else {}
    return _field(schema) | {"type": "object", "properties": fields, "additionalProperties": False}


def _field(schema: object, depth: int = 0) -> dict[str, Any]:
    if not isinstance(schema, dict) or depth > 2:
        return {}
    kept = {key: value for key, value in schema.items() if key in _KEYWORDS}
    for key in ("oneOf", "anyOf"):
        if isinstance(schema.get(key), list):
            kept[key] = [_field(one, depth + 1) for one in schema[key]]
    return kept | ({"items": _field(schema["items"], depth + 1)} if "items" in schema else {})
