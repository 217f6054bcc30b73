"""A seeded run with background work, timers, results from outside, a person and steering."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest
from simulated_desk import Model, World
from simulated_tools import ask, deferred, gated, in_background, remind, report

from callboard import Agent, Conflict, Entry, Person, Team, TurnFailed, Worker, tool
from callboard.runtime.reading.feed import read_feed


class WatchfulModel(Model):
    """Sees each message once. A note makes it less keen, so that a run comes to an end."""

    async def complete(self, model, prompt, listener):
        ids = [item.id for item in prompt.view if isinstance(item, Entry) and item.id != "brief"]
        assert len(ids) == len(set(ids))
        notes = sum(isinstance(item, Entry) and item.role == "note" for item in prompt.view)
        return await super().complete(model, replace(prompt, tools=[]) if notes > 4 else prompt, listener)


class LaterWorld(World):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.model = WatchfulModel(self)
        # What an application would keep in its own database.
        self.cursors, self.heard = {}, Counter()

    def _team(self):
        outside = tool(deferred, background=self.seed % 2 == 0)
        self.limits = replace(self.limits, model_calls=40)
        return Team(
            Agent(
                "front",
                tools=[*in_background, outside, remind],
                handoffs=["staff"],
                workers=[Worker("helper", background=True)],
                replicas=2,
            ),
            Agent("helper", tools=[report, ask, gated, deferred], workers=["staff"]),
            Person("staff", handoffs=["front"]),
            model="simulated",
            limits=self.limits,
        )

    async def _talk(self, chat):
        # After a restart of the program it all begins again, under the same ids.
        await chat.post(f"{chat.id} one", id="one")
        await chat.note("from outside", id="note", delay=self.seed % 3)
        await self.moment(slow=0.3)
        await chat.post(f"{chat.id} two", id="two", when_busy="steer")
        await self._attend(chat)
        for turn in ("one", "note", "two"):
            with suppress(TurnFailed):
                reply = await chat.wait(turn)  # First, or a failure would leave an empty set.
                self.replies[chat.id, turn].add(reply.text)

    async def _attend(self, chat):
        """Answers all that waits for staff, until the conversation has nothing left to do."""
        while True:
            progress, summary = self._progress(chat), await chat.summary()
            async for event in read_feed(chat._caller, self.cursors.get(chat.id), follow=False):
                if event.conversation == chat.id:
                    await self._answer(chat, event)
                    self.heard[chat.id, event.seq] += 1
                self.cursors[chat.id] = event.cursor
            if summary.status == "idle" and not (summary.background or summary.timers):
                break
            await asyncio.sleep(0.4)
            while progress == self._progress(chat):
                await asyncio.sleep(0.4)

    def _progress(self, chat):
        """Changes when there may be news."""
        return self.loop.time()

    def _hands_back_to(self, pending):
        return "front"

    async def _answer(self, chat, event):
        """Twice, as a webhook may, or once and then the opposite."""

        async def answer(*, contrary=False):
            if approval := event.approval:
                approve = approval.arguments["label"][0] > "4"
                await chat.decide(approval.id, approve=approve != contrary, wait=False)
            else:
                pending = event.pending
                handoff = self._hands_back_to(pending) if pending.handoffs and not pending.tool else None
                text = "never mind" if contrary else f"answer to {pending.id}"
                await chat.resolve(pending.reference or pending.id, text, handoff=handoff, wait=False)

        if not (event.approval or event.pending):
            return
        try:
            await answer()
        except Conflict:  # It has lapsed.
            return
        if self.random.random() < 0.6:
            await answer()
        else:
            with pytest.raises(Conflict):
                await answer(contrary=True)

    def _count(self, type, key):
        return Counter((id, key(event)) for id, event in self.events(type))

    def check(self):
        assert not self.errors
        assert all(len(seen) == 1 for seen in self.replies.values()), "a repeated id gave another reply"
        assert all(event.error.kind == "LimitReached" for _, event in self.events("failed"))
        said = self._count("input", lambda event: event.text)
        assert said == {(id, f"{id} {turn}"): 1 for id in self.states for turn in ("one", "two")}
        given = self._count("assignment", lambda e: e.envelope)
        assert given == self._count("return", lambda e: e.assignment)
        self._check_notes()
        self._check_answers()
        self._check_effects()

    def _check_notes(self):
        owed = Counter((id, "from outside") for id in self.ids if id != "fork")
        for id, event in self.events("tool_result"):
            if event.tool == "remind" and event.outcome == "ok":
                owed[id, event.text] += 1
        owed.update((id, event.envelope) for id, event in self.events("assignment") if event.outcome)

        def named(entry):
            return entry.text if entry.author == "application" else entry.originals[0].removesuffix(".entry")

        assert self._count("note", lambda event: named(event.entry)) == owed
        assert set(owed.values()) == {1}

    def _check_answers(self):
        asked = self._count("pending", lambda event: event.pending.id)
        assert asked == self._count("resolution", lambda event: event.pending.id)
        assert self._count("tool_call", lambda e: e.call) == self._count("tool_result", lambda e: e.call)
        taken = self._count("tool_result", lambda e: e.text) + self._count("message", lambda e: e.text)
        for id, event in self.events("resolution"):
            assert taken[id, f"answer to {event.pending.id}"] == (event.outcome == "ok")
        ended = [one for one in self.events("done") if one[1].reply.status == "done"] + self.events("failed")
        fed = [*ended, *self.events("approval"), *self.events("pending")]
        assert self.heard == Counter((id, event.seq) for id, event in fed)
