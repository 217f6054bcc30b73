"""Replaying many conversations at once, on a team that runs in this process and has a store of its own."""

import asyncio
import copy
import logging
import os
import re
import tempfile
from collections.abc import AsyncGenerator, Coroutine, Iterable, Iterator, Mapping
from contextlib import aclosing, closing, suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from callboard.cluster.background import Background
from callboard.messages.errors import CallboardError, InvalidInput, NotFound, TeamError, TurnFailed
from callboard.replay.comparison import compare
from callboard.replay.recorder import record
from callboard.replay.recording import Recording, load_recording
from callboard.replay.replayer import Replayer, Replayers
from callboard.replay.report import ReplayedConversation, ReplayReport
from callboard.runtime.reading.stored_sessions import stored_records, whole_records, with_whole_results
from callboard.runtime.runtime import Runtime
from callboard.team.agent import Agent
from callboard.team.checks import check_count
from callboard.team.team import Team, replace_resources, with_playback

log = logging.getLogger("callboard")

T = TypeVar("T")
Location = str | os.PathLike[str]
Recordings = AsyncGenerator[Recording | ReplayedConversation]
"""One that cannot be read comes as its failure."""

_ONLY_READS = re.compile(r"(web_search|web_fetch|file_search|tool_search)(_\w+)?")


def replay(
    team: Team,
    *saved: Location,
    store: Location | None = None,
    conversations: Iterable[str] | None = None,
    limit: int = 100,
    concurrency: int = 10,
    resources: Mapping[str, Any] | None = None,
) -> ReplayReport:
    """Play past conversations to a team, and report what changed. No tool runs, and the store is only read.

    Args:
        saved: Files that `save_conversations` wrote, or folders of them, in place of a store.
        conversations: The ids of those to take from the store. By default, the newest `limit`.
        resources: Replaces the agents' resources of these names.
    """
    if not isinstance(team, Team):
        raise TeamError(f"A replay takes a Team, not {team!r}.")
    check_count("replay: concurrency", concurrency, least=1)
    if saved and (store is not None or conversations is not None):
        raise InvalidInput("Replay either saved files, or conversations of a store.")
    # Files are all read first, so that a wrong one costs nothing.
    files = [load_recording(path) for path in _files(saved)]
    recordings = _loaded(files) if saved else _stored(team, store, conversations, limit)
    with tempfile.TemporaryDirectory() as folder:
        return _wait(_replay_all(team, recordings, Path(folder), concurrency, resources or {}))


def save_conversations(
    team: Team,
    folder: Location,
    *,
    store: Location | None = None,
    conversations: Iterable[str] | None = None,
    limit: int = 100,
) -> list[Path]:
    """Write each to a file in the folder, from which `replay` can play it without the store.

    If one cannot be read, this raises once the others are written.
    """

    async def save_all() -> list[Path]:
        paths, failures = [], []
        async with aclosing(_stored(team, store, conversations, limit)) as recordings:
            async for one in recordings:
                if isinstance(one, Recording):
                    paths.append(_save(one, folder))
                else:
                    failures.append(f"\n  {one.conversation}: {one.error}")
        if failures:
            raise CallboardError(f"Saved {len(paths):,} in {folder}, but not these:{''.join(failures)}")
        return paths

    return _wait(save_all())


def _save(recording: Recording, folder: Location) -> Path:
    path = Path(folder, f"{quote(recording.conversation, safe='')}.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        recording.save(path)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be written: {error.strerror}.") from None
    return path


def _files(saved: Iterable[Location]) -> Iterator[Path]:
    for path in map(Path, saved):
        if not (files := sorted(path.glob("*.json")) if path.is_dir() else [path]):
            raise NotFound(f"{path} holds no saved conversation.")
        yield from files


async def _stored(
    team: Team, store: Location | None, conversations: Iterable[str] | None, limit: int
) -> Recordings:
    check_count("replay: limit", limit, least=1)
    async with Runtime.open_store(team, store) as runtime:
        if conversations is None:
            ids = [summary.id for summary in await runtime.conversations(limit=limit)]
        else:
            ids = list(dict.fromkeys([conversations] if isinstance(conversations, str) else conversations))
            for id in ids:
                await runtime.conversation(id).summary()
        if not ids:
            raise NotFound("The store has no conversation to replay.")
        for id in ids:
            chat = runtime.conversation(id)
            try:
                yield record(id, await with_whole_results(chat, await whole_records(chat)))
            except Exception as error:
                yield _failure(id, error)


def _failure(conversation: str, error: Exception) -> ReplayedConversation:
    if not isinstance(error, CallboardError):
        log.error("Conversation %r could not be replayed", conversation, exc_info=error)
    return ReplayedConversation.of_failure(conversation, error)


async def _loaded(recordings: list[Recording]) -> Recordings:
    for recording in recordings:
        yield recording


def _wait(work: Coroutine[Any, Any, T]) -> T:
    with closing(Background("callboard-replay")) as background:
        return background.wait(work)


async def _replay_all(
    team: Team,
    recordings: Recordings,
    folder: Path,
    concurrency: int,
    resources: Mapping[str, Any],
) -> ReplayReport:
    replayers, numbers, reading = Replayers(), count(), asyncio.Lock()
    found: dict[int, ReplayedConversation] = {}
    team = with_playback(team, replayers)
    team.agents = {name: _harmless(agent) for name, agent in team.agents.items()}
    replace_resources(team, resources)

    async def play(before: Recording) -> ReplayedConversation:
        # Instructions may read the id, so it stays unless two files have the same.
        whose = before.model_dump(include={"owner", "tenant"}, exclude_none=True)
        chat = runtime.conversation(
            None if before.conversation in replayers else before.conversation, **whose
        )
        try:
            replayers[chat.id] = replayer = Replayer(before, chat)
            played = await replayer.play()
            return compare(team, before, record(chat.id, await stored_records(chat)), played)
        except TurnFailed:  # A key or a quota, which every conversation would lack.
            raise
        except Exception as error:
            with suppress(CallboardError):
                await chat.close()  # What it has open must make no more model calls.
            return _failure(before.conversation, error)

    async def take_turns() -> None:
        while True:
            async with reading:
                number, before = next(numbers), await anext(recordings, None)
            if not before:
                return
            found[number] = await play(before) if isinstance(before, Recording) else before

    async with aclosing(recordings), Runtime(team, address="inline", store=folder / "replay.db") as runtime:
        await runtime.ready()
        tasks = [asyncio.create_task(take_turns()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    return ReplayReport(conversations=tuple(found[number] for number in sorted(found)))


def _harmless(agent: Agent) -> Agent:
    """A provider runs hosted tools without asking, so only those that merely read are offered."""
    agent = copy.copy(agent)
    agent.hosted_tools = tuple(one for one in agent.hosted_tools if _ONLY_READS.fullmatch(one["type"]))
    return agent
