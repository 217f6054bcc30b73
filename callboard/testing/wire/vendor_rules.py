"""How to tell that a vendor's own rule is broken. The vendors' table says who has which, and its error."""

import json
import re
from collections.abc import Callable
from itertools import pairwise, takewhile

from callboard.testing.request import Request
from callboard.testing.wire.errors import Json, Refused
from callboard.testing.wire.reading import item_type
from callboard.testing.wire.service import Service
from callboard.testing.wire.store import HistoryStore


def check_vendor_rules(request: Request, service: Service) -> None:
    for rule, error in service.vendor.rules.items():
        if _BROKEN[rule](request, service.store):
            raise Refused(rule, error)


def has_schema(request: Request) -> bool:
    chat, responses = request.body.get("response_format"), (request.body.get("text") or {}).get("format")
    return (chat or responses or {}).get("type") == "json_schema"


def _roles(request: Request) -> list[str]:
    """The roles of the messages that a chat template is given."""
    if request.api == "chat":
        return [message.get("role") for message in request.body["messages"]]
    roles: list[str] = []
    for seen in request.seen:
        joins_message = seen.kind == "call" and roles[-1:] == ["assistant"]
        if not joins_message and seen.kind not in ("reasoning", "hosted"):
            roles.append({"call": "assistant", "result": "tool"}.get(seen.kind, seen.kind))
    return roles


def _items(request: Request) -> list[Json]:
    items = request.body.get("input")
    return items if isinstance(items, list) else []


def _calling_messages(request: Request) -> list[Json]:
    return [message for message in request.body.get("messages", ()) if message.get("tool_calls")]


def _roles_do_not_alternate(request: Request, _: HistoryStore) -> bool:
    roles = _roles(request)
    if roles[:1] in (["system"], ["developer"]):
        del roles[0]
    repeated = any(first == second != "tool" for first, second in pairwise(roles))
    return repeated or roles[:1] != ["user"] or "system" in roles or "developer" in roles


def _signature_is_missing(request: Request, store: HistoryStore) -> bool:
    # Of parallel calls, only the first is signed.
    firsts = (message["tool_calls"][0] for message in _calling_messages(request))
    signatures = (call.get("extra_content", {}).get("google", {}).get("thought_signature") for call in firsts)
    return not all(
        each == "skip_thought_signature_validator" or store.sealed_here(each) for each in signatures
    )


def _details_are_missing(request: Request, store: HistoryStore) -> bool:
    """Only the calls since the user last spoke are checked. Pieces that were not joined are not signed."""
    turn = takewhile(lambda message: message["role"] != "user", reversed(request.body["messages"]))
    details = (message.get("reasoning_details") or [{}] for message in turn if message.get("tool_calls"))
    return not all(
        one.get("signature") == store.sign(one.get("text", "")) for each in details for one in each
    )


def _arguments_are_malformed(request: Request, _: HistoryStore) -> bool:
    try:
        for arguments in request.texts("call"):
            json.loads(arguments)
    except ValueError:
        return True
    return False


_BROKEN: dict[str, Callable[[Request, HistoryStore], bool]] = {
    "trailing_assistant": lambda request, _: _roles(request)[-1:] == ["assistant"],
    "two_trailing_assistants": lambda request, _: _roles(request)[-2:] == ["assistant", "assistant"],
    "user_after_tool": lambda request, _: ("tool", "user") in pairwise(_roles(request)),
    "roles_must_alternate": _roles_do_not_alternate,
    "missing_thought_signature": _signature_is_missing,
    "malformed_arguments": _arguments_are_malformed,
    "missing_reasoning_content": lambda request, _: any(
        message.get("reasoning_content") is None
        for message in (request.body["messages"] if request.tools else _calling_messages(request))
        if message["role"] == "assistant"
    ),
    "missing_reasoning_details": _details_are_missing,
    "schema_beside_tools": lambda request, _: has_schema(request) and bool(request.tools),
    "schema_unsupported": lambda request, _: has_schema(request),
    "call_id_format": lambda request, _: any(
        seen.call_id is not None and not re.fullmatch(r"[a-zA-Z0-9]{9}", seen.call_id)
        for seen in request.seen
    ),
    "previous_response_unsupported": lambda request, _: request.body.get("previous_response_id") is not None,
    "untyped_assistant_message": lambda request, _: any(
        item.get("role") == "assistant" and "type" not in item for item in _items(request)
    ),
    "item_reference_unsupported": lambda request, _: any(
        item_type(item) == "item_reference" for item in _items(request)
    ),
    "reasoning_without_text": lambda request, _: any(
        item_type(item) == "reasoning" and not item.get("content") for item in _items(request)
    ),
}
