"""The parts of an A2A message, as text and attachments."""

import base64
import json
import re
from collections.abc import Sequence
from urllib.parse import unquote_to_bytes

from a2a.types import Part
from google.protobuf.json_format import MessageToDict

from callboard.messages.text_files import TextFile
from callboard.messages.transcript import Attachment, image_type_of, media_type_of

JSON = "application/json"
_FIRST_INEXACT = 2**53


def text_of(parts: Sequence[Part]) -> str:
    """Streamed text comes as many parts, which join without a gap. Raises `ValueError`."""
    has_exact_json = any(part.text and part.media_type == JSON for part in parts)
    pieces = (
        part.text if part.HasField("text") else f"\n{_described(part)}\n"
        for part in parts
        if not (has_exact_json and part.HasField("data"))
    )
    return "".join(pieces).strip("\n")


def _described(part: Part) -> str:
    """A link is never followed."""
    if part.HasField("data"):
        return json_of(part)
    name = part.filename or "file"
    if part.HasField("url"):
        return f"[{name}: {part.url}]"
    if file := TextFile.of(part.raw, part.media_type):
        return f"[{name}]\n{file.readable}"
    return f"[{name}, of {len(part.raw):,} bytes, is left out.]"


def json_of(part: Part) -> str:
    """A data part has only floats. Raises `ValueError` for a number that may have been rounded to one."""
    return json.dumps(_with_integers(MessageToDict(part.data)), ensure_ascii=False)


def _with_integers(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_integers(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    if isinstance(value, int | float) and abs(value) >= _FIRST_INEXACT:
        raise ValueError(f"a data part cannot hold a number as large as {value:g} exactly")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def attachment_of(part: Part) -> Attachment:
    media_type = image_type_of(part.raw) or part.media_type.partition(";")[0].strip()
    if not re.fullmatch(r"[\w.+-]+/[\w.+-]+", media_type, re.A):
        media_type = media_type_of(part.filename)
    return Attachment(
        kind="image" if media_type.startswith("image/") else "file",
        url=part.url or f"data:{media_type};base64,{base64.b64encode(part.raw).decode()}",
        filename=part.filename or None,
    )


def part_of(attachment: Attachment) -> Part:
    name = attachment.filename or ""
    if attachment.url is None:
        return Part(text=f"\n[{name or 'A file'} is left out, as only the model's provider has it.]")
    if not attachment.url.startswith("data:"):
        return Part(url=attachment.url, filename=name)
    head, _, data = attachment.url.removeprefix("data:").partition(",")
    content = base64.b64decode(data) if head.endswith(";base64") else unquote_to_bytes(data)
    return Part(raw=content, filename=name, media_type=head.partition(";")[0])
