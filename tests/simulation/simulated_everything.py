"""A seeded run in which all features meet, checked at each commit, model call and tool call.

Models, workflows and a person pass a conversation among themselves, with filters, guardrails, approvals,
background work, timers, steering, summaries, cancels and a fork. A restart of the program may edit the team.
One run in twenty is long, and has a second conversation beside the first.
"""

import asyncio
import json
import random
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from simulated_desk import FAULTS, PICTURE, World
from simulated_later_work import LaterWorld
from simulated_promises import BANNED, RUDE, SECRET, Committed, Views
from simulated_team import team_with

import callboard as cb
from callboard.models.view import Completion, FunctionCall, Output, Result

FEATURES = {
    "approval",
    "background",
    "edit",
    "fault",
    "filter",
    "fork",
    "guardrail",
    "handoff",
    "person",
    "steering",
    "summary",
    "timer",
    "workflow",
}
_WORKER_MAY_FAIL = (
    "a person denied the call",
    "assignments may nest only",
    "assignments may run at once",
    "a crash interrupted it",
    "timed out after",
    "reached its limit of model_calls",
)
_AFTER_AN_EDIT = ("there is no tool named 'report'",)
_BRINGS_IN = {
    "transfer_to_back": "filter",
    "transfer_to_flow": "workflow",
    "assign_to_errand": "workflow",
    "transfer_to_staff": "person",
    "assign_to_staff": "person",
    "gated": "approval",
    "remind": "timer",
}


class CheckingModel:
    def __init__(self, world):
        self.world, self.used, self.summaries = world, set(), 0
        self.views = Views(is_nesting="nesting" in world.traits)
        self.responses_with_calls = 30 if world.is_long else 5  # So that the run comes to an end.

    def _call(self, prompt, label):
        """It favours what brings a new feature into the run."""
        dice, names = self.world.random, [one.name for one in prompt.tools]
        weights = [10 if name in _BRINGS_IN and _BRINGS_IN[name] not in self.used else 1 for name in names]
        (name,) = dice.choices(names, weights)
        self.used.add(_BRINGS_IN.get(name))
        key = {"assign": "task", "transfer": None, "list": None}.get(name.split("_")[0], "label")
        arguments = {key: label} if key else {}
        if name == "cancel_background_work" and self.world.cancels:
            work = re.findall(r"(?:assignment|note|timer)_\w{20}", " ".join(one.text for one in prompt.view))
            arguments = {"id": dice.choice(work or ["none"])}
        return FunctionCall(id=label, name=name, arguments=json.dumps(arguments))

    async def complete(self, model, prompt, listener):
        dice, calls = self.world.random, []
        keenness = 0.45 if isinstance(prompt.view[-1], Result) else 0.8
        label = f"{dice.getrandbits(48):012x}"
        with self.world.noting_errors():
            self.views.check(prompt, label)
        self.summaries += not prompt.tools
        if prompt.tools and self.responses_with_calls and dice.random() < keenness:
            self.responses_with_calls -= 1
            calls = [self._call(prompt, f"{label}-{number}") for number in range(dice.choice([1, 1, 2, 3]))]
        words = [f"{prompt.agent} ", "says ", label] if not calls or dice.random() < 0.3 else []
        if words and prompt.agent == "back" and prompt.tools and dice.random() < 0.7:
            words.append(f" {RUDE}")
        if words and prompt.agent == "front" and any(SECRET in item.text for item in prompt.view):
            words.append(f" {SECRET}")
        for word in words:
            await self.world.moment(slow=0.1)
            listener.text(word)
        await self.world.moment(boundary=True)
        output = Output(text="".join(words), calls=tuple(calls))
        return Completion(output, cb.Usage(model_calls=1), model.name)

    async def close(self):
        pass


class CrossedWorld(LaterWorld):
    def __init__(self, seed, path):
        dice = random.Random(f"setting {seed}")
        self.is_long = seed % 20 == 19
        self.ids = ("a", "b", "fork") if self.is_long else ("a", "fork")
        self.turns = {id: ("two", "three") if id != "fork" or self.is_long else ("two",) for id in self.ids}
        odds = {
            "small window": 0.8,
            "nesting": 0.25,
            "deferred in background": 0.5,
            "errand in background": 0.4,
        }
        self.traits = frozenset(trait for trait, chance in odds.items() if dice.random() < chance)
        self.has_picture, self.says_banned, self.is_editing = (dice.random() < p for p in (0.3, 0.5, 0.8))
        self.note_delay, self.nap = dice.choice([0, 0.1, 1]), dice.choice([0, 0, 0.1, 0.3, 1, 6])
        last = 450 if self.is_long else 110  # About as many boundaries as such a run has.
        faults = {dice.randint(1, last): dice.choice([*FAULTS, "program"]) for _ in range(dice.randint(1, 5))}
        self.edits = 0
        noise, cancels = dice.choice([0, 0.005, 0.02]), dice.random() < 0.3
        super().__init__(seed, path, noise=noise, faults=faults, cancels=cancels)
        self.model = CheckingModel(self)
        self.committed = {id: Committed(id, self.team.limits) for id in self.ids}
        self.reader = None

    def _team(self):
        limits = replace(self.limits, model_calls=self.limits.model_calls + 2)
        return team_with(self.traits, limits, is_edited=self.edits % 2 == 1)

    async def _program(self):
        if self.boundaries and self.is_editing:
            self.edits += 1
            self.team = self._team()
        await super()._program()

    async def _talk(self, chat):
        # After a restart of the program it all begins again, under the same ids.
        if chat.id == "fork":
            if not await self._fork(chat):
                await chat.load([{"role": "user", "content": "Hello"}])
        else:
            pictures = [PICTURE] * self.has_picture
            await chat.post(f"{chat.id} one {SECRET}", id="one", attachments=pictures)
            await chat.note("from outside", id="note", delay=self.note_delay)
        for turn in self.turns[chat.id]:
            await self.moment(slow=0.2 if turn == "two" else 0.6)
            text = f"{chat.id} {turn}" + f" {BANNED}" * (turn == "two" and self.says_banned)
            options = {"id": f"{chat.id} {turn}", "when_busy": "steer" if turn == "two" else "queue"}
            await chat.post(text, **options)
        watching = asyncio.create_task(self._watch(chat, chat.stream(text, **options)))
        if self.cancels:
            await self._cancel_something(chat)
        await self._attend(chat)
        await watching

    async def _fork(self, chat):
        source = cb.Conversation("a", chat._caller, chat._chart, chat._team)
        for _ in range(60):
            if self.committed["a"].ended or self.random.random() < 0.1:
                with suppress(cb.NotFound):
                    return await chat.summary()
                with suppress(cb.NotFound, cb.Conflict, cb.InvalidInput):  # It has no finished turn yet.
                    return await source.fork(chat.id)
            await asyncio.sleep(0.3)
        return None

    async def _cancel_something(self, chat):
        await self.moment(slow=0.8)
        running = [one.id for one in await chat.assignments() if one.status == "running"]
        with suppress(cb.Conflict):
            await chat.cancel(assignment=self.random.choice([None, *running]))

    def _progress(self, chat):
        return self.committed[chat.id].checked

    # What must hold

    async def _watch(self, chat, stream):
        """Only text runs ahead of the journal, and what is left of it is the message."""
        drafts, seq = {}, 0
        with suppress(cb.TurnFailed):
            async for event in stream:
                if event.type == "text":
                    assert RUDE not in event.delta, "text ran ahead of its guardrail"
                    drafts[event.assignment] = drafts.get(event.assignment, "") + event.delta
                elif event.type == "text_reset":
                    del drafts[event.assignment]
                else:
                    assert seq < event.seq <= self.committed[chat.id].checked, "an event came twice, or early"
                    seq = event.seq
                    if event.type == "message":
                        assert drafts.pop(event.assignment) == event.text
        assert not drafts, "text was neither finished nor withdrawn"

    async def _answer(self, chat, event):
        assert event.seq <= self.committed[chat.id].checked, "an event was told before its commit"
        await super()._answer(chat, event)

    def on_commit(self, writes):
        self.reader = self.reader or self.store.open(read_only=True)
        for id in sorted({getattr(write, "conversation", None) for write in writes} & set(self.ids)):
            for row in self.reader.read(id, self.committed[id].rows):
                with self.noting_errors():
                    self.committed[id].add(row)

    def on_effect(self, ctx, name, label):
        events = self.committed[ctx.conversation_id].state.events.after(0)
        calls = {e.call for e in events if e.type == "tool_call" and e.arguments.get("label") == label}
        approved = {e.approval.call for e in events if e.type == "decision" and e.outcome == "approved"}
        if not calls or (name == "gated" and not calls & approved):
            self.errors.append(f"{name} {label} ran before its call, or its approval, was in the journal")
        super().on_effect(ctx, name, label)

    def events(self, type):
        """Without those that the fork has from its source."""
        pairs = zip(self.states["a"].events, self.states["fork"].events, strict=False)
        alike = takewhile(lambda pair: len({(one.type, one.turn, one.at) for one in pair}) == 1, pairs)
        shared = {copy.seq for _, copy in alike}
        return [(id, e) for id, e in World.events(self, type) if id != "fork" or e.seq not in shared]

    def check(self):
        self.reader.close()
        assert not self.errors, self.errors
        assert {id: one.state for id, one in self.committed.items()} == self.states
        for id, one in self.committed.items():
            assert not one.open, (id, one.open)
        for _, event in self.events("failed"):
            assert event.error.kind in ("LimitReached", "Blocked", *["Diverged"] * self.edits), event.error
        for type, key in (("input", lambda e: e.text), ("note", lambda e: e.entry.id)):
            assert set(self._count(type, key).values()) <= {1}
        causes = _WORKER_MAY_FAIL + _AFTER_AN_EDIT * bool(self.edits)
        for _, event in self.events("return"):
            assert event.outcome != "failed" or any(cause in event.text for cause in causes), event.text
        assert set(self.heard.values()) <= {1}, "the feed told an event twice"
        for id in self.ids:
            self._check_messages(id)
        if not self.cancels:
            self._check_notes()
        self._check_effects()
        self._check_clean_ups()

    def _check_clean_ups(self):
        """Each run of a workflow has reached its `finally`, unless a retry could still go on with it."""
        calls = [(id, e) for id, e in self.events("tool_call") if e.agent in ("flow", "errand")]
        labels = {(id, event.arguments["label"]) for id, event in calls}
        for id, event in calls:
            if event.tool == "gated" and not self.states[id].cut_runs:
                assert (id, f"{event.arguments['label']} is over") in labels, "a finally block did not run"

    def _check_messages(self, id):
        """Each was taken, in the order of arrival, unless its turn was cancelled."""
        events = self.states[id].events.after(0)
        cancelled = {e.turn for e in events if e.type == "done" and e.reply.status == "cancelled"}
        sent = [f"{id} {turn}" for turn in self.turns[id]]
        taken = [e.text.removesuffix(f" {BANNED}") for e in events if e.type == "input"]
        assert [text for text in taken if text in sent] == [
            text for text in sent if text in taken or text not in cancelled
        ]

    def tally(self):
        """How much happened, and a 1 for each of the `FEATURES` that took part."""
        events = [event for state in self.states.values() for event in state.events]
        types, agents = {event.type for event in events}, {event.agent for event in events}
        texts = " ".join(event.text or "" for event in events)
        faults = sum(boundary <= self.boundaries for boundary in self.faults)
        took_part = {
            "approval": "approval" in types,
            "background": any(event.outcome == "background" for event in events),
            "edit": self.edits,
            "fault": faults,
            "filter": any(event.type == "handoff" and event.target == "back" for event in events),
            "fork": "one" in self.states["fork"].turns,
            "guardrail": any(event.error and event.error.kind == "Blocked" for event in events)
            or "my friend" in texts
            or "Not that one" in texts,
            "handoff": "handoff" in types,
            "person": "staff" in agents,
            "steering": any(id.endswith("two") for state in self.states.values() for id in state.joined),
            "summary": self.model.summaries,
            "timer": "scheduled" in types,
            "workflow": agents & {"flow", "errand"},
        }
        commits = sum(one.rows for one in self.committed.values())
        return Counter(filter(took_part.get, FEATURES), runs=1, commits=commits, faults=faults)
