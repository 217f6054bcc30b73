"""Existing OpenAI history as transcript entries, cleaned as it would be at a transfer.

Importing this module does not import the OpenAI client, so callers need not pay for it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from callboard.messages.errors import InvalidInput
from callboard.messages.transcript import Attachment, Citation, Entry, Phase, media_type_of
from callboard.messages.values import well_formed, well_formed_json
from callboard.models.openai.body import citations_from
from callboard.team.model import Model

_ROLES_LEFT_OUT = ("system", "developer", "tool", "function", "critic", "discriminator", "unknown")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_PARTS_LEFT_OUT = ("reasoning_text", "summary_text", "computer_screenshot")


def entries_from_messages(messages: Iterable[Any], author: str) -> list[Entry]:
    """From Chat Completions messages or Responses items, as dicts or SDK objects.

    `author` is the agent to whom the assistant's messages are credited.
    """
    if isinstance(messages, str | bytes | Mapping | BaseModel) or not isinstance(messages, Iterable):
        raise InvalidInput(f"History must be a list of OpenAI messages, not a {type(messages).__name__}.")
    entries = []
    for index, message in enumerate(messages):
        try:
            entry = _entry(_as_dict(message), author)
        except _Nonsense as problem:
            raise InvalidInput(f"Message {index} of the history {problem}.") from None
        except (AttributeError, TypeError, ValidationError):
            raise InvalidInput(
                f"Message {index} of the history has a malformed part or annotation."
            ) from None
        if entry is not None:
            entries.append(entry)
    return entries


async def read_history(
    model: Model, *, conversation_id: str | None = None, previous_response_id: str | None = None, author: str
) -> list[Entry]:
    """What the model's server holds under one of the two ids. It is only read, never changed."""
    if (conversation_id is None) == (previous_response_id is None):
        raise InvalidInput("Give either conversation_id or previous_response_id, and not both.")
    stored_id = previous_response_id if conversation_id is None else conversation_id
    if not isinstance(stored_id, str) or not stored_id.strip(". ") or not stored_id.isprintable():
        raise InvalidInput(f"{stored_id!r} is not the id of a conversation or a response.")
    if model.api == "messages":
        raise InvalidInput(f"Model {model.name!r} stores no history. Name the one that does with model=.")

    from callboard.models.openai.stored_items import read_items

    items = await read_items(model, stored_id, is_conversation=conversation_id is not None, agent=author)
    return entries_from_messages(items, author)


class _Nonsense(Exception):
    pass


def _as_dict(value: object) -> Mapping[str, Any]:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_none=True, warnings=False)
    if not isinstance(value, Mapping):
        raise _Nonsense(f"has a {type(value).__name__} where a dict or an OpenAI object belongs")
    return value


def _entry(message: Mapping[str, Any], author: str) -> Entry | None:
    kind, role = message.get("type"), message.get("role")
    if kind == "item_reference":
        raise _Nonsense("only refers to a stored item. Give the item itself, or start from its response's id")
    # Every other kind of item is a tool's or the model's own business, and new kinds keep coming.
    if (isinstance(kind, str) and kind != "message" and kind not in _TEXT_PARTS) or role in _ROLES_LEFT_OUT:
        return None
    if role not in ("user", "assistant"):
        raise _Nonsense(f"has the role {role!r}, where 'user' or 'assistant' belongs")
    content = message.get("content") or message.get("refusal")
    if "content" not in message and (role == "user" or _has_stray_text(message)):
        raise _Nonsense("has no content")
    text, attachments, citations = _content(content or "")
    if role == "user":
        return Entry(role="user", text=text, attachments=tuple(attachments)) if text or attachments else None
    citations += citations_from(map(_as_dict, message.get("annotations") or ()))
    if not text:
        return None
    phase = message.get("phase") if message.get("phase") in get_args(Phase) else None
    return Entry(role="assistant", author=author, text=text, citations=tuple(citations), phase=phase)


def _has_stray_text(message: Mapping[str, Any]) -> bool:
    """An answer needs no content, but words under another format's key must not vanish unnoticed."""
    return any(message.get(key) for key in ("text", "message", "parts", "value"))


def _content(content: object) -> tuple[str, list[Attachment], list[Citation]]:
    if isinstance(content, str):
        return well_formed(content), [], []
    if not isinstance(content, list | tuple):
        raise _Nonsense(f"has a {type(content).__name__} for content, where text or a list of parts belongs")
    text = ""
    attachments: list[Attachment] = []
    citations: list[Citation] = []
    for part in map(_as_dict, content):
        kind = part.get("type")
        if kind in _TEXT_PARTS:
            words = part.get("refusal" if kind == "refusal" else "text")
            if not isinstance(words, str):
                raise _Nonsense(f"has a part of type {kind!r} without text")
            # A model's parts run on, whereas a user's are separate blocks.
            text += "\n" if text and words and kind != "output_text" else ""
            citations += citations_from(map(_as_dict, part.get("annotations") or ()), len(text))
            text += well_formed(words)
        elif kind not in _PARTS_LEFT_OUT:
            attachments.append(_attachment(well_formed_json(dict(part))))
    return text, attachments, citations


def _attachment(part: Mapping[str, Any]) -> Attachment:
    match part.get("type"):
        case "image_url" | "input_image":
            image = part.get("image_url")
            fields = image if isinstance(image, Mapping) else {**part, "url": image}
            url, file_id = _source(fields.get("url"), fields.get("file_id"))
            return Attachment(kind="image", url=url, file_id=file_id, detail=fields.get("detail"))
        case "file" | "input_file":
            fields = part.get("file") or part
            url, file_id = _source(_data_url(fields) or fields.get("file_url"), fields.get("file_id"))
            return Attachment(kind="file", url=url, file_id=file_id, filename=fields.get("filename"))
        case other:
            raise _Nonsense(f"has a part of type {other!r}, but only text, images and files can be carried")


def _source(url: str | None, file_id: str | None) -> tuple[str | None, str | None]:
    if not url and not file_id:
        raise _Nonsense("has an image or a file with neither a URL, data nor a file id")
    return (None, file_id) if file_id else (url, None)


def _data_url(file: Mapping[str, Any]) -> str | None:
    data: str | None = file.get("file_data")
    if not data or data.startswith("data:"):
        return data
    return f"data:{media_type_of(file.get('filename') or '')};base64,{data}"
