"""One seeded run of a team in the simulated world, and the promises that it must keep."""

import asyncio
import contextvars
import json
import random
import time
import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager

import pytest
from simulated_loop import Loop, Process, settle
from simulated_tools import ask, current, gated, report, retry
from simulated_world import EPOCH, Host

from callboard import (
    Agent,
    Attachment,
    Conversation,
    Handoff,
    Limits,
    Supervision,
    Team,
    TurnFailed,
    Usage,
    filters,
)
from callboard.actors import user_code
from callboard.actors.drivers import workflow
from callboard.actors.drivers.workflow_run import WorkflowRun
from callboard.cluster.lifecycle.manager import ActorManager
from callboard.cluster.lifecycle.plan import Plan, agent_plans
from callboard.journal.store import Store
from callboard.messages import blobs
from callboard.messages.requests import GetSpending
from callboard.messages.transcript import Entry
from callboard.models.view import Completion, FunctionCall, Output, Result
from callboard.runtime.caller import Caller
from callboard.supervisor.routing.apply import replay
from callboard.supervisor.storage import snapshots
from callboard.team.team import chart_of

FAULTS = ["kill agent", "kill agents", "kill supervisors", "freeze agent", "freeze supervisors", "program"]
PICTURE = Attachment(kind="image", url="data:image/png;base64," + "A" * blobs.LARGE_URL)


class Model:
    """Its response depends on the seed and on what it is shown, and on nothing else."""

    def __init__(self, world):
        self.world = world

    async def complete(self, model, prompt, listener):
        view = prompt.view
        for index, item in enumerate(view):
            assert set(getattr(item, "attachments", ())) <= {PICTURE}
            if isinstance(item, Output):
                answers = view[index + 1 : index + 1 + len(item.calls)]
                assert [a.call for a in answers if isinstance(a, Result)] == [c.id for c in item.calls]
        dice = random.Random(f"{self.world.seed} {prompt.agent} {[item.text for item in view]}")
        label = f"{dice.getrandbits(48):x}"
        calls = []
        if dice.random() < (0.3 if isinstance(view[-1], Result) else 0.8) and prompt.tools:
            for number in range(dice.choice([1, 1, 2, 3])):
                name = dice.choice(prompt.tools).name
                key = {"assign": "task", "transfer": None}.get(name.split("_")[0], "label")
                arguments = json.dumps({key: f"{label}-{number}"} if key else {})
                calls.append(FunctionCall(id=f"c{number}", name=name, arguments=arguments))
        words = [f"{prompt.agent} ", "says ", label] if not calls or dice.random() < 0.3 else []
        for word in words:
            await self.world.moment(slow=0.1)
            listener.text(word)
        await self.world.moment(boundary=True)
        return Completion(Output(text="".join(words), calls=tuple(calls)), Usage(model_calls=1), model.name)

    async def close(self):
        pass


async def last_three(entries):
    return entries[-3:]


class World:
    ids = ("a", "b")

    def __init__(self, seed, path, *, noise=0.0, faults=None, cancels=False):
        """`faults` maps the number of a step boundary to what happens there."""
        self.seed, self.noise, self.faults, self.cancels = seed, noise, faults or {}, cancels
        self.random = random.Random(seed)
        self.store = Store.locate(path, "front")
        self.model = Model(self)
        self.boundaries = 0
        self.effects = defaultdict(list)
        self.replies = defaultdict(set)
        self.errors = []
        self.limits = Limits(model_calls=self.random.choice([5, 40, 40, 40]), handoffs=4, depth=2, fan_out=2)
        self.shards = self.random.choice([1, 2])
        self.team = self._team()

    def _team(self):
        tools = [report, retry, ask, gated]
        return Team(
            Agent(
                "front",
                tools=tools[:2],
                handoffs=[Handoff("back", filter=filters.nest()) if self.seed % 3 == 2 else "back"],
                workers=["helper"],
            ),
            Agent(
                "back",
                tools=tools,
                handoffs=[Handoff("front", filter=last_three)],
                workers=["helper"],
                replicas=2,
            ),
            Agent("helper", tools=tools, workers=["helper"]),
            model="simulated",
            limits=self.limits,
        )

    def on_effect(self, ctx, name, label):
        self.effects[ctx.conversation_id, name, label].append(ctx.key)

    def on_commit(self, writes):
        pass

    @contextmanager
    def noting_errors(self):
        """For a check inside the runtime, which would make an ordinary failure of what it raises."""
        try:
            yield
        except Exception as error:
            self.errors.append(traceback.format_exception(error))

    def now(self):
        return EPOCH + self.loop.time()

    def later(self, delay, action):
        asyncio.get_running_loop().call_later(delay, action, context=contextvars.Context())

    def moment(self, *, boundary=False, slow=0.0):
        if boundary:
            self.boundaries += 1
            if fault := self.faults.get(self.boundaries):
                self.later(0, lambda: self._strike(fault))
        over, chance = self.loop.create_future(), self.random.random
        self.loop.call_later(0.0001 + chance() * (0.5 if chance() < slow else 0.003), settle, over, None)
        return over

    def _strike(self, fault):
        if fault == "program":
            self.program_died.set()
            return
        action, _, whom = fault.partition(" ")
        handles = [
            one for one in self.host.handles if one.name.startswith("supervisor") == (whom == "supervisors")
        ]
        for handle in self.random.sample(handles, 1) if whom == "agent" else handles:
            if action == "kill":
                handle.crash()
            elif handle.serves:  # One that has yet to start looks like one that Ray has yet to schedule.
                handle.process.freeze()

    def _patch(self, patch):
        def start_workflow(*args):
            self.loop.workflows.append(run := WorkflowRun(*args))
            return run

        async def without_a_thread(work):
            await self.moment()
            return work()

        patch.setattr(workflow, "WorkflowRun", start_workflow)
        # A real thread or clock would make a seed's run differ from one time to the next.
        patch.setattr(user_code, "_in_thread", without_a_thread)
        patch.setattr(time, "time", self.now)
        patch.setattr(time, "monotonic", self.loop.time)

    def run(self):
        current.world = self
        loop = self.loop = Loop(on_error=self.errors.append)
        try:
            with pytest.MonkeyPatch.context() as patch:
                self._patch(patch)
                loop.run_until_complete(asyncio.wait_for(self._run_programs(), 900))
        finally:
            loop.close()
        journal = self.store.open(read_only=True)
        self.states = {id: replay(id, (r for row in journal.read(id) for r in row)) for id in self.ids}
        assert self.states == {id: snapshots.load(journal, id).state for id in self.states}
        (spent,) = journal.spending(GetSpending())
        assert spent.usage.model_calls == sum(one.summary().usage.model_calls for one in self.states.values())
        journal.close()
        return self

    async def _run_programs(self):
        while True:
            self.host, self.program_died, process = Host(self), asyncio.Event(), Process("program")
            program, died = process.start(self._program()), asyncio.create_task(self.program_died.wait())
            await asyncio.wait([program, died], return_when=asyncio.FIRST_COMPLETED)
            if program.done():
                return program.result()
            process.kill()
            for handle in self.host.handles:  # Ray's actors outlive their program by a little.
                self.later(self.random.uniform(0, 0.2), handle.kill)

    async def _program(self):
        team, host = self.team, self.host
        agents = agent_plans(team, host.ship)
        manager = ActorManager(
            host, Plan(chart_of(team), agents, self.store, self.shards, Supervision(frozen_after=2), None)
        )
        caller = Caller(await manager.start(), manager.check_shard)
        await asyncio.gather(*(self._talk(Conversation(id, caller, chart_of(team), team)) for id in self.ids))

    async def _talk(self, chat):
        # After a restart of the program it all begins again, under the same ids.
        for turn in ("one", "two"):
            if self.cancels and self.random.random() < 0.5:
                asyncio.create_task(self._cancel_soon(chat))  # noqa: RUF006 - the loop keeps every task
            try:
                reply = await self._stream(chat, turn)
                while reply.status == "waiting":
                    approval = reply.approvals[0]
                    approve = approval.arguments["label"][0] > "4"
                    if self.cancels:
                        await asyncio.gather(
                            chat.decide(approval.id, approve=approve), return_exceptions=True
                        )
                    else:
                        await asyncio.gather(
                            *(chat.decide(approval.id, approve=approve, wait=False) for _ in "12")
                        )
                    reply = await self._stream(chat, turn)
                self.replies[chat.id, turn].add((reply.status, reply.text))
            except TurnFailed as error:
                self.replies[chat.id, turn].add(("failed", str(error)))

    async def _cancel_soon(self, chat):
        await asyncio.sleep(self.random.uniform(0, 0.3))
        await chat.cancel()

    async def _stream(self, chat, turn):
        drafts, seqs = defaultdict(str), []
        async for event in chat.stream(f"{chat.id} {turn}", id=turn, attachments=[PICTURE] * (self.seed % 2)):
            if event.type == "text":
                drafts[event.assignment] += event.delta
            elif event.type == "text_reset":
                assert drafts.pop(event.assignment)
            else:
                seqs.append(event.seq)
                if event.type == "message":
                    assert drafts.pop(event.assignment) == event.text
        assert not drafts
        assert seqs == sorted(set(seqs))
        return event.reply

    # What must hold

    def events(self, type):
        return [
            (id, event) for id, state in self.states.items() for event in state.events if event.type == type
        ]

    def transcripts(self):
        entries: dict[str, list[Entry]] = {id: state.transcript for id, state in self.states.items()}
        return {
            id: [(entry.author, entry.text) for entry in transcript] for id, transcript in entries.items()
        }

    def had_unknown_outcome(self):
        doubted = any(event.approval.reason for _, event in self.events("approval"))
        return doubted or any(event.outcome == "unknown" for _, event in self.events("tool_result"))

    def had_failure(self):
        return bool(self.events("failed"))

    def check(self):
        assert not self.errors
        self._check_outcomes()
        self._check_effects()

    def _check_outcomes(self):
        endings = self.events("failed") + [
            (i, e) for i, e in self.events("done") if e.reply.status != "waiting"
        ]
        assert Counter((id, event.turn) for id, event in endings) == dict.fromkeys(self.replies, 1)
        assert len(self.replies) == 4
        assert all(len(seen) == 1 for seen in self.replies.values()), "a repeated id gave another reply"
        assert all(event.error.kind == "LimitReached" for _, event in self.events("failed"))
        assert all(event.usage.model_calls <= self.limits.model_calls for _, event in endings)
        assert all(
            n <= self.limits.handoffs
            for n in Counter((i, e.turn) for i, e in self.events("handoff")).values()
        )
        assigned = [event.envelope for _, event in self.events("assignment")]
        assert sorted(event.assignment for _, event in self.events("return")) == sorted(set(assigned))
        assert not any("failed:" in event.text for _, event in self.events("return"))
        called = [event.call for _, event in self.events("tool_call")]
        assert (
            sorted(event.call for _, event in self.events("tool_result"))
            == sorted(called)
            == sorted(set(called))
        )

    def _check_effects(self):
        outcomes = {(id, event.call): event.outcome for id, event in self.events("tool_result")}
        approved = Counter(e.approval.call for _, e in self.events("decision") if e.outcome == "approved")
        calls = {
            (id, event.tool, event.arguments["label"]): event.call
            for id, event in self.events("tool_call")
            if not event.tool.endswith("_background_work")
        }
        for id in self.ids:
            written = self.states[id].data.get("reports", "[]")
            assert set(Counter(json.loads(written)).values()) <= {1}, "a write to the data was applied twice"
        for (id, name, label), call in calls.items():
            if name == "report" and outcomes[id, call] == "ok":
                assert label in json.loads(self.states[id].data["reports"]), "a write to the data was lost"
        assert self.effects.keys() <= calls.keys(), "a tool ran whose call is not in the journal"
        for (id, name, label), call in calls.items():
            keys = self.effects[id, name, label]
            most = {"retry": 99, "remind": 99, "ask": 1 + approved[call], "gated": approved[call]}
            allowed = most.get(name, 1)
            assert len(keys) <= allowed, f"{name} ran {len(keys)} times"
            assert len(set(keys)) <= 1, "attempts at one call had different keys"
            if outcomes[id, call] != "unknown":
                assert bool(keys) == (outcomes[id, call] == "ok"), f"{name} {label} was {outcomes[id, call]}"
