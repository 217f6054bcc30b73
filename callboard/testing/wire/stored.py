"""The endpoints that read and write what is stored, without asking the model."""

import time

from aiohttp import web

from callboard.testing.answers import Answer
from callboard.testing.request import Request
from callboard.testing.wire.errors import Json, check_choice, check_length, refused, require
from callboard.testing.wire.item_rules import check_item, check_unique_ids, resolve
from callboard.testing.wire.reading import read_items
from callboard.testing.wire.responses import ResponsesExchange
from callboard.testing.wire.service import Service
from callboard.testing.wire.store import History, StoredConversation, new_id


def list_models(service: Service, http: web.Request, body: Json) -> Json:
    names = ["emulated"] if service.models is None else service.models
    models = [{"id": name, "object": "model", "created": 0, "owned_by": "callboard"} for name in names]
    return {"object": "list", "data": models}


def get_response(service: Service, http: web.Request, body: Json) -> Json:
    return service.store.response(http.match_info["id"]).wire


def delete_response(service: Service, http: web.Request, body: Json) -> Json:
    id = get_response(service, http, body)["id"]
    service.store.responses.pop(id, None)
    return {"id": id, "object": "response.deleted", "deleted": True}


def list_input_items(service: Service, http: web.Request, body: Json) -> Json:
    """All that the response was given, what it inherited included."""
    return _page(service.store.response(http.match_info["id"]).input, http)


def compact(service: Service, http: web.Request, body: Json) -> Json:
    """The user's messages, and one sealed item for all the rest. The id continues no chain."""
    request = Request(None, "responses", require(body, "model", str), body=body)
    service.check_model(request.model)
    exchange = ResponsesExchange(request, service)
    exchange.read()
    try:
        exchange.check()
    finally:
        exchange.release()
    sealed = {"type": "compaction", "id": new_id("cmp"), "encrypted_content": service.store.seal()}
    return {
        "id": new_id("resp"),
        "object": "response.compaction",
        "created_at": int(time.time()),
        "output": [*(item.wire for item in exchange.items if item.seen.kind == "user"), sealed],
        "usage": exchange.usage(Answer()),
    }


def create_conversation(service: Service, http: web.Request, body: Json) -> Json:
    id, metadata = new_id("conv"), body.get("metadata") or {}
    wire = {"id": id, "object": "conversation", "created_at": int(time.time()), "metadata": metadata}
    conversation = StoredConversation(wire)
    _append(conversation, body.get("items") or [], service)
    service.store.conversations[id] = conversation
    return wire


def get_conversation(service: Service, http: web.Request, body: Json) -> Json:
    return service.store.conversation(http.match_info["id"]).wire


def delete_conversation(service: Service, http: web.Request, body: Json) -> Json:
    id = get_conversation(service, http, body)["id"]
    service.store.conversations.pop(id, None)
    return {"id": id, "object": "conversation.deleted", "deleted": True}


def append_items(service: Service, http: web.Request, body: Json) -> Json:
    conversation = service.store.conversation(http.match_info["id"])
    conversation.check_free()
    return _listing(_append(conversation, require(body, "items", list), service), has_more=False)


def list_items(service: Service, http: web.Request, body: Json) -> Json:
    return _page(service.store.conversation(http.match_info["id"]).history, http)


def _append(conversation: StoredConversation, items: list[Json], service: Service) -> list[Json]:
    check_length("too_many_items", items, 20, "items")
    for index, item in enumerate(items):
        check_item(item, f"items[{index}]", service)
    held = conversation.history.items()
    added = read_items((resolve(item, service) for item in items), held)
    check_unique_ids(held + added)
    conversation.history = service.store.extend(conversation.history, added)
    return [item.wire for item in added]


def _page(history: History, http: web.Request) -> Json:
    limit, order = int(http.query.get("limit", 20)), http.query.get("order", "desc")
    check_choice("page_order", order, ("asc", "desc"), "order")
    if not 1 <= limit <= 100:
        code = "integer_below_min_value" if limit < 1 else "integer_above_max_value"
        message = f"Invalid 'limit': expected a value from 1 to 100, but got {limit} instead."
        raise refused("page_size", message, param="limit", code=code)
    items = [item.wire for item in history.items()][:: 1 if order == "asc" else -1]
    if after := http.query.get("after"):
        ids = [item["id"] for item in items]
        if after not in ids:
            raise refused("page_start", f"Item with id '{after}' not found.", param="after", status=404)
        items = items[ids.index(after) + 1 :]
    return _listing(items[:limit], has_more=len(items) > limit)


def _listing(items: list[Json], *, has_more: bool) -> Json:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more}
