"""Blobs: large strings that the journal stores once for each conversation, in parts, under their digest.

A large attachment passes through the supervisor by reference, so no frame and no commit is large. Callers
and agents move the parts themselves, one at a time, and user code only ever sees the whole attachment.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from callboard.messages.errors import StoreError
from callboard.messages.requests import GetBlob, PutBlob, Request
from callboard.messages.transcript import Entry

LARGE_URL = 1 << 16
"""Characters. An attachment's URL travels by reference from this length on."""
PART = 1 << 19
PREFIX = "callboard-blob:"


def parts_of(text: str) -> Iterator[str]:
    return (text[start : start + PART] for start in range(0, len(text), PART))


class Digest:
    """Takes a blob's parts in order, and gives its reference."""

    def __init__(self, parts: Iterable[str] = ()) -> None:
        self._hash, self._parts = hashlib.sha256(), 0
        for part in parts:
            self.add(part)

    def add(self, part: str) -> None:
        self._hash.update(part.encode())
        self._parts += 1

    @property
    def reference(self) -> str:
        return f"{PREFIX}{self._hash.hexdigest()}:{self._parts}"


def part_numbers(reference: str) -> range:
    return range(int(reference.rpartition(":")[2]))


async def reference_to(text: str) -> str:
    digest = Digest()
    for part in parts_of(text):
        digest.add(part)
        await asyncio.sleep(0)
    return digest.reference


def references_in(entry: Entry) -> list[str]:
    return [*_attached(entry), entry.omitted.reference] if entry.omitted else _attached(entry)


def _attached(entry: Entry) -> list[str]:
    return [file.url for file in entry.attachments if file.url and file.url.startswith(PREFIX)]


def large_urls_in(entry: Entry) -> list[str]:
    """A URL that looks like a reference counts too, so that nobody can make one up."""
    urls = (file.url for file in entry.attachments if file.url)
    return [url for url in urls if len(url) >= LARGE_URL or url.startswith(PREFIX)]


def with_urls(entry: Entry, replacements: dict[str, str]) -> Entry:
    if not replacements:
        return entry
    files = (
        file.model_copy(update={"url": replacements[file.url]}) if file.url in replacements else file
        for file in entry.attachments
    )
    return entry.model_copy(update={"attachments": tuple(files)})


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Blob:
    reference: str
    text: str


Held = dict[str, Blob]
"""By reference. A process keeps one copy of a blob for as long as a session or a request holds it."""


class BlobClient:
    def __init__(self, ask: Callable[[str, Request[Any]], Awaitable[Any]]) -> None:
        self._ask = ask
        self._by_reference: WeakValueDictionary[str, Blob] = WeakValueDictionary()
        self._by_text: WeakValueDictionary[str, Blob] = WeakValueDictionary()
        self._downloads: dict[tuple[str, str], asyncio.Task[Blob]] = {}

    async def by_reference(self, entry: Entry, held: Held) -> Entry:
        """The entry as it is sent. Its blobs are added to `held`, and may have to be uploaded."""
        references = {}
        for url in large_urls_in(entry):
            if not (blob := self._by_text.get(url)):
                blob = self._remember(Blob(await reference_to(url), url))
            held[blob.reference], references[url] = blob, blob.reference
        return with_urls(entry, references)

    async def upload(self, conversation: str, blob: Blob, job: str | None = None) -> None:
        for number, part in enumerate(parts_of(blob.text)):
            await self._ask(conversation, PutBlob(reference=blob.reference, part=number, text=part, job=job))

    async def whole(self, conversation: str, entry: Entry, held: Held) -> Entry:
        """An entry that has arrived, with its attachments in place of their references."""
        texts = {}
        for reference in _attached(entry):
            blob = self._by_reference.get(reference) or await self._shared_download(conversation, reference)
            held[reference], texts[reference] = blob, blob.text
        return with_urls(entry, texts)

    async def text(self, conversation: str, reference: str) -> str:
        return (await self._shared_download(conversation, reference)).text

    async def _shared_download(self, conversation: str, reference: str) -> Blob:
        key = (conversation, reference)
        if not (task := self._downloads.get(key)):
            task = self._downloads[key] = asyncio.create_task(self._download(*key))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())  # All may have left.
        await asyncio.wait([task])
        return task.result()

    async def _download(self, conversation: str, reference: str) -> Blob:
        text, digest = "", Digest()
        try:
            for number in part_numbers(reference):
                part = await self._ask(conversation, GetBlob(reference=reference, part=number))
                digest.add(part)
                text += part  # CPython grows it in place, where a join would hold two copies.
        finally:
            del self._downloads[conversation, reference]
        if digest.reference != reference:
            raise StoreError(f"An attachment of conversation {conversation!r} has been altered in the store.")
        return self._remember(Blob(reference, text))

    def close(self) -> None:
        for task in self._downloads.values():
            task.cancel()

    def _remember(self, blob: Blob) -> Blob:
        blob = self._by_reference.setdefault(blob.reference, blob)
        self._by_text[blob.text] = blob
        return blob
