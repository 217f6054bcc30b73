"""A caller's arguments as requests. What is wrong with them is refused here, before anything is sent."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from callboard.messages import bounds
from callboard.messages.errors import InvalidInput
from callboard.messages.requests import Decide, Send, WhenBusy
from callboard.messages.transcript import Attachment, Entry
from callboard.messages.values import new_id, well_formed, well_formed_json
from callboard.telemetry.switch import current_traceparent

Attachable = Attachment | str | os.PathLike[str]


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
) -> Send:
    if not isinstance(text, str):
        raise InvalidInput(
            f"A message must be text, not {type(text).__name__}. Images and files go in `attachments`."
        )
    if when_busy not in get_args(WhenBusy):
        raise InvalidInput(f"when_busy must be one of 'queue', 'interrupt', 'reject', not {when_busy!r}.")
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
    )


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


def decision(id: str, approve: bool, reason: str | None, arguments: Mapping[str, Any] | None) -> Decide:
    if not isinstance(approve, bool):
        raise InvalidInput(f"approve must be True or False, not {approve!r}.")
    if reason is not None and not isinstance(reason, str):
        raise InvalidInput(f"reason must be text, not {type(reason).__name__}.")
    edited = None
    if arguments is not None:
        if not approve or not isinstance(arguments, Mapping):
            raise InvalidInput(
                "Edited arguments are a mapping of all the tool's arguments, and go with approve=True."
            )
        plain = {name: json.loads(value) for name, value in bounds.encode_data(arguments).items()}
        edited = json.dumps(plain, sort_keys=True, ensure_ascii=False)
    bounds.check_size("The reason", len(reason or ""), bounds.MESSAGE_CHARACTERS)
    return Decide(
        approval=bounds.check_id("approval", id),
        approve=approve,
        reason=reason and well_formed(reason),
        arguments=edited,
    )
