"""Knowing a history again, by the bookmark that was left when its last answer was given."""

from contextlib import suppress
from dataclasses import dataclass, replace

from callboard.messages.errors import CallboardError
from callboard.requests import Place
from callboard.runtime.runtime import Runtime
from callboard.server import bookmarks
from callboard.server.client_messages import ClientMessages
from callboard.server.context import NOTICES
from callboard.server.requester import Requester


@dataclass(frozen=True)
class Recognition:
    """For a request whose `scope` keeps it apart from other people's. Every hash includes that scope."""

    runtime: Runtime
    requester: Requester
    prompt: ClientMessages
    scope: str

    async def find(self, request: str | None) -> Place | None:
        """The turn that the messages follow. For a named `request` it is always the same one."""
        if not self.prompt.history and len(self.prompt.parts) < 2:
            return None
        if request and (at := await bookmarks.find(self.runtime, request)):
            return at
        # A history's bookmark moves when another conversation comes to have the same text.
        if (at := await self._find_history() or await self._find_unanswered()) and request:
            await bookmarks.mark(self.runtime, request, at)
        return at

    async def _find_history(self) -> Place | None:
        if not self.prompt.history:
            return None
        if at := await bookmarks.find(self.runtime, self.prompt.digest(self.requester, self.scope)):
            return at
        *before, answer = self.prompt.history
        question = replace(self.prompt, history=before).digest(self.requester, self.scope)
        return await bookmarks.find(self.runtime, _fetched(self.requester, question, answer.text))

    async def _find_unanswered(self) -> Place | None:
        for prompt in self.prompt.earlier_requests():
            if at := await bookmarks.find(self.runtime, prompt.question_digest(self.requester, self.scope)):
                return at
        return None

    async def mark_unanswered(self, place: Place) -> None:
        """If it is a conversation's first turn, no answer leads back to what its tools did."""
        with suppress(CallboardError):
            await bookmarks.mark(self.runtime, self.prompt.question_digest(self.requester, self.scope), place)

    async def mark(self, place: Place, answer: str, *, waiting: bool) -> None:
        await bookmarks.mark(self.runtime, self.prompt.digest(self.requester, self.scope, answer), place)
        if waiting:  # The request that fetches the real answer brings neither the history nor the scope.
            note = replace(place, question=self.prompt.question_digest(self.requester, self.scope))
            await bookmarks.mark(self.runtime, _waited(self.requester, place), note)


async def mark_fetched(runtime: Runtime, requester: Requester, place: Place, answer: str) -> None:
    """Lets a client go on from an answer that came after its turn had waited."""
    if (note := await bookmarks.find(runtime, _waited(requester, place))) and note.question:
        digest = _fetched(requester, note.question, answer)
        if await bookmarks.find(runtime, digest) != place:  # A client that polls writes only once.
            await bookmarks.mark(runtime, digest, place)


def _waited(requester: Requester, place: Place) -> str:
    return requester.digest("waited", place.conversation, place.turn)


def _fetched(requester: Requester, question: str, answer: str) -> str:
    # A client may put the answer after the notice that it got first, or in its place.
    newest = answer.strip()
    for notice in NOTICES:
        newest = newest.removesuffix(notice)
    for notice in NOTICES:
        newest = newest.rpartition(notice)[2]
    return requester.digest("fetched", question, newest.strip())
