"""The tools with which a model reads and changes a workspace's files."""

import asyncio
import base64
import hashlib
import math
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from callboard.messages import bounds
from callboard.messages.errors import Conflict, InvalidInput
from callboard.messages.files import paths
from callboard.messages.transcript import Attachment, image_type_of
from callboard.team.context import Context

_LISTED = 500
_MATCHES = 100
_LINE = 300
_BLOCK = 50_000
_IMAGE_BYTES = 5 * 2**20
_BOM = "\ufeff"
_UNKNOWN = "\ufffd"
_NOT_UTF = f"Each {_UNKNOWN} stands for a character that could not be read as UTF-8 or UTF-16."


@dataclass(frozen=True)
class FileTools:
    workspace: str

    async def read_file(
        self, ctx: Context, path: str, start_line: int = 1, lines: int | None = None
    ) -> str | list[object]:
        """Read a text file, or look at an image or a PDF.

        Args:
            path: As in src/app.py.
            start_line: For a part of a long text.
            lines: How many, if not all.
        """
        content = await ctx.workspace(self.workspace).get(path)
        self._note_seen(ctx, path, content)
        if (start_line <= 1 and lines is None) or (text := _readable(content)) is None:
            return shown(path, content)
        start, total, count, parts = max(start_line - 1, 0), 0, 0, []
        end = math.inf if lines is None else start + max(lines, 0)
        async for before, block in _blocks(text):
            total = before + block.count("\n") + 1
            if (first := max(start, before)) < (last := int(min(end, total))):
                parts.append("\n".join(block.split("\n")[first - before : last - before]))
                count += last - first
        return f"[Lines {start + 1} to {start + count} of {total}.]\n" + _marked("\n".join(parts))

    async def whole_text(self, ctx: Context, path: str) -> str:
        content = await ctx.workspace(self.workspace).get(path)
        self._note_seen(ctx, path, content)
        return _marked(_readable(content) or "")

    async def write_file(self, ctx: Context, path: str, text: str) -> str:
        """Create a text file, or replace all of one. To change a part, edit it instead."""
        files = ctx.workspace(self.workspace)
        old, seen = await files.info(path), ctx.memo.get(self._key(path))
        if old and (old.digest != seen if seen else old.changed_at > files.since):
            raise Conflict(
                f"{path} has changes that you have not seen, and this would undo them. Read it first."
            )
        await files.put(path, content := text.encode(errors="replace"))
        self._note_seen(ctx, path, content)
        return f"{'Replaced' if old else 'Created'} {path}: {len(content):,} bytes."

    async def edit_file(self, ctx: Context, path: str, old: str, new: str) -> str:
        """Replace one passage of a text file.

        Args:
            old: Exactly as it stands there, and long enough to occur only once.
        """
        files = ctx.workspace(self.workspace)
        content = await files.get(path)
        if (text := as_text(content)) is None:
            raise InvalidInput(f"{path} is not text in UTF-8 or UTF-16, so it cannot be edited.")
        if "\r\n" in text and (old not in text or text.count("\n") == text.count("\r\n")):
            old, new = (part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new))
        if (count := text.count(old) if old else 0) != 1:
            advice = (
                "Give more of the text around it." if count else "Read the file again: it may have changed."
            )
            raise InvalidInput(f"`old` occurs {count} times in {path}, and must occur once. {advice}")
        await files.put(path, edited := text.replace(old, new).encode(_encoding(content), "replace"))
        if ctx.memo.get(self._key(path)) == _digest(content):
            self._note_seen(ctx, path, edited)
        return f"Edited {path}."

    async def delete_file(self, ctx: Context, path: str) -> str:
        """Delete a file."""
        files = ctx.workspace(self.workspace)
        old, seen = await files.info(path), ctx.memo.get(self._key(path))
        if old and seen and old.digest != seen:
            raise Conflict(f"{path} has changed since you read it. Read it first.")
        await files.delete(path)
        return f"Deleted {path}."

    async def list_files(self, ctx: Context, path: str = "") -> str:
        """List the files, with their sizes in bytes.

        Args:
            path: A folder, or a pattern such as *.py. By default, all.
        """
        found = await self._matching(ctx, path)
        lines = [f"{name} ({size:,})" for name, size in found.items()]
        if len(lines) > _LISTED:
            depth = 0 if "*" in path or not path.strip("./") else paths.checked(path).count("/") + 1
            counts = Counter(_at_depth(name, depth) for name in found)
            lines = [name if name in found else f"{name} ({count:,} files)" for name, count in counts.items()]
            lines = [f"[{len(found):,} files are too many. Name a folder or a pattern.]", *lines[:_LISTED]]
        return "\n".join(lines) or "There are no such files."

    async def search_files(self, ctx: Context, text: str, path: str = "") -> str:
        """Find the lines that hold some text, in any case. It is not a regular expression.

        Args:
            path: Only in this folder, or in the files that fit this pattern, such as *.py.
        """
        if not text:
            raise InvalidInput("There is no text to search for.")
        wanted, found, unsure = text.casefold(), list[str](), []
        async for name, content in ctx.workspace(self.workspace).contents(await self._matching(ctx, path)):
            async for number, line in _lines_with(wanted, whole := _readable(content) or ""):
                found.append(f"{name}:{number}: {line}")
                if len(found) > _MATCHES:
                    return "\n".join([*found[:_MATCHES], "[There are more. Narrow the search.]"])
            if not wanted.isascii() and _UNKNOWN in whole:
                unsure.append(name)
        doubt = f"\n[It may be missed in {some_of(unsure, _MATCHES)}. {_NOT_UTF}]" if unsure else ""
        return ("\n".join(found) or "No line has that text.") + doubt

    async def _matching(self, ctx: Context, path: str) -> dict[str, int]:
        is_pattern = "*" in path or "?" in path
        found = await ctx.workspace(self.workspace).details("" if is_pattern else path)
        pattern = paths.checked(path).replace("**/", "*") if is_pattern else "*"
        return {name: file.size for name, file in found.items() if fnmatchcase(name, pattern)}

    def _key(self, path: str) -> str:
        return f"seen {self.workspace} {paths.checked(path)}"

    def _note_seen(self, ctx: Context, path: str, content: bytes) -> None:
        ctx.memo[self._key(path)] = _digest(content)


async def _blocks(text: str) -> AsyncIterator[tuple[int, str]]:
    """Whole lines, with the number of those before them. Other conversations go on between two blocks."""
    start = before = 0
    while (end := text.find("\n", start + _BLOCK)) >= 0:
        yield before, text[start:end]
        start, before = end + 1, before + text.count("\n", start, end) + 1
        await asyncio.sleep(0)
    yield before, text[start:]


async def _lines_with(wanted: str, text: str) -> AsyncIterator[tuple[int, str]]:
    """Each with its number. Of a long one, the part around the place."""
    async for before, block in _blocks(text):
        for number, line in enumerate(block.split("\n"), before + 1) if wanted in block.casefold() else ():
            if (at := line.casefold().find(wanted)) >= 0:
                start = max(at - _LINE // 2, 0) if len(line) > _LINE else 0
                yield number, line[start : start + _LINE].rstrip()


def shown(path: str, content: bytes) -> str | list[object]:
    """A whole file, as a tool's result."""
    if media_type := image_type_of(content) or (content.startswith(b"%PDF-") and "application/pdf"):
        return _attached(path, media_type, content)
    if (text := _readable(content)) is None:
        return f"{path} is not text. It has {len(content):,} bytes."
    return _marked(text) or f"[{path} is empty.]"


def some_of(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f", and {len(names) - most:,} more" if len(names) > most else "")


def _at_depth(path: str, depth: int) -> str:
    """The file, or the folder that holds it, among the entries of a folder so deep."""
    parts = path.split("/", depth + 1)
    return path if len(parts) <= depth + 1 else "/".join(parts[:-1]) + "/"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _encoding(content: bytes) -> str:
    """A byte-order mark stays in the text, so that an edit keeps it."""
    return {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(content[:2], "utf-8")


def _readable(content: bytes) -> str | None:
    """Most of a file in an older encoding is ASCII, which can be read and found as it is."""
    text = as_text(content, "replace")
    return text and text.removeprefix(_BOM)


def _marked(text: str) -> str:
    return f"[{_NOT_UTF}]\n{text}" if _UNKNOWN in text else text


def as_text(content: bytes, errors: str = "strict") -> str | None:
    try:
        text = content.decode(_encoding(content), errors)
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


def _attached(path: str, media_type: str, content: bytes) -> str | list[object]:
    is_image = media_type.startswith("image/")
    if len(content) > (limit := _IMAGE_BYTES if is_image else bounds.ATTACHMENT_CHARACTERS // 2):
        return f"{path} has {len(content):,} bytes, and you can be shown at most {limit:,}."
    url = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
    return [path, Attachment(kind="image" if is_image else "file", url=url, filename=path.rpartition("/")[2])]
