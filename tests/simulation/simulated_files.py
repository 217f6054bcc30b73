"""A seeded run in which agents, workers and a workflow add lines to files and to their owner's memory.

Each line is new, so the files show how often each write took effect. Two conversations and a fork share
the memory. Turns are cancelled and retried, and workers time out, at any point of a write.
"""

import asyncio
import json
import random
import sqlite3
from collections import Counter
from contextlib import closing, suppress

from simulated_desk import FAULTS, World
from simulated_tools import current

import callboard as cb
from callboard.messages.files.values import memory_of, reference_of
from callboard.messages.ownership import Ownership
from callboard.models.view import Completion, FunctionCall, Output, Result
from callboard.supervisor.routing.apply import replay
from callboard.supervisor.storage import snapshots

FEATURES = {"files written", "memory written", "files forked", "write run again"}
OWNER = "ann"
SPACES = [cb.Workspace(), cb.Workspace("memory", scope="owner")]


def _adding(name, workspace, **terms):
    async def add(ctx: cb.Context, label: str):
        world, files = current.world, ctx.workspace(workspace)
        world.runs[label] += 1
        before = await files.get("log") if await files.info("log") else b""
        await files.put("log", f"{before.decode()}{label}\n")
        await files.get("log")  # So that its content is uploaded before the next moment.
        await world.moment(boundary=True, slow=0.1)
        return f"added {label}"

    return cb.tool(add, name=name, **terms)


TOOLS = [
    _adding("add", "files", on_crash="retry"),
    _adding("add_once", "files"),
    _adding("remember", "memory", on_crash="retry"),
]


@cb.workflow(tools=[*SPACES, *TOOLS])
async def errand(ctx, task):
    for name in ("add", "remember"):
        label = f"{task}.{name}"
        if await ctx.call(name, label=label) == f"added {label}":
            current.world.told[ctx.conversation_id, name, label] = "ok"
    return "done"


class WritingModel:
    def __init__(self, world):
        self.world, self.responses_with_calls = world, 12

    def _note_results(self, view):
        """A fork's model is also shown what its source's was told."""
        conversation = [one.text for one in view if getattr(one, "role", None) == "user"][-1].split()[0]
        calls = {call.id: call for one in view if isinstance(one, Output) for call in one.calls}
        for result in (one for one in view if isinstance(one, Result)):
            if not (call := calls[result.call]).name.startswith("assign"):
                outcome = "unknown" if "is unknown" in result.text else "no" if result.is_error else "ok"
                self.world.told[conversation, call.name, call.id] = outcome

    async def complete(self, model, prompt, listener):
        dice, calls = self.world.random, []
        with self.world.noting_errors():
            self._note_results(prompt.view)
        names = [one.name for one in prompt.tools if not one.name.endswith(("file", "files", "work"))]
        if self.responses_with_calls and dice.random() < (
            0.5 if isinstance(prompt.view[-1], Result) else 0.9
        ):
            self.responses_with_calls -= 1
            for name in dice.choices(names, k=dice.choice([1, 1, 2])):
                label = f"{dice.getrandbits(48):012x}"
                arguments = json.dumps({"task" if name.startswith("assign") else "label": label})
                calls.append(FunctionCall(id=label, name=name, arguments=arguments))
        await self.world.moment(boundary=True)
        output = Output(text="" if calls else "done", calls=tuple(calls))
        return Completion(output, cb.Usage(model_calls=1), model.name)

    async def close(self):
        pass


class FilesWorld(World):
    ids = ("a", "b", "fork")

    def __init__(self, seed, path):
        dice = random.Random(f"files {seed}")
        faults = {dice.randint(1, 250): dice.choice(FAULTS) for _ in range(dice.randint(0, 4))}
        self.patience, self.is_background = dice.choice([0.05, 0.1, 0.2, 30]), dice.random() < 0.3
        noise, cancels = dice.choice([0, 0, 0.005, 0.02]), dice.random() < 0.5
        super().__init__(seed, path, noise=noise, faults=faults, cancels=cancels)
        self.model, self.path = WritingModel(self), path
        self.runs, self.told, self.lines = Counter(), {}, {}
        self.commits = self.strikes = 0

    def on_commit(self, writes):
        self.commits += 1

    def _strike(self, fault):
        self.strikes += 1
        super()._strike(fault)

    def _team(self):
        terms = {"files": "write", "timeout": self.patience, "retries": 2}
        workers = [cb.Worker("helper", background=self.is_background, **terms), cb.Worker("errand", **terms)]
        tools = [*SPACES, *TOOLS]
        return cb.Team(
            cb.Agent("front", tools=tools, workers=workers, replicas=2),
            cb.Agent("helper", tools=tools),
            errand,
            model="simulated",
        )

    async def _talk(self, chat):
        # After a restart of the program it all begins again, under the same ids.
        def owned(id):
            return cb.Conversation(id, chat._caller, chat._chart, chat._team, whose=Ownership(OWNER))

        chat = owned(chat.id)
        while chat.id == "fork" and not await self._has_forked(owned("a"), chat):
            await asyncio.sleep(0.1)
        for turn in (f"{chat.id} one", f"{chat.id} two"):
            if self.cancels and turn.endswith("one"):
                asyncio.create_task(self._cancel_soon(chat))  # noqa: RUF006 - the loop keeps every task
            with suppress(cb.TurnFailed):
                await chat.send(turn, id=turn)
        while (summary := await chat.summary()).status != "idle" or summary.background:
            await asyncio.sleep(0.4)
        self.lines[chat.id] = await self._lines(chat.files)
        self.lines["memory"] = await self._lines(chat.workspace("memory"))

    async def _has_forked(self, source, chat):
        with suppress(cb.NotFound):
            return await chat.summary()
        with suppress(cb.NotFound, cb.Conflict, cb.InvalidInput):  # It has no finished turn yet.
            return await source.fork(chat.id)
        return None

    async def _lines(self, files):
        with suppress(cb.NotFound):
            return Counter((await files.get("log")).decode().split())
        return Counter()

    # What must hold

    def check(self):
        assert not self.errors, self.errors
        assert not self.events("failed"), self.events("failed")
        for lines in self.lines.values():
            assert set(lines.values()) <= {1}, f"a write was applied twice: {lines.most_common(1)}"
        for (id, name, label), outcome in self.told.items():
            is_there = label in self.lines["memory" if name == "remember" else id]
            assert is_there or outcome != "ok", f"a write was lost: {label}"
            assert outcome == "ok" or not is_there, f"a write stands, and its result was {outcome}: {label}"
            assert name != "add_once" or self.runs[label] <= 1, "a tool with other effects ran twice"
        self._check_contents()

    def _check_contents(self):
        """The store has just those that the files, or a fork from the end of a turn, can need."""
        with closing(self.store.open(read_only=True)) as journal:
            id = memory_of(OWNER)
            states = self.states | {id: replay(id, (one for row in journal.read(id) for one in row))}
            assert states[id] == snapshots.load(journal, id).state
        with closing(sqlite3.connect(self.path)) as database:
            query = "SELECT conversation, reference FROM blobs WHERE reference LIKE 'file:%'"
            stored = set(database.execute(query))
        known = {(id, reference_of(one)) for id, state in states.items() for one in state.files.contents}
        assert stored == known, "the store has other contents than the journal knows"
        for state in self.states.values():
            used = {file.digest for tree in state.files.trees.values() for file in tree.files.values()}
            assert state.files.unpinned <= used, "a content is kept that nothing needs"

    def tally(self):
        took_part = {
            "files written": self.lines["a"],
            "memory written": self.lines["memory"],
            "files forked": self.lines["fork"] & self.lines["a"],
            "write run again": max(self.runs.values(), default=0) > 1,
        }
        return Counter(filter(took_part.get, FEATURES), commits=self.commits, faults=self.strikes)
