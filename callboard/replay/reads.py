"""Recording what code read of the files outside a tool, and giving it the same at the same place."""

import base64
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from callboard.actors.job import JobContext
from callboard.actors.session import changes as c
from callboard.actors.session.files_seen import FilesSeen
from callboard.actors.session.session import Session
from callboard.messages.errors import NotFound
from callboard.messages.files.client import FileClient
from callboard.messages.files.values import File
from callboard.replay.recording import RecordedRead, Recording
from callboard.supervisor.routing.job_tree import JobState


class ReadRecorder:
    def __init__(self) -> None:
        self.contents: dict[str, str] = {}
        self._reads: list[tuple[bool, RecordedRead]] = []
        """Each with whether its member is a worker, which has yet to be named."""
        self._visits: Counter[tuple[str, str]] = Counter()

    def change(self, member: str, job: JobState, session: Session, change: c.Change) -> None:
        if isinstance(change, c.JobStarted):
            self._visits[member, job.agent] += 1
        if not isinstance(change, c.FilesRead):
            return
        for digest, content in (change.contents or {}).items():
            self.contents[digest] = base64.b64encode(content).decode()
        if change.files:
            visit = self._visits[member, job.agent]  # 0 while it takes what the last job left open.
            read = RecordedRead(
                member=member,
                agent=job.agent,
                visit=visit or 1,
                at=session.progress if visit else 0,
                workspace=change.workspace,
                files=dict(change.files),
            )
            self._reads.append((bool(job.assignment), read))

    def reads(self, names: Mapping[str, str]) -> list[RecordedRead]:
        return [
            read.model_copy(update={"member": names.get(read.member, "")}) if is_worker else read
            for is_worker, read in self._reads
        ]


@dataclass(slots=True)
class _SessionFiles:
    attempt: str = ""
    seen: FilesSeen = field(default_factory=FilesSeen)
    ahead: deque[RecordedRead] = field(default_factory=deque)

    def advance(self, place: float) -> FilesSeen:
        while self.ahead and self.ahead[0].at <= place:
            read = self.ahead.popleft()
            self.seen.update(read.workspace, read.files.items())
        return self.seen


class ReadPlayer:
    def __init__(self, recording: Recording, on_unrecorded: Callable[[str], None]) -> None:
        self._contents, self._on_unrecorded = recording.contents, on_unrecorded
        self._reads: defaultdict[tuple[str, str, int], deque[RecordedRead]] = defaultdict(deque)
        for read in recording.reads:
            self._reads[read.member, read.agent, read.visit].append(read)
        self._visits: Counter[tuple[str, str]] = Counter()
        self._sessions: defaultdict[str, _SessionFiles] = defaultdict(_SessionFiles)

    def dispatched(self, member: str, job: JobContext) -> None:
        files, who = self._sessions[job.frame.session], (member, job.agent.name)
        if files.attempt != job.attempt:
            self._visits[who] += 1
            files.advance(float("inf"))
            files.attempt, files.ahead = job.attempt, self._reads[*who, self._visits[who]]

    def tree(self, job: JobContext, workspace: str) -> dict[str, File]:
        place = job.session.progress if job.session.job == job.attempt else 0
        return self._sessions[job.frame.session].advance(place).tree(workspace)

    def content(self, job: JobContext, path: str, file: File) -> bytes:
        if file.size and file.digest not in self._contents:
            self._on_unrecorded(f"{job.agent.name} reads the content of {path!r}")
            raise NotFound(f"The content of {path!r} was not recorded.")
        return base64.b64decode(self._contents.get(file.digest, ""))


class PlayedReads(FileClient):
    def __init__(self, player: ReadPlayer, reader: JobContext, *args: Any) -> None:
        super().__init__(*args)
        self._player, self._reader = player, reader

    async def find(self, path: str) -> File | None:
        return (await self.listing()).get(path)

    async def listing(self) -> dict[str, File]:
        return self._player.tree(self._reader, self.location.workspace.name)

    async def contents(self, files: Mapping[str, File]) -> AsyncIterator[tuple[str, bytes]]:
        for path, file in files.items():
            yield path, self._player.content(self._reader, path, file)
