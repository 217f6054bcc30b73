"""`ctx.files`: what one call does to files is gathered, to be committed with its result."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from callboard.actors.files.layout import Layout
from callboard.messages.agent_frames import Job
from callboard.messages.errors import Conflict
from callboard.messages.files.client import Ask, FileClient, TreeCopy, locate
from callboard.messages.files.draft import Draft
from callboard.messages.files.files import Files
from callboard.messages.files.values import Access, FileWrite, Location, WorkspaceTerms
from callboard.messages.ownership import Ownership
from callboard.messages.requests import PutContents, Request
from callboard.team.tool_files import OnDisk

_ONLY_READS = "You may read these files, but not change them."
_ONLY_IN_TOOLS = "Only a tool can change files."


@dataclass(slots=True)
class LocalTree:
    """What a session keeps of a tree on its replica, only to save time."""

    copy: TreeCopy = field(default_factory=TreeCopy)
    layout: Layout = field(default_factory=Layout)

    def __deepcopy__(self, _: object) -> "LocalTree":
        return self


def _either(method: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
    def call(self: "CallFiles", *args: Any, **kwargs: Any) -> Any:
        work = method(self._files, *args, **kwargs)
        try:
            if asyncio.get_running_loop() is self._loop:
                return work
        except RuntimeError:  # A plain function runs on a thread of its own.
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    return call


class CallFiles:
    """A `ToolFiles`."""

    def __init__(self, draft: Draft, layout: Layout, since: float, loop: asyncio.AbstractEventLoop) -> None:
        self.since, self.can_write = since, not draft.refusal
        self._draft, self._layout, self._loop = draft, layout, loop
        self._files = Files(lambda: nullcontext(draft))

    get, put, delete = _either(Files.get), _either(Files.put), _either(Files.delete)
    info, list, details = _either(Files.info), _either(Files.list), _either(Files.details)
    put_folder, save = _either(Files.put_folder), _either(Files.save)

    def contents(self, wanted: Any) -> AsyncIterator[tuple[str, bytes]]:
        return self._files.contents(wanted)

    def on_disk(self) -> AbstractAsyncContextManager[OnDisk]:
        return self._layout.use(self._draft)


class CallWorkspaces:
    def __init__(
        self,
        frame: Job,
        terms: Callable[[str | None], WorkspaceTerms],
        ask: Ask,
        local: dict[Location, LocalTree],
        client: Callable[..., FileClient],
        *,
        is_tool: bool,
    ) -> None:
        self._frame, self._terms, self._ask, self._local, self._is_tool = frame, terms, ask, local, is_tool
        self._loop = asyncio.get_running_loop()
        self._client = client
        self._drafts: dict[Location, Draft] = {}
        self._is_over = False

    def __call__(self, name: str | None) -> CallFiles:
        frame = self._frame
        access = frame.files or Access()
        location = locate(self._terms(name), access, frame.conversation, Ownership(frame.owner, frame.tenant))
        local = self._local.setdefault(location, LocalTree())
        refusal = _ONLY_IN_TOOLS if not self._is_tool else None if access.can_write else _ONLY_READS
        draft = Draft(self._client(self._ask_in_time, location, frame.job, local.copy), refusal)
        return CallFiles(self._drafts.setdefault(location, draft), local.layout, frame.began, self._loop)

    async def _ask_in_time(self, location: Location, request: Request[Any]) -> Any:
        """A plain function cannot be stopped. It must not put back what a purge has erased meanwhile."""
        if self._is_over and isinstance(request, PutContents):
            raise Conflict("This call has ended, so what it writes is not kept.")
        return await self._ask(location, request)

    def end(self) -> None:
        self._is_over = True

    async def finish(self) -> tuple[FileWrite, ...]:
        return tuple([write for draft in self._drafts.values() if (write := await draft.finish())])

    async def discard(self) -> None:
        for draft in list(self._drafts.values()):
            await draft.discard()
