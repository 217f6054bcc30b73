"""What a conversation needs of whatever answers it: a running team, or a store on disk."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol, TypeVar

from callboard.messages.blobs import BlobClient
from callboard.messages.errors import CallboardError, Forbidden
from callboard.messages.events import Event
from callboard.messages.ownership import UNCONFINED, Ownership
from callboard.messages.requests import Request
from callboard.runtime.entry_swap import with_entries
from callboard.runtime.reading.drafts import Drafts
from callboard.supervisor.requests.stored import StoreAnswerer

R = TypeVar("R")


class Asker(Protocol):
    async def ask(
        self, conversation: str, request: Request[R], *, wait: bool = True, whose: Ownership = UNCONFINED
    ) -> R: ...

    async def ask_every_shard(self, request: Request[R], whose: Ownership = UNCONFINED) -> list[R]: ...

    async def ask_any_shard(self, request: Request[R], whose: Ownership = UNCONFINED) -> R:
        """Asks them all, and gives the first answer."""

    def follow(
        self,
        conversation: str,
        request: Request[Any],
        after: int,
        drafts: Drafts,
        whose: Ownership = UNCONFINED,
    ) -> AsyncGenerator[Event]: ...


class StoreAsker:
    def __init__(self, store: StoreAnswerer) -> None:
        self._store = store
        self._blobs = BlobClient(self.ask)

    async def ask(
        self, conversation: str, request: Request[R], *, wait: bool = True, whose: Ownership = UNCONFINED
    ) -> R:
        result: R = await self._store.answer(conversation, request, whose)
        return await with_entries(result, lambda entry: self._blobs.whole(conversation, entry, {}))

    async def ask_every_shard(self, request: Request[R], whose: Ownership = UNCONFINED) -> list[R]:
        return [await self.ask("", request, whose=whose)]

    async def ask_any_shard(self, request: Request[R], whose: Ownership = UNCONFINED) -> R:
        return await self.ask("", request, whose=whose)

    def follow(self, *_: Any, **__: Any) -> AsyncGenerator[Event]:
        raise CallboardError("Following events needs a team that runs. A store has them in `export()`.")


class TenantAsker:
    """Confines every request to one tenant."""

    def __init__(self, asker: Asker, tenant: str) -> None:
        self._asker, self._tenant = asker, tenant

    def _confined(self, whose: Ownership) -> Ownership:
        if whose.tenant not in (None, self._tenant):
            raise Forbidden(f"That reaches beyond the tenant {self._tenant!r}.")
        return Ownership(whose.owner, self._tenant)

    async def ask(
        self, conversation: str, request: Request[R], *, wait: bool = True, whose: Ownership = UNCONFINED
    ) -> R:
        return await self._asker.ask(conversation, request, wait=wait, whose=self._confined(whose))

    async def ask_every_shard(self, request: Request[R], whose: Ownership = UNCONFINED) -> list[R]:
        return await self._asker.ask_every_shard(request, self._confined(whose))

    async def ask_any_shard(self, request: Request[R], whose: Ownership = UNCONFINED) -> R:
        return await self._asker.ask_any_shard(request, self._confined(whose))

    def follow(
        self,
        conversation: str,
        request: Request[Any],
        after: int,
        drafts: Drafts,
        whose: Ownership = UNCONFINED,
    ) -> AsyncGenerator[Event]:
        return self._asker.follow(conversation, request, after, drafts, self._confined(whose))
