"""A caller's arguments as requests. What is wrong with them is refused here, before anything is sent."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime, timedelta
from typing import Any, get_args

from pydantic_core import from_json

from callboard.messages import bounds, exact_json
from callboard.messages.errors import InvalidInput
from callboard.messages.requests import Decide, GetSpending, Note, Resolve, Send, TakeOver, Tell, WhenBusy
from callboard.messages.schedules import When, checked_schedule
from callboard.messages.transcript import Attachment, Entry
from callboard.messages.typed.carrying import as_json
from callboard.messages.typed.exact_form import exact_form
from callboard.messages.typed.fields import fields_of, has_fields
from callboard.messages.usage import Grouping
from callboard.messages.values import new_id, well_formed, well_formed_json
from callboard.team.names import LONGEST_NAME, TOOL_NAME
from callboard.telemetry.switch import current_traceparent

Attachable = Attachment | str | os.PathLike[str]


ANYONE: Any = object()
"""The default of an `owner` or a `tenant`. It is not None, which a missing user would be."""


def owner(given: str) -> str | None:
    return None if given is ANYONE else bounds.check_name("An owner", given)


def conversation_id(id: str | None) -> str:
    if id is None:
        return new_id("conversation")
    if bounds.check_id("conversation", id).startswith(bounds.UNLISTED):
        raise InvalidInput(f"Ids that start with {bounds.UNLISTED!r} are reserved. Choose another.")
    return id


def message(
    text: str,
    *,
    id: str | None = None,
    when_busy: WhenBusy = "queue",
    after: str | None = None,
    attachments: Iterable[Attachable] = (),
    data: Mapping[str, Any] | None = None,
    client_tools: Iterable[Mapping[str, Any]] = (),
) -> Send:
    if not isinstance(text, str):
        raise InvalidInput(
            f"A message must be text, not {type(text).__name__}. Images and files go in `attachments`."
        )
    if when_busy not in get_args(WhenBusy):
        raise InvalidInput(
            f"when_busy must be one of 'queue', 'interrupt', 'reject', 'steer', not {when_busy!r}."
        )
    bounds.check_size("The message", len(text), bounds.MESSAGE_CHARACTERS)
    given = [attachments] if isinstance(attachments, Attachment | str | os.PathLike) else attachments or ()
    if isinstance(given, bytes) or not isinstance(given, Iterable):
        raise InvalidInput(f"attachments must be a list of paths or Attachments, not {type(given).__name__}.")
    entry = Entry(role="user", text=well_formed(text), attachments=tuple(map(_attachment, given)))
    if not entry.text.strip() and not entry.attachments:
        raise InvalidInput("The message is empty.")
    bounds.check_entry(entry)
    return Send(
        turn=new_id("turn") if id is None else bounds.check_id("turn", id),
        entry=entry,
        when_busy=when_busy,
        after=None if after is None else bounds.check_id("turn", after),
        data=None if data is None else bounds.encode_data(data),
        traceparent=current_traceparent(),
        client_tools=_client_tools(client_tools) if client_tools else None,
    )


def _client_tools(given: Iterable[Mapping[str, Any]]) -> str:
    tools: dict[str, dict[str, Any]] = {}
    for one in given:
        name = one.get("name") if isinstance(one, Mapping) else None
        if not isinstance(name, str) or not TOOL_NAME.fullmatch(name) or name in tools:
            raise InvalidInput(
                f"Each client tool needs a name of its own, of up to {LONGEST_NAME} ASCII letters, digits, "
                f"_ and -. This one has none: {one!r:.80}."
            )
        description, parameters = one.get("description") or "", one.get("parameters") or {}
        if not (isinstance(description, str) and isinstance(parameters, Mapping)):
            raise InvalidInput(
                f"The client tool {name!r} needs text as its description, and a schema as its parameters."
            )
        tools[name] = {"name": name, "description": description, "parameters": parameters}
        if len(tools) > bounds.CLIENT_TOOLS:
            raise InvalidInput(f"A client may declare only {bounds.CLIENT_TOOLS} tools.")
    return _as_json("The client's tools", [*tools.values()], bounds.DATA_CHARACTERS)


def _as_json(what: str, value: object, limit: int) -> str:
    with _storing(what):
        text = as_json(value, refuse_secrets=True, separators=(",", ":"))
        # JSON has no word for these, so they are text, which pydantic reads back.
        text = exact_json.dumps(exact_json.loads(text, parse_constant=str), separators=(",", ":"))
    bounds.check_size(what, len(text), limit)
    return text


@contextmanager
def _storing(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} cannot be stored as JSON: {error}") from None


def note(text: str, delay: float | timedelta, id: str | None, when: When) -> Note:
    text, seconds = bounds.check_note(text, delay)
    return Note(
        turn=new_id("note") if id is None else bounds.check_id("note", id),
        entry=Entry(role="note", author="application", text=text),
        delay=seconds,
        schedule=checked_schedule(seconds, **when),
        traceparent=current_traceparent(),
    )


def correction(assignment: str, text: str, id: str | None, by: str | None) -> Tell:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"A message to a worker must be text that is not empty, not {text!r:.80}.")
    bounds.check_size("The message", len(text), bounds.MESSAGE_CHARACTERS)
    return Tell(
        id=new_id("correction") if id is None else _correction_id(bounds.check_id("correction", id)),
        assignment=bounds.check_id("assignment", assignment),
        text=well_formed(text),
        by=name_of_person(by),
    )


def _correction_id(given: str) -> str:
    """It names the envelope, so it must be no other's."""
    return f"correction_{hashlib.sha256(given.encode()).hexdigest()[:20]}"


def takeover(
    text: str | None, person: str | None, handoff: str | None, id: str | None, by: str | None
) -> TakeOver:
    if text is not None and not (isinstance(text, str) and text.strip()):
        raise InvalidInput(f"A person's message must be text that is not empty, not {text!r:.80}.")
    bounds.check_size("The message", len(text or ""), bounds.MESSAGE_CHARACTERS)
    return TakeOver(
        turn=new_id("takeover") if id is None else bounds.check_id("turn", id),
        person=None if person is None else bounds.check_id("agent", person),
        text=text and well_formed(text),
        handoff=None if handoff is None else bounds.check_id("agent", handoff),
        by=name_of_person(by),
    )


def resolution(
    id: str,
    result: object,
    *,
    error: str | None = None,
    handoff: str | None = None,
    by: str | None = None,
    seen: str | None = None,
) -> Resolve:
    if not isinstance(id, str) or not id:
        raise InvalidInput(f"A pending call is named by its id or its reference, as text, not by {id!r:.80}.")
    if error is not None and (not isinstance(error, str) or result is not None):
        raise InvalidInput("Give either a result, or an error as text.")
    bounds.check_size("The reference", len(id), bounds.MESSAGE_CHARACTERS)
    bounds.check_size("The error", len(error or ""), bounds.MESSAGE_CHARACTERS)
    text = _as_json("The result", result, bounds.MESSAGE_CHARACTERS)
    with _storing("The result"):
        exact = exact_form(result)
    return Resolve(
        pending=well_formed(id),
        result=text,
        exact=exact,
        error=error and well_formed(error),
        handoff=None if handoff is None else bounds.check_id("agent", handoff),
        by=name_of_person(by),
        seen=None if seen is None else bounds.check_id("entry", seen),
    )


def name_of_person(by: str | None) -> str | None:
    return None if by is None else bounds.check_name("by", by)


def _attachment(given: Attachable) -> Attachment:
    if isinstance(given, Attachment):
        return Attachment(**well_formed_json(dict(given)))
    try:
        bounds.check_size(
            f"The attachment {given}, encoded,", os.path.getsize(given) * 4 // 3, bounds.ATTACHMENT_CHARACTERS
        )
        return _attachment(Attachment.from_path(given))
    except InvalidInput:
        raise
    except (OSError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"The attachment {given!r:.200} cannot be read ({getattr(error, 'strerror', None) or error}). "
            "Give a file's path, or for a link, Attachment(kind=..., url=...)."
        ) from None


def _refuse_zones(value: object) -> None:
    if isinstance(value, datetime) and value.tzinfo and value.utcoffset() != value.tzinfo.utcoffset(None):
        raise InvalidInput(
            f"Edited arguments are JSON, in which {value} would lose its zone {value.tzinfo}. "
            "If its offset will do, pass its isoformat()."
        )
    parts = fields_of(value) if has_fields(value) else value
    parts = [*parts.values()] if isinstance(parts, Mapping) else parts
    for part in parts if isinstance(parts, list | tuple | set | frozenset) else ():
        _refuse_zones(part)


def _checked_object(text: str) -> str:
    """Kept as it is, since parsing would round a long decimal."""
    bounds.check_size("The arguments", len(text), bounds.DATA_CHARACTERS)
    try:
        value = from_json(well_formed(text), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidInput(f"The edited arguments are not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidInput("Edited arguments are a JSON object, with all the tool's arguments by name.")
    return well_formed(text).strip()


def decision(
    id: str, approve: bool, reason: str | None, arguments: Mapping[str, Any] | str | None, by: str | None
) -> Decide:
    if not isinstance(approve, bool):
        raise InvalidInput(f"approve must be True or False, not {approve!r}.")
    if reason is not None and not isinstance(reason, str):
        raise InvalidInput(f"reason must be text, not {type(reason).__name__}.")
    edited = None
    if isinstance(arguments, str) and approve:
        edited = _checked_object(arguments)
    elif arguments is not None:
        if not approve or not isinstance(arguments, Mapping):
            raise InvalidInput(
                "Edited arguments are a mapping of all the tool's arguments, and go with approve=True."
            )
        text = _as_json("The edited arguments", dict(arguments), bounds.DATA_CHARACTERS)
        edited = exact_json.dumps(exact_json.loads(text), sort_keys=True)
        _refuse_zones(arguments)
    bounds.check_size("The reason", len(reason or ""), bounds.MESSAGE_CHARACTERS)
    return Decide(
        approval=bounds.check_id("approval", id),
        approve=approve,
        reason=reason and well_formed(reason),
        arguments=edited,
        by=name_of_person(by),
    )


def spending_query(
    by: Iterable[Any], since: date | str | None, until: date | str | None, batch: str | None
) -> GetSpending:
    groups: list[Any] = list(by) if isinstance(by, Iterable) and not isinstance(by, str) else [by]
    for group in groups:
        if group not in get_args(Grouping):
            raise InvalidInput(f"Usage can be grouped by {', '.join(get_args(Grouping))}, not {group!r:.80}.")
    return GetSpending(
        by=tuple(dict.fromkeys(groups)),
        since=_day("since", since),
        until=_day("until", until),
        batch=None if batch is None else bounds.check_id("batch", batch),
    )


def _day(what: str, day: date | str | None) -> str | None:
    try:
        return (
            None
            if day is None
            else (day if isinstance(day, date) else date.fromisoformat(day)).isoformat()[:10]
        )
    except (ValueError, TypeError):
        raise InvalidInput(f"{what} must be a day, such as 2026-03-31, not {day!r:.80}.") from None
