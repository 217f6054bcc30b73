"""Rules on how items of the Responses API fit together. History that the server holds counts too."""

from collections.abc import Sequence

from callboard.testing.wire.errors import refused
from callboard.testing.wire.store import HistoryStore, WireItem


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
