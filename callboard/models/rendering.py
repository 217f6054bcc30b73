"""Turns a view into messages that any server accepts. Every API and state mode starts from these."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeVar, assert_never, cast

from pydantic_core import from_json

from callboard.messages.transcript import Attachment, Citation, Entry, Phase
from callboard.models.transport.encoding import Json, load
from callboard.models.vendors import Vendor
from callboard.models.view import FunctionCall, Output, Reminder, Result, View, ViewItem, attachment_label
from callboard.team.names import TOOL_NAME, tool_name

FRESH_START = "fresh_start"
"""In an output's `native`: the server refused the native parts before it, so they are not sent again."""

# Fillers for servers that insist on an order of roles.
OPENING = "(The conversation begins.)"
_AFTER_TOOLS = "(Tool results received.)"
GO_ON = "(Continue.)"

ANSWER_NOW = "Your reply was empty. Give your answer now."

_SETTLED_AT_ONCE = 6
S = TypeVar("S")


class HistoryRules(Protocol):
    """What an API accepts in a history."""

    @property
    def call_id(self) -> re.Pattern[str]: ...

    @property
    def results_carry_attachments(self) -> bool: ...


@dataclass(slots=True)
class Message:
    role: Literal["user", "assistant", "tool", "system", "developer"]
    text: str
    attachments: tuple[Attachment, ...] = ()
    calls: tuple[FunctionCall, ...] = ()
    answers: str = ""
    """For a tool's result: the id of its call."""
    native: Json | None = None
    """Only if it may be replayed. Its calls are those of `calls`, in the same order, before repair."""
    phase: Phase | None = None
    is_error: bool = False
    finds: tuple[str, ...] = ()
    loads: tuple[str, ...] = ()

    def native_items(self, call_type: str) -> list[Json]:
        """Nothing if a call was added or removed since, as the output could then not be replayed whole."""
        if not self.native:
            return []
        items: list[Json] = self.native.get("items", [])
        return items if sum(item.get("type") == call_type for item in items) == len(self.calls) else []


class Rendering:
    """A view as messages. As the view grows, only its end is rendered again.

    The `settled` messages stay as they are, and the rest begin with an assistant's.
    """

    def __init__(self, vendor: Vendor, api: HistoryRules, origin: str | None, is_delta: bool) -> None:
        self.form = (vendor, api, origin, is_delta)
        self.settled: list[Message] = []
        self.rest: list[Message] = []
        self.replayed: list[Message] = []
        """Those with native parts."""
        self._ids = _CallRepairs(vendor, api)
        self._taken = 0
        self._unsettled: list[Message] = []
        self._folded: tuple[object, int, Any] = (None, 0, None)

    @property
    def messages(self) -> list[Message]:
        return self.settled + self.rest

    def fold(self, key: object, start: Callable[[], S], add: Callable[[S, list[Message]], object]) -> S:
        """A value to which each settled message is added once, for as long as the key stays the same."""
        known, count, value = self._folded
        if known != key:
            count, value = 0, start()
        if count < len(self.settled):
            self._folded = (None, 0, None)  # In case it fails halfway.
            add(value, self.settled[count:])
        self._folded = (key, len(self.settled), value)
        return cast("S", value)

    def catch_up(self, view: Sequence[ViewItem]) -> bool:
        """False if a settled message would have to change."""
        vendor, _, origin, _ = self.form
        for item in view[self._taken :]:
            if isinstance(item, Entry):
                if item.role != "assistant" or item.text or item.citations:
                    self._unsettled.append(_from_entry(item))
            elif isinstance(item, Output):
                native = load(item.native) if item.native and item.origin == origin else None
                if native and native.pop(FRESH_START, False):
                    if self.settled:
                        return False
                    while self.replayed:
                        self.replayed.pop().native = None
                self._add_output(item, None if item.edited else native)
            elif isinstance(item, Result):
                answers = self._ids.answer(item.call)
                message = Message(
                    "tool", item.text, item.attachments, answers=answers, is_error=item.is_error
                )
                message.finds, message.loads = item.finds, item.loads
                self._unsettled.append(message)
            elif isinstance(item, Reminder):
                self._unsettled.append(Message(vendor.cue_role, item.text))
            else:
                assert_never(item)
        self._taken = len(view)
        if cut := _last_boundary(self._unsettled):
            self.settled += self._ordered(self._unsettled[:cut])
            del self._unsettled[:cut]
        self.rest = self._ordered(self._unsettled)
        return True

    def _add_output(self, output: Output, native: Json | None) -> None:
        text = _with_sources(output.text, output.citations)
        message = Message("assistant", text, calls=self._ids.repair(output.calls), native=native or None)
        if message.text or message.calls:
            self._unsettled.append(message)
            if native:
                self.replayed.append(message)

    def _ordered(self, messages: list[Message]) -> list[Message]:
        vendor, api, _, is_delta = self.form
        placed = (
            list(messages) if api.results_carry_attachments else _with_attachments_after_results(messages)
        )
        return _in_accepted_order(placed, vendor, is_delta or bool(self.settled))


def render(
    view: View, vendor: Vendor, api: HistoryRules, origin: str | None, *, is_delta: bool = False
) -> Rendering:
    """Replays the native parts that came from `origin`. A delta's results keep the server's call ids."""
    earlier: Rendering | None = view.rendering
    if earlier and earlier.form == (vendor, api, origin, is_delta) and earlier.catch_up(view):
        return earlier
    view.rendering = rendering = Rendering(vendor, api, origin, is_delta)
    rendering.catch_up(view)
    return rendering


def _last_boundary(messages: list[Message]) -> int:
    """No API joins or moves messages across the start of a response, unless one side is blank."""
    for index in range(len(messages) - 1, _SETTLED_AT_ONCE - 1, -1):
        before, after = messages[index - 1], messages[index]
        has_ended = before.role == "tool" or (before.role != "assistant" and before.text.strip())
        if has_ended and after.role == "assistant" and (after.calls or after.text.strip()):
            return index
    return 0


def replays_unchanged(calls: Sequence[FunctionCall], api: HistoryRules) -> bool:
    """Whether these calls need no repair, so that a server's copy of them is as good as ours."""
    return all(
        api.call_id.fullmatch(call.id) and TOOL_NAME.fullmatch(call.name) and _is_object(call.arguments)
        for call in calls
    )


def unshown(attachment: Attachment) -> str:
    """In place of an attachment that an API cannot carry. Failing would block the conversation for good."""
    return f"[Attached {attachment.kind}, whose content cannot be shown: {attachment_label(attachment)}]"


def _from_entry(entry: Entry) -> Message:
    text = _with_sources(entry.text, entry.citations)
    if entry.role == "assistant":
        return Message("assistant", text, phase=entry.phase)
    if entry.role == "note":
        text = f"[Note from {entry.author}]\n{text}"
    return Message("user", text, entry.attachments)


def _with_sources(text: str, citations: Sequence[Citation]) -> str:
    """Citations as text, the one form in which every API shows them to the model."""
    if not citations:
        return text
    lines = dict.fromkeys(_source(cited) for cited in citations if not (cited.url and cited.url in text))
    return "\n".join((f"{text}\n", *lines)).lstrip("\n") if lines else text


def _source(cited: Citation) -> str:
    facts = {"file_id": cited.file_id, "container_id": cited.container_id, "url": cited.url}
    details = [f"{name}={value}" for name, value in facts.items() if value]
    return f"[Cited: {', '.join(filter(None, (cited.filename or cited.title, *details)))}]"


class _CallRepairs:
    """Makes old calls acceptable, in the same way in every request."""

    def __init__(self, vendor: Vendor, api: HistoryRules) -> None:
        self._nine_characters = vendor.nine_character_call_ids
        self._acceptable_id = re.compile(r"[a-zA-Z0-9]{9}") if self._nine_characters else api.call_id
        self._uses: dict[str, int] = {}
        self._open: list[tuple[str, str]] = []

    def repair(self, calls: tuple[FunctionCall, ...]) -> tuple[FunctionCall, ...]:
        if not calls:
            return calls
        repaired = tuple(map(self._repaired, calls))
        self._open = [(old.id, new.id) for old, new in zip(calls, repaired, strict=True)]
        return repaired

    def answer(self, call_id: str) -> str:
        for index, (old, _) in enumerate(self._open):
            if old == call_id:
                return self._open.pop(index)[1]
        return call_id

    def _repaired(self, call: FunctionCall) -> FunctionCall:
        uses = self._uses[call.id] = self._uses.get(call.id, 0) + 1
        call_id = call.id
        if uses > 1 or not self._acceptable_id.fullmatch(call_id):
            digest = hashlib.sha256(f"{uses} {call_id}".encode(errors="replace")).hexdigest()
            call_id = digest[:9] if self._nine_characters else f"call_{digest[:24]}"
        arguments = call.arguments if _is_object(call.arguments) else _as_object(call.arguments)
        name = call.name if TOOL_NAME.fullmatch(call.name) else tool_name("", call.name)
        if call_id is call.id and name is call.name and arguments is call.arguments:
            return call
        return FunctionCall(id=call_id, name=name, arguments=arguments)


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(from_json(arguments, allow_inf_nan=False), dict)
    except ValueError:
        return False


def _as_object(arguments: str) -> str:
    """Some servers parse old calls, and fail on bad ones. The model should still see its mistake."""
    return json.dumps({"malformed_arguments": arguments}, ensure_ascii=False) if arguments.strip() else "{}"


def _with_attachments_after_results(messages: list[Message]) -> list[Message]:
    """Where a result is text alone, its attachments follow the last of its siblings, in the user's role."""
    moved: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message.role != "tool":
            moved += waiting
            waiting = []
        elif message.attachments:
            text = f"[Attached to the result of call {message.answers}]"
            waiting.append(Message("user", text, message.attachments))
        moved.append(message)
    return moved + waiting


def _in_accepted_order(messages: list[Message], vendor: Vendor, is_delta: bool) -> list[Message]:
    if not messages or messages[-1].role == "assistant":
        messages.append(Message("user", GO_ON))
    if vendor.user_may_follow_tool and not vendor.alternates:
        return messages
    ordered: list[Message] = []
    if vendor.alternates and not is_delta and messages[0].role != "user":
        ordered.append(Message("user", OPENING))
    for message in messages:
        previous = ordered[-1].role if ordered else None
        if vendor.alternates and previous == message.role != "tool":
            ordered[-1] = _merged(ordered[-1], message)
            continue
        if previous == "tool" and message.role == "user" and not vendor.user_may_follow_tool:
            ordered.append(Message("assistant", _AFTER_TOOLS))
        ordered.append(message)
    return ordered


def _merged(first: Message, second: Message) -> Message:
    text = "\n\n".join(filter(None, (first.text, second.text)))
    # Native items hold their own copy of the text, which would lack the first message's.
    native = None if second.native and "items" in second.native else second.native
    return replace(second, text=text, attachments=first.attachments + second.attachments, native=native)
