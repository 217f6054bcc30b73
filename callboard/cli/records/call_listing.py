"""A conversation's model calls as text. What a call shares with the same agent's last one is not repeated."""

import textwrap
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

from callboard.cli.text import as_json, counted, one_line, plain, usage_text
from callboard.messages.cleaning import common_prefix
from callboard.messages.model_calls import ModelItem, RecordedCall
from callboard.models.view import attachment_label


def call_listing(calls: Iterable[RecordedCall]) -> Iterator[str]:
    newest: dict[tuple[str, str | None], RecordedCall] = {}
    for call in calls:
        session = (call.agent, call.assignment)
        yield _head(call)
        is_step = call.purpose == "step"
        for line in _body(call, newest.get(session) if is_step else None):
            yield textwrap.indent(plain(line), "  ")
        yield ""
        if is_step:
            newest[session] = call


def _head(call: RecordedCall) -> str:
    facts = (
        call.agent + (" (a summary)" if call.purpose == "summary" else ""),
        call.model,
        call.turn,
        call.assignment,
        None if call.seconds is None else f"{call.seconds:.2f}s",
        f"after waiting {call.waited:.2f}s" if call.waited >= 0.01 else None,
        usage_text(call.usage).partition(", ")[2],
    )
    return f"Call {call.number}: " + "  ".join(map(one_line, filter(None, facts)))


def _body(call: RecordedCall, last: RecordedCall | None) -> Iterator[str]:
    if call.not_recorded:
        yield f"not recorded: {', '.join(call.not_recorded)}"
    if call.instructions:
        is_same = last and last.instructions == call.instructions
        yield (
            f"instructions: as in call {last.number}"
            if last and is_same
            else _part("instructions", call.instructions)
        )
    if call.tools and last and last.tools == call.tools:
        yield f"tools: as in call {last.number}"
    elif call.tools:
        lines = (
            f"{one.name}: {one_line(one.description)} {as_json(one.parameters or {})}" for one in call.tools
        )
        yield _part("tools", "\n".join(lines))
    items, same = call.items or (), 0
    if last and last.items:
        same = _same_objects(last.items, items)
        same += common_prefix(list(map(_text, last.items[same:])), list(map(_text, items[same:])))
        if same:
            yield f"the first {counted(same, 'item')}: as in call {last.number}"
    yield from (_part(item.role, _text(item)) for item in items[same:])
    if call.response:
        yield _part("response", _text(call.response))
    elif "response" not in call.not_recorded:
        yield f"failed: {call.error}" if call.error else "response: not kept, as a guardrail blocked it"


def _same_objects(before: Sequence[ModelItem], after: Sequence[ModelItem]) -> int:
    """Calls share the objects of a common beginning, and no others."""
    return bisect_left(range(min(len(before), len(after))), True, key=lambda at: before[at] is not after[at])


def _part(name: str, text: str) -> str:
    return f"{name}:\n{textwrap.indent(text, '  ')}" if "\n" in text else f"{name}: {text}"


def _text(item: ModelItem) -> str:
    attached = (f"[{one.kind}: {attachment_label(one)}]" for one in item.attachments)
    calls = (f"{call.name}({call.arguments})" for call in item.calls)
    return "\n".join(filter(None, (item.text, *attached, *calls)))
