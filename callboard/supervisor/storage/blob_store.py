"""The supervisor's side of large attachments: their parts pass to and from the journal, and none stays."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from callboard.journal.base import Journal
from callboard.journal.writes import BlobRow
from callboard.messages.blobs import part_numbers
from callboard.messages.errors import NotFound
from callboard.messages.files.client import groups_of
from callboard.messages.files.values import File, reference_of
from callboard.messages.ownership import Ownership
from callboard.supervisor.routing.state import State
from callboard.supervisor.storage.cache import ConversationCache
from callboard.supervisor.storage.cached_conversation import CachedConversation
from callboard.supervisor.storage.strays import Strays

_UPLOADS = 1_000


@dataclass(slots=True, eq=False)
class Target:
    """The id that a fork copies to."""

    id: str
    is_lost: bool = False
    """It was erased or taken since. What had been copied there is gone, and no more may follow."""


class BlobStore:
    def __init__(self, cache: ConversationCache) -> None:
        self._cache = cache
        # The parts of recent uploads. To forget them, as a restart does, only costs another upload.
        self._uploads: dict[tuple[str, str], set[int]] = {}
        self._targets: set[Target] = set()
        self.strays = Strays(cache)

    def put(self, row: BlobRow) -> None:
        self._cache.write(row)
        key = (row.conversation, row.reference)
        self._uploads[key] = self._uploads.pop(key, set()) | {row.part}
        if len(self._uploads) > _UPLOADS:
            del self._uploads[next(iter(self._uploads))]

    async def get(self, conversation: str, reference: str, part: int) -> str:
        text = await self._cache.read(Journal.blob_part, conversation, reference, part, is_quick=True)
        if text is None:
            raise NotFound(f"An attachment of conversation {conversation!r} is no longer in the store.")
        return text

    @contextmanager
    def copying_to(self, id: str) -> Iterator[Target]:
        self._targets.add(target := Target(id))
        try:
            yield target
        finally:
            self._targets.discard(target)

    async def copy(self, source: str, target: Target, references: Iterable[str]) -> None:
        for reference in references:
            for part in part_numbers(reference):
                text = await self.get(source, reference, part)
                if target.is_lost:
                    return
                self.put(BlobRow(target.id, reference, part, text))
                await self._cache.committed()

    async def copy_contents(self, source: str, target: Target, sizes: dict[str, int]) -> None:
        for group in groups_of((digest, File(digest, size)) for digest, size in sizes.items()):
            for part in range(max(len(file.parts) for _, file in group)):
                wanted = [digest for digest, file in group if part in file.parts]
                found = await self._cache.read(Journal.contents, source, wanted, part)
                if target.is_lost:
                    return
                if len(found) < len(wanted):
                    raise NotFound(f"Conversation {source!r} was deleted meanwhile.")
                for digest, data in found.items():
                    self._cache.write(BlobRow(target.id, reference_of(digest), part, data))
                await self._cache.committed()

    def lacking(self, state: State, references: Iterable[str]) -> tuple[str, ...]:
        """A record may name only blobs that are whole, or every later turn would fail."""
        return tuple(
            reference
            for reference in dict.fromkeys(references)
            if reference not in state.blobs
            and not self._uploads.get((state.id, reference), set()).issuperset(part_numbers(reference))
        )

    def loaded(self, cached: CachedConversation) -> None:
        """A restart may have left blobs under an id that is about to be taken."""
        state = cached.state
        if cached.had_blobs and not state.exists and not self.is_target(state.id):
            self.strays.found(state.id)

    def begun(self, cached: CachedConversation, fork: Target | None = None) -> None:
        """What another has left under its id goes now, since no purge would find it there."""
        state = cached.state
        if fork:
            self._targets.discard(fork)
        whose = Ownership(state.owner, state.tenant)
        if self.is_target(state.id) or self.strays.is_anothers(state.id, whose):
            self._cache.remove_unused_blobs(cached)
            self._drop(state.id)
        self.strays.remove(state.id)

    def is_target(self, conversation: str) -> bool:
        return any(target.id == conversation for target in self._targets)

    def erased(self, conversation: str) -> None:
        self.strays.remove(conversation)
        self._drop(conversation)

    def forget(self, conversation: str | None = None) -> None:
        """After a failed commit: the uploads of this conversation, or of all. Their blobs may be left."""
        self.strays.lose_track()
        self._drop(conversation)

    def _drop(self, conversation: str | None) -> None:
        for target in [one for one in self._targets if one.id == conversation]:
            target.is_lost = True
            self._targets.remove(target)
        self._uploads = {
            key: parts for key, parts in self._uploads.items() if conversation not in (None, key[0])
        }
