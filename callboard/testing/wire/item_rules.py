"""Rules that one item of the Responses API can break by itself."""

from collections.abc import Sequence

from callboard.testing.wire.errors import Json, check_choice, check_length, refused, require
from callboard.testing.wire.reading import ID_PREFIXES, item_type
from callboard.testing.wire.service import Service
from callboard.testing.wire.store import HistoryStore, WireItem
from callboard.testing.wire.tool_rules import check_name

_MESSAGE_FIELDS = {"type", "id", "role", "content", "status", "phase"}
_INPUT_PARTS = ("input_text", "input_image", "input_file")
_LONGEST_OUTPUT = 10_485_760


def resolve(item: Json, service: Service) -> Json:
    """The stored item that a reference stands for. Anything else is returned as it is."""
    return service.store.items.get(item.get("id", ""), item) if item_type(item) == "item_reference" else item


def check_item(item: Json, path: str, service: Service) -> None:
    kind = item_type(item)
    _check_id(item, kind, path)
    unknown = [key for key in item if kind == "message" and key not in _MESSAGE_FIELDS]
    if item.get("status", "") is None:
        unknown.append("status")
    if unknown:
        param = f"{path}.{unknown[0]}"
        raise refused(
            "unknown_parameter", f"Unknown parameter: '{param}'.", param=param, code="unknown_parameter"
        )
    match kind:
        case "message":
            _check_message(item, path)
        case "function_call":
            _check_call_id(item, path)
            check_name("tool_name", require(item, "name", str, path), f"{path}.name")
            require(item, "arguments", str, path)
        case "function_call_output":
            _check_call_id(item, path)
            if isinstance(item.get("output"), list):
                _check_parts(item["output"], _INPUT_PARTS, f"{path}.output")
            else:
                output = require(item, "output", str, path)
                check_length("output_too_long", output, _LONGEST_OUTPUT, f"{path}.output")
        case "reasoning":
            _check_reasoning(item, path, service)
        case "compaction":
            _check_sealed(require(item, "encrypted_content", str, path), service)
        case "item_reference":
            _check_stored(require(item, "id", str, path), service)
        case "code_interpreter_call" if item.get("container_id") in service.store.expired_containers:
            raise refused("container_expired", "Container is expired.")


def _check_id(item: Json, kind: str, path: str) -> None:
    id, prefix = item.get("id"), ID_PREFIXES.get(kind)
    if id is not None and prefix and not id.startswith(prefix):
        message = f"Invalid '{path}.id': '{id}'. Expected an ID that begins with '{prefix}'."
        raise refused("invented_id", message, param=f"{path}.id", code="invalid_value")


def _check_call_id(item: Json, path: str) -> None:
    call_id, param = require(item, "call_id", str, path), f"{path}.call_id"
    if not call_id:
        message = f"Invalid '{param}': empty string. Expected a string with minimum length 1."
        raise refused("empty_call_id", message, param=param, code="empty_string")
    check_length("call_id_too_long", call_id, 64, param)


def _check_message(item: Json, path: str) -> None:
    role = require(item, "role", str, path)
    check_choice("unknown_role", role, ("assistant", "system", "developer", "user"), f"{path}.role")
    if item.get("phase") is not None:
        check_choice("unknown_phase", item["phase"], ("commentary", "final_answer"), f"{path}.phase")
    if isinstance(item.get("content"), str):
        return
    allowed = ("output_text", "refusal") if role == "assistant" else _INPUT_PARTS
    _check_parts(require(item, "content", list, path), allowed, f"{path}.content")


def _check_parts(parts: list[Json], allowed: tuple[str, ...], path: str) -> None:
    for index, part in enumerate(parts):
        where = f"{path}[{index}]"
        check_choice("wrong_content_part", part.get("type"), allowed, where)
        if part["type"].endswith("_text"):
            require(part, "text", str, where)


def _check_reasoning(item: Json, path: str, service: Service) -> None:
    if service.reasoning is False:
        message = "Reasoning input items can only be provided to a reasoning or computer use model."
        raise refused("reasoning_unsupported", message, param="input")
    require(item, "summary", list, path)
    if item.get("encrypted_content"):
        _check_sealed(item["encrypted_content"], service)
    elif not (service.vendor.bare_responses and item.get("content")):
        _check_stored(require(item, "id", str, path), service)


def _check_sealed(token: str, service: Service) -> None:
    if not service.store.sealed_here(token):
        message = f"The encrypted content {token[:4]}...{token[-4:]} could not be verified."
        raise refused("foreign_encrypted_content", message, code="invalid_encrypted_content")


def _check_stored(id: str, service: Service) -> None:
    if id not in service.store.items:
        message = (
            f"Item with id '{id}' not found. Items are not persisted when `store` is set to false. "
            "Try again with `store` set to true, or remove this item from your input."
        )
        raise refused("item_not_stored", message, param="input", status=service.vendor.unstored_item_status)


def check_unique_ids(items: Sequence[WireItem]) -> None:
    ids = set()
    for item in items:
        if (id := item.wire["id"]) in ids:
            message = (
                f"Duplicate item found with id {id}. Remove duplicate items from your input and try again."
            )
            raise refused("duplicate_item", message, param="input")
        ids.add(id)


def check_reasoning_pairs(held: Sequence[WireItem], sent: Sequence[WireItem], store: HistoryStore) -> None:
    """Reasoning and what was generated after it are replayed together or not at all."""
    present = {item.wire["id"] for item in held if item.seen.kind == "reasoning"}
    for index, item in enumerate(sent):
        id = item.wire["id"]
        if item.seen.kind == "reasoning":
            present.add(id)
            if index + 1 == len(sent) or not _follows(sent[index + 1], id, store):
                message = f"Item '{id}' of type 'reasoning' was provided without its required following item."
                raise refused("reasoning_without_following_item", message, param="input")
        elif (reasoning := store.reasoning_before_item.get(id)) and reasoning not in present:
            message = (
                f"Item '{id}' of type '{item.wire['type']}' was provided without its required "
                f"'reasoning' item: '{reasoning}'."
            )
            raise refused("item_without_reasoning", message, param="input")


def check_calls_answered(items: Sequence[WireItem]) -> None:
    called = set()
    unanswered = []
    for item in items:
        call_id = item.seen.call_id
        if item.seen.kind == "call":
            called.add(call_id)
            unanswered.append(call_id)
        elif item.seen.kind == "result":
            if call_id not in called:
                message = f"No tool call found for function call output with call_id {call_id}."
                raise refused("output_without_call", message, param="input")
            if call_id in unanswered:
                unanswered.remove(call_id)
    if unanswered:
        message = f"No tool output found for function call {unanswered[0]}."
        raise refused("call_without_output", message, param="input")


def _follows(item: WireItem, reasoning_id: str, store: HistoryStore) -> bool:
    if reasoning_id in store.item_after_reasoning:
        return bool(item.wire["id"] == store.item_after_reasoning[reasoning_id])
    return item.seen.kind in ("assistant", "call", "hosted")
