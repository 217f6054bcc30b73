"""Replaying many conversations at once, on a team that runs in this process and has a store of its own."""

import asyncio
import copy
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote

from callboard.cluster.background import Background
from callboard.messages import bounds
from callboard.messages import requests as q
from callboard.messages.errors import InvalidInput, NotFound, TeamError
from callboard.runtime.runtime import Runtime
from callboard.runtime.stored_sessions import whole_records
from callboard.supervisor.journal.records import RECORDS
from callboard.supervisor.journal.store import Store
from callboard.supervisor.journal.team_stores import find_store
from callboard.team.agent import Agent
from callboard.team.checks import check_count
from callboard.team.team import Team
from callboard.testing.playback.comparison import compare
from callboard.testing.playback.recorder import record
from callboard.testing.playback.recording import Recording, load_recording
from callboard.testing.playback.replayer import Replayer, Replayers
from callboard.testing.playback.report import ReplayedConversation, ReplayReport
from callboard.testing.rehearsal import replace_resources

Location = str | os.PathLike[str]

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
    recordings = (
        [load_recording(path) for path in _files(saved)]
        if saved
        else _stored(find_store(team, store), conversations, limit)
    )
    with closing(Background("callboard-replay")) as background, tempfile.TemporaryDirectory() as folder:
        return background.wait(
            _replay_all(team, iter(recordings), Path(folder), concurrency, resources or {})
        )


def save_conversations(
    team: Team,
    folder: Location,
    *,
    store: Location | None = None,
    conversations: Iterable[str] | None = None,
    limit: int = 100,
) -> list[Path]:
    """Write each to a file in the folder, from which `replay` can play it without the store."""
    paths = []
    for recording in _stored(find_store(team, store), conversations, limit):
        paths.append(path := Path(folder, f"{quote(recording.conversation, safe='')}.json"))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            recording.save(path)
        except OSError as error:
            raise InvalidInput(f"{path} cannot be written: {error.strerror}.") from None
    return paths


def _files(saved: Iterable[Location]) -> Iterator[Path]:
    for path in map(Path, saved):
        if not (files := sorted(path.glob("*.json")) if path.is_dir() else [path]):
            raise NotFound(f"{path} holds no saved conversation.")
        yield from files


def _stored(store: Store, conversations: Iterable[str] | None, limit: int) -> Iterator[Recording]:
    check_count("replay: limit", limit, least=1)
    with closing(store.open(read_only=True)) as journal:
        if conversations is None:
            ids = [summary.id for summary in journal.browse(q.Browse(limit=limit))]
        else:
            ids = list(dict.fromkeys([conversations] if isinstance(conversations, str) else conversations))
            for id in ids:
                if not journal.read(bounds.check_id("conversation", id)):
                    raise NotFound(f"There is no conversation {id!r}.")
        if not ids:
            raise NotFound(f"The store {journal.name} has no conversation to replay.")
        for id in ids:
            yield record(id, whole_records(journal, id))


async def _replay_all(
    team: Team, recordings: Iterator[Recording], folder: Path, concurrency: int, resources: Mapping[str, Any]
) -> ReplayReport:
    replayers, numbered = Replayers(), enumerate(recordings)
    found: dict[int, ReplayedConversation] = {}
    team = copy.copy(team)
    team.agents, team._playback = {name: _harmless(agent) for name, agent in team.agents.items()}, replayers
    replace_resources(team, resources)

    async def take_turns() -> None:
        for number, before in numbered:
            # Instructions may read the id, so it stays unless two files have the same.
            id, caller = before.conversation, runtime._open.caller
            chat = runtime.conversation(None if id in replayers else id)
            replayers[chat.id] = replayer = Replayer(before, chat, caller)
            played = await replayer.play()
            records = RECORDS.unpack((await caller.ask(chat.id, q.GetRecords())).records or b"")
            found[number] = compare(team, before, record(chat.id, records), played)

    async with Runtime(team, address="inline", store=folder / "replay.db") as runtime:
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
