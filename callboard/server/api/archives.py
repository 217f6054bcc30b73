"""A workspace as one zip file, since a request for each file would take many times as long."""

import asyncio
import io
import stat
import tempfile
import time
import zipfile
import zlib
from collections.abc import AsyncIterator
from pathlib import Path

from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse

from callboard.messages.errors import InvalidInput
from callboard.messages.files import disk, paths
from callboard.messages.files.files import Files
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
_BOUNDED = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""The other methods unpack a block whole, however large it turns out to be."""


@router.get("", response_class=Response, responses={200: {"content": _ZIP}})
async def get_archive(files: ChosenFiles) -> Response:
    """All the files."""
    name = {"content-disposition": "attachment; filename=files.zip"}
    return StreamingResponse(
        _packed(files, await files.details()), headers=name, media_type="application/zip"
    )


@router.put("", status_code=204, openapi_extra={"requestBody": {"content": BYTES}})
async def add_archive(request: Request, files: ChosenFiles) -> None:
    """Adds all its files, or else none. Unpacked, it must be within the limit on a request."""
    folder = tempfile.TemporaryDirectory(prefix="callboard-upload-", ignore_cleanup_errors=True)
    try:
        root = Path(folder.name).resolve()
        await asyncio.to_thread(_unpack, await request.body(), root, context_of(request).max_body)
        await files.put_folder(root)
    finally:
        await asyncio.to_thread(folder.cleanup)


def _unpack(body: bytes, root: Path, most_bytes: int) -> None:
    try:
        with zipfile.ZipFile(io.BytesIO(body), metadata_encoding="utf-8") as archive:
            members = [one for one in archive.infolist() if not one.filename.startswith(_FINDERS_NOTES)]
            if len(members) > FILES or sum(one.file_size for one in members) > most_bytes:
                limits = f"{FILES:,} files and {most_bytes:,} bytes"
                raise HttpRefusal(413, "TooLarge", f"Unpacked, a zip file may have up to {limits}.")
            for member in members:
                _unpack_one(archive, member, root)
    except InvalidInput:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError) as error:
        raise InvalidInput(f"The body is no zip file with names in UTF-8 that can be read: {error}") from None


def _unpack_one(archive: zipfile.ZipFile, member: zipfile.ZipInfo, root: Path) -> None:
    name, mode = member.filename.replace("\\", "/"), member.external_attr >> 16  # PowerShell writes those.
    path = paths.checked(name, may_be_root=name.endswith("/"))
    if stat.S_ISLNK(mode) or member.compress_type not in _BOUNDED:
        raise InvalidInput(
            f"{path!r} in the zip file is a link, or is packed by another method than deflate."
        )
    with archive.open(member) as file:
        content = file.read(member.file_size + 1)
    try:
        disk.write(
            root, f"{path or '.'}/" if name.endswith("/") else path, content, bool(mode & stat.S_IXUSR)
        )
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        raise InvalidInput(f"In the zip file, a part of {path!r} is both a file and a folder.") from None


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self.written = bytearray()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.written += data
        return len(data)


async def _packed(files: Files, details: dict[str, File]) -> AsyncIterator[bytes]:
    sink = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        async for path, content in files.contents(details):
            member = zipfile.ZipInfo(path, time.gmtime(details[path].changed_at)[:6])
            member.external_attr = (stat.S_IFREG | (0o755 if details[path].is_executable else 0o644)) << 16
            archive.writestr(member, content)
            if len(sink.written) >= PART:
                yield bytes(sink.written)
                sink.written.clear()
    yield bytes(sink.written)
