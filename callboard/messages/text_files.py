"""The text of an attached file, for the filters and guardrails that nothing a model reads may go round."""

import base64
import codecs
import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote_to_bytes

_DATA_URL = re.compile(r"data:([^;,]*)([^,]*?)(;base64)?,", re.IGNORECASE)
# A stray match would corrupt these, although their bytes may pass for text.
_NEVER_TEXT = re.compile(r"image/(?!svg)|audio/|video/|application/pdf", re.IGNORECASE)
_ALWAYS_TEXT = re.compile(r"text/|message/|application/(.*[-+])?(json|xml|yaml)$", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class TextFile:
    text: str
    """A byte that is no UTF-8 stands in it as a lone surrogate."""
    head: str
    encoding: str

    @classmethod
    def at(cls, url: str | None) -> Self | None:
        """By its bytes too, since a log or a source file often has no known type."""
        if not (found := _DATA_URL.match(url or "")) or _NEVER_TEXT.match(found[1]):
            return None
        body = unquote_to_bytes(found.string[found.end() :])
        try:
            content = base64.b64decode(body + b"==") if found[3] else body
        except ValueError:
            return None  # No server can read it either.
        head = f"data:{found[1]}{found[2]};base64,"
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return cls(content.decode("utf-16", "replace"), head, "utf-16")
        if _ALWAYS_TEXT.match(found[1]) or not (b"\0" in content or content.startswith(b"%PDF")):
            return cls(content.decode(errors="surrogateescape"), head, "utf-8")
        return None

    def url_with(self, text: str) -> str:
        return self.head + base64.b64encode(text.encode(self.encoding, "surrogateescape")).decode()
