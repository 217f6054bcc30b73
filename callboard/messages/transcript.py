"""Transcript entries. The type has no room for a tool call, reasoning or a provider's item id."""

import base64
import mimetypes
import os
import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from callboard.messages.values import Value, new_id

Phase = Literal["commentary", "final_answer"]
_IMAGE_STARTS = {
    "jpeg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG\r\n",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF.{4}WEBP",
}


def media_type_of(filename: str) -> str:
    # By the ending alone, as a whole name would be parsed as a URL.
    ending = re.search(r"\.\w+$", filename)
    return mimetypes.guess_type(f"file{ending[0] if ending else ''}")[0] or "application/octet-stream"


def image_type_of(content: bytes) -> str | None:
    """By its first bytes, for the types that models take. A vendor refuses an image that is named wrongly."""
    return next(
        (f"image/{kind}" for kind, start in _IMAGE_STARTS.items() if re.match(start, content, re.S)), None
    )


class Attachment(Value):
    """An image or a file from the user or a tool: a URL (`data:` included), or the id of an uploaded file."""

    kind: Literal["image", "file"]
    url: str | None = None
    file_id: str | None = None
    filename: str | None = None
    detail: str | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.url is None) == (self.file_id is None):
            raise ValueError("an attachment needs either `url` or `file_id`")
        return self

    @property
    def true_url(self) -> str | None:
        """For an image that is given as data: with the type that its bytes have."""
        if self.kind == "image" and (
            named := re.match(r"data:([^;,]*);base64,([\w+/]{16})", self.url or "", re.A)
        ):
            found = image_type_of(base64.b64decode(named[2].replace("_", "/")))
            if found and found != named[1]:
                return f"data:{found}{named.string[named.end(1) :]}"
        return self.url

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        file = Path(path)
        content = file.read_bytes()
        media_type = image_type_of(content) or media_type_of(file.name)
        return cls(
            kind="image" if media_type.startswith("image/") else "file",
            url=f"data:{media_type};base64,{base64.b64encode(content).decode()}",
            filename=file.name,
        )


class Citation(Value):
    """A file or page that an agent's text refers to. `start` and `end` are offsets into that text."""

    kind: Literal["file_citation", "container_file_citation", "file_path", "url_citation"]
    file_id: str | None = None
    container_id: str | None = None
    filename: str | None = None
    url: str | None = None
    title: str | None = None
    start: int | None = None
    end: int | None = None


class Omitted(Value):
    """The middle of a very large result, which is stored apart. `remark` stands in its place in the text."""

    reference: str
    characters: int

    @property
    def remark(self) -> str:
        return f"\n[{self.characters:,} characters are stored apart ({self.reference.split(':')[1][:12]}).]\n"


class Entry(Value):
    """One message. A `note` is context for agents, such as a shared tool result; end users never see one."""

    id: str = Field(default_factory=lambda: new_id("entry"))
    role: Literal["user", "assistant", "note"]
    author: str = "user"
    text: str
    attachments: tuple[Attachment, ...] = ()
    citations: tuple[Citation, ...] = ()
    replaces: tuple[str, ...] = ()
    """For an entry that a filter or guardrail made: the ids of the originals that it stands for."""
    position: int = 0
    """Orders entries that reach an agent over different edges."""
    phase: Phase | None = None
    """Whether an agent said this in passing or as its answer, if its model tells them apart."""

    is_imported: bool | None = None
    """An answer in loaded history. Whoever loaded it may have written it, so guardrails take it for input."""
    omitted: Omitted | None = None

    @property
    def originals(self) -> tuple[str, ...]:
        return self.replaces or (self.id,)

    def with_text(self, text: str) -> Self:
        """This entry, reworded. Citations stay, but lose their offsets, which no longer fit."""
        if text == self.text:
            return self
        citations = tuple(cited.model_copy(update={"start": None, "end": None}) for cited in self.citations)
        return self.model_copy(update={"text": text, "citations": citations})
