"""A seeded run in which all features meet, checked at each commit, model call and tool call.

Models, workflows and a person pass conversations among themselves, with filters, guardrails, approvals,
background work, timers, steering, summaries, cancels and a fork. Each restart of the program edits the team.
"""

import asyncio
import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from simulated_desk import PICTURE, World
from simulated_later_work import LaterWorld

import callboard as cb
from callboard import Agent, Entry, Handoff, Worker, filters, tool, workflow
from callboard.models.view import Completion, FunctionCall, Output, Reminder, Result
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State

SECRET, RUDE, BANNED = "4111-1111", "you-fool", "the-password"
RESPONSES_WITH_CALLS = 30
"""In one run, so that it comes to an end."""


class CheckingModel:
    """No two of its responses are alike, so a label names one call."""

    def __init__(self, world):
        self.world, self.responses = world, 0

    def _check(self, prompt):
        view, text = prompt.view, " ".join(item.text for item in prompt.view)
        ids = [item.id for item in view if isinstance(item, Entry) and item.id != "brief"]
        assert len(ids) == len(set(ids)), "a message stands twice"
        assert not isinstance(view[-1], Output)
        asked = [call.id for item in view if isinstance(item, Output) for call in item.calls]
        assert asked == [item.call for item in view if isinstance(item, Result)]
        for index, item in enumerate(view):
            if isinstance(item, Output):
                assert all(isinstance(one, Result) for one in view[index + 1 : index + 1 + len(item.calls)])
            assert not isinstance(item, Reminder) or "says" not in item.text
        assert prompt.agent != "back" or SECRET not in text, "a filter was passed"
        assert prompt.agent != "front" or not prompt.tools or BANNED not in text, "a guardrail was passed"
        assert RUDE not in text, "an answer was shown as it stood before its guardrail"

    async def complete(self, model, prompt, listener):
        try:
            self._check(prompt)
        except AssertionError as error:  # The loop would make an ordinary failure of it.
            self.world.errors.append((error, prompt.agent, prompt.view))
        dice, calls = self.world.random, []
        keenness = 0.35 if isinstance(prompt.view[-1], Result) else 0.8
        label = f"{dice.getrandbits(48):012x}"
        if prompt.tools and self.responses < RESPONSES_WITH_CALLS and dice.random() < keenness:
            self.responses += 1
            transfers = [one for one in prompt.tools if one.name.startswith(("transfer", "assign"))]
            for number in range(dice.choice([1, 1, 2, 3])):
                name = dice.choice([*prompt.tools, *transfers]).name
                key = {"assign": "task", "transfer": None, "list": None}.get(name.split("_")[0], "label")
                arguments = json.dumps({key: f"{label}-{number}"} if key else {})
                if name == "cancel_background_work" and self.world.cancels:
                    work = re.findall(
                        r"(?:assignment|note|timer)_\w{20}", " ".join(one.text for one in prompt.view)
                    )
                    arguments = json.dumps({"id": dice.choice(work or ["none"])})
                calls.append(FunctionCall(id=f"{label}{number}", name=name, arguments=arguments))
        words = [f"{prompt.agent} ", "says ", label] if not calls or dice.random() < 0.3 else []
        if words and prompt.agent == "back" and prompt.tools and dice.random() < 0.3:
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


def no_passwords(ctx, text):
    if BANNED in text:
        raise cb.Blocked("No passwords.")


def polite(ctx, text):
    return text.replace(RUDE, "my friend")


def not_zero(ctx, call):
    if call.arguments.get("label", "").startswith("0"):
        raise cb.Blocked("Not that one.")


class CrossedWorld(LaterWorld):
    ids = ("a", "b", "fork")

    def __init__(self, *args, **options):
        self.edits = 0
        super().__init__(*args, **options)
        self.model = CheckingModel(self)
        self.committed, self.rows = {id: State(id) for id in self.ids}, Counter()
        self.reader = None

    def _team(self):
        report, retry, ask, gated = self._tools()
        deferred, remind = self._later_tools()
        outside = tool(deferred, deferred=True, background=self.seed % 2 == 0)
        later = [tool(one, background=True) for one in (report, retry, gated)]
        self.limits = replace(self.limits, model_calls=self.limits.model_calls + 2)

        async def steps(ctx, message):
            label = f"{self.seed % 10} {message[:14]} at {await ctx.now()}"
            with suppress(cb.WorkerFailed, cb.ToolFailed):
                await asyncio.gather(ctx.assign("helper", label), ctx.call("gated", label=label))
            await ctx.sleep(self.seed % 7)
            return f"steps for {label}"

        @workflow(workers=[Worker("helper", retries=1)], tools=[gated], handoffs=["front"])
        async def flow(ctx, message):
            answer = await steps(ctx, message)
            ctx.handoff("front")
            return answer

        is_edited = self.edits % 2 == 1
        window = 300 if self.seed % 3 == 0 else None
        back = Agent(
            "back",
            tools=[retry, ask, gated],
            handoffs=[Handoff("front", filter=filters.nest()) if self.seed % 4 == 3 else "front"],
            workers=[Worker("helper", timeout=2)],
            output_guardrails=[polite],
            tool_guardrails=[not_zero],
        )
        front = Agent(
            "front",
            tools=[*later[is_edited:], outside, remind],
            handoffs=["staff", "flow", *[Handoff("back", filter=filters.redact(SECRET))] * (not is_edited)],
            workers=[Worker("helper", background=True), Worker("errand", background=self.seed % 5 < 2)],
            input_guardrails=[no_passwords],
            replicas=2,
        )
        return cb.Team(
            front,
            *[back] * (not is_edited),
            flow,
            workflow(name="errand", workers=["helper"], tools=[gated])(steps),
            Agent("helper", tools=[report, ask, gated, tool(outside, background=False)], workers=["staff"]),
            cb.Person("staff", handoffs=["front"], expires=20),
            model=cb.Model("simulated", context_window=window),
            limits=self.limits,
        )

    async def _program(self):
        if self.boundaries and self.seed % 2:
            limits, self.edits = self.limits, self.edits + 1
            self.team, self.limits = self._team(), limits
        await super()._program()

    async def _talk(self, chat):
        # After a restart of the program it all begins again, under the same ids.
        if chat.id == "fork":
            if not await self._fork(chat):
                await chat.load([{"role": "user", "content": "Hello"}])
        else:
            await chat.post(f"{chat.id} one {SECRET}", id="one", attachments=[PICTURE] * (self.seed % 2))
            await chat.note("from outside", id="note", delay=self.seed % 3)
        for turn in ("two", "three"):
            await self.moment(slow=0.5)
            text = f"{chat.id} {turn}" + f" {BANNED}" * (turn == "two" and self.seed % 5 == 1)
            await chat.post(text, id=f"{chat.id} {turn}", when_busy="steer" if turn == "two" else "queue")
        if self.cancels:
            await self._cancel_something(chat)
        await self._attend(chat)

    async def _fork(self, chat):
        source = cb.Conversation("a", chat._caller, chat._chart, chat._team)
        for _ in range(60):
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

    # What must hold

    def on_commit(self):
        self.reader = self.reader or self.store.open(read_only=True)
        for id, state in self.committed.items():
            for row in self.reader.read(id, self.rows[id]):
                self.rows[id] += 1
                for record in row:
                    apply(state, record)
                self._check_state(state)

    def _check_state(self, state):
        ids = [entry.id for entry in state.transcript]
        assert len(ids) == len(set(ids))
        assert [event.seq for event in state.events] == sorted({event.seq for event in state.events})
        for type, key in (("tool_call", "call"), ("tool_result", "call"), ("return", "assignment")):
            keys = [getattr(event, key) for event in state.events if event.type == type]
            assert len(keys) == len(set(keys)), f"a {type} stands twice"

    def on_effect(self, ctx, name, label):
        events = self.committed[ctx.conversation_id].events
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
        assert not self.errors
        assert self.committed == self.states
        for _, event in self.events("failed"):
            assert event.error.kind in ("LimitReached", "Blocked") or self.edits, event.error
        for type, key in (("input", lambda e: e.text), ("note", lambda e: e.entry.id)):
            assert set(self._count(type, key).values()) <= {1}
        heard = {event.text.removesuffix(f" {BANNED}") for _, event in self.events("input")}
        assert self.cancels or heard >= {f"{id} {turn}" for id in self.ids for turn in ("two", "three")}
        for id, state in self.states.items():
            kinds = {type: [e for e in state.events if e.type == type] for type in _PAIRED}
            assert {e.call for e in kinds["tool_call"]} == {e.call for e in kinds["tool_result"]}, id
            assert {e.envelope for e in kinds["assignment"]} == {e.assignment for e in kinds["return"]}, id
            assert len(kinds["approval"]) == len(kinds["decision"]), id
            assert len(kinds["pending"]) == len(kinds["resolution"]), id
        if not self.cancels:
            self._check_notes()
        self._check_effects()


_PAIRED = (
    "tool_call",
    "tool_result",
    "assignment",
    "return",
    "approval",
    "decision",
    "pending",
    "resolution",
)
