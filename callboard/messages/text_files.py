"""The text of a file. Filters, guardrails and models all read it here, so that they read the same."""

import base64
import codecs
import re
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import unquote_to_bytes

from callboard.messages.values import well_formed

_DATA_URL = re.compile(r"data:([^,]*?)(;base64)?,", re.IGNORECASE)
# A stray match would corrupt these, although their bytes may pass for text.
_NEVER_TEXT = re.compile(r"image/(?!svg)|audio/|video/|application/pdf", re.IGNORECASE)
_ALWAYS_TEXT = re.compile(r"text/|message/|application/([^;]*[-+])?(json|xml|yaml)(;|$)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class TextFile:
    text: str
    """A byte that is no UTF-8 stands in it as a lone surrogate."""
    media_type: str
    """With its parameters."""
    encoding: str

    @classmethod
    def of(cls, content: bytes, media_type: str) -> Self | None:
        """By its bytes too, since a log or a source file often has no known type."""
        if _NEVER_TEXT.match(media_type):
            return None
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return cls(content.decode("utf-16", "replace"), media_type, "utf-16")
        if _ALWAYS_TEXT.match(media_type) or not (b"\0" in content or content.startswith(b"%PDF")):
            return cls(content.decode(errors="surrogateescape"), media_type, "utf-8")
        return None

    @classmethod
    def at(cls, url: str | None) -> Self | None:
        if not (found := _DATA_URL.match(url or "")) or _NEVER_TEXT.match(found[1]):
            return None
        body = unquote_to_bytes(found.string[found.end() :])
        try:
            return cls.of(base64.b64decode(body + b"==") if found[2] else body, found[1])
        except ValueError:
            return None  # No server can read it either.

    @property
    def readable(self) -> str:
        return well_formed(self.text)

    def in_utf8(self) -> Self:
        return replace(self, media_type=self.media_type.partition(";")[0], encoding="utf-8")

    def url_with(self, text: str) -> str:
        content = text.encode(self.encoding, "surrogateescape")
        return f"data:{self.media_type};base64,{base64.b64encode(content).decode()}"
