"""A workspace as one zip file, since a request for each file would take many times as long."""

import asyncio
import io
import stat
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse

from callboard.messages.errors import InvalidInput
from callboard.messages.files import paths
from callboard.messages.files.files import Files, get_all, put_all
from callboard.messages.files.values import FILES, PART, File
from callboard.server.api import shapes
from callboard.server.api.files import BYTES, ChosenFiles
from callboard.server.context import context_of
from callboard.server.errors import HttpRefusal

router = APIRouter(
    prefix="/api/conversations/{conversation}/files.zip",
    tags=["files"],
    dependencies=[shapes.TOKEN],
    responses=shapes.FAILURES,
)

_ZIP = {"application/zip": {"schema": {"type": "string", "format": "binary"}}}
_FINDERS_NOTES = "__MACOSX/"
_DOS_FOLDER = 0x10
_BOUNDED = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""The other methods unpack a block whole, however large it turns out to be."""


@router.get("", response_class=Response, responses={200: {"content": _ZIP}})
async def get_archive(files: ChosenFiles) -> Response:
    """All the files, and the empty folders."""
    name = {"content-disposition": "attachment; filename=files.zip"}
    packed = _packed(files)
    first = await anext(packed)  # Before the status is sent, so that a refusal can still be one.

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for piece in packed:
            yield piece

    return StreamingResponse(whole(), headers=name, media_type="application/zip")


@router.put("", status_code=204, openapi_extra={"requestBody": {"content": BYTES}})
async def add_archive(request: Request, files: ChosenFiles) -> None:
    """Adds all its files, or else none. Unpacked, it must be within the limit on a request."""
    await put_all(files, await asyncio.to_thread(_unpack, await request.body(), context_of(request).max_body))


def _unpack(body: bytes, most_bytes: int) -> list[tuple[str, bytes, bool]]:
    try:
        with zipfile.ZipFile(io.BytesIO(body), metadata_encoding="utf-8") as archive:
            members = [one for one in archive.infolist() if not one.filename.startswith(_FINDERS_NOTES)]
            if len(members) > FILES or sum(one.file_size for one in members) > most_bytes:
                limits = f"{FILES:,} files and {most_bytes:,} bytes"
                raise HttpRefusal(413, "TooLarge", f"Unpacked, a zip file may have up to {limits}.")
            found = [_unpack_one(archive, member) for member in members]
    except InvalidInput:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError) as error:
        raise InvalidInput(f"The body is no zip file with names in UTF-8 that can be read: {error}") from None
    counts = Counter(path for path, *_ in found)
    if twice := next((path for path in counts if counts[path] > 1 and not path.endswith("/")), None):
        raise InvalidInput(f"The zip file has {twice!r} twice.")
    # A workspace stores a folder only if that is empty.
    implied = {"/", *(f"{folder}/" for path in counts for folder in paths.folders_of(path.rstrip("/")))}
    return [one for one in found if one[0] not in implied]


def _unpack_one(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[str, bytes, bool]:
    name, mode = member.filename.replace("\\", "/"), member.external_attr >> 16  # PowerShell writes those.
    if name.endswith("/"):
        return f"{paths.checked(name, may_be_root=True)}/", b"", False
    path = paths.checked(name)
    if stat.S_ISLNK(mode) or member.compress_type not in _BOUNDED:
        raise InvalidInput(
            f"{path!r} in the zip file is a link, or is packed by another method than deflate."
        )
    with archive.open(member) as file:
        return path, file.read(member.file_size + 1), bool(mode & stat.S_IXUSR)


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self.written = bytearray()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.written += data
        return len(data)


def _member(path: str, file: File) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(path, time.gmtime(file.changed_at)[:6])
    if member.is_dir():
        member.external_attr = (stat.S_IFDIR | 0o755) << 16 | _DOS_FOLDER
    else:
        member.external_attr = (stat.S_IFREG | (0o755 if file.is_executable else 0o644)) << 16
    return member


async def _packed(files: Files) -> AsyncIterator[bytes]:
    sink = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        async for path, file, content in get_all(files):
            archive.writestr(_member(path, file), content)
            if len(sink.written) >= PART:
                yield bytes(sink.written)
                sink.written.clear()
    yield bytes(sink.written)
