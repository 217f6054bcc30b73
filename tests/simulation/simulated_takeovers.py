"""A run in which all features meet, and staff step in at any moment: to speak, to listen or to hand back."""

import asyncio
import random
import re
from collections import Counter
from contextlib import suppress

from simulated_everything import CheckingModel, CrossedWorld
from simulated_promises import SECRET

import callboard as cb

FEATURES = {"hand-back", "message to staff", "takeover in mid-turn", "takeover refused for a filter"}
_WORDS = re.compile(r"(?:a|b|fork) (?:one|two|three|(?:again|staff) \d)|answer to \w+")
"""How each message of the user or of staff begins."""


def _words(entries):
    return [found[0] for one in entries if one.role != "note" and (found := _WORDS.match(one.text))]


class ListeningModel(CheckingModel):
    async def complete(self, model, prompt, listener):
        completion = await super().complete(model, prompt, listener)
        if said := completion.output.text:
            self.world.seen[said.split()[2]] = _words(one for one in prompt.view if isinstance(one, cb.Entry))
        return completion


class TakeoverWorld(CrossedWorld):
    def __init__(self, seed, path):
        super().__init__(seed, path)
        # Without summaries, nesting and blocked messages, whoever answers must see all that was said.
        self.traits -= {"small window", "nesting"}
        self.traits |= {"staff reach back", *["edge to staff"] * (seed % 2)}
        self.says_banned, self.is_editing, self.cancels = False, False, True
        self.team, self.model = self._team(), ListeningModel(self)
        self.plans, self.accepted, self.took_part = {}, set(), set()
        self.seen = {}
        """By the label of a response, or the id of what staff were asked: the words that it came after."""
        self.due = {}
        """By that id: how many messages had been stored when staff began to read."""

    async def _cancel_something(self, chat):
        for number in range(3):
            id = f"{chat.id} staff {number}"
            dice = random.Random(f"{self.seed} {id}")
            text, handoff = dice.choice([id, id, None]), dice.choice(["front", "back", None])
            self.plans[id] = text, handoff
            await self.moment(slow=0.7)
            racing = [self._take_over(chat, id) for _ in range(dice.choice([1, 2]))]
            racing.append(chat.post(again := f"{chat.id} again {number}", id=again))
            if dice.random() < 0.15:
                racing.append(super()._cancel_something(chat))
            await asyncio.gather(*dice.sample(racing, len(racing)))

    async def _take_over(self, chat, id):
        text, handoff = self.plans[id]
        try:
            with suppress(cb.TurnFailed):
                await chat.take_over(text, handoff=handoff, id=id)
            self.accepted.add(id)
        except cb.Conflict:  # They owe an answer already.
            pass
        except cb.InvalidInput as error:
            assert "only through a filter" in str(error)
            self.took_part.add("takeover refused for a filter")

    def _hands_back_to(self, pending):
        return random.Random(pending.id).choice(["front", "back", None])

    async def _answer(self, chat, event):
        if event.pending and event.pending.handoffs and not event.pending.tool:
            with suppress(cb.NotFound):  # It has lapsed.
                # What joins after they have read is no fault. Against that, staff resolve with `seen=`.
                due = len(_words(await chat.transcript()))
                entries = await chat.transcript(pending=event.pending.id)
                assert not any(SECRET in one.text for one in entries), "a filter was passed"
                self.seen[event.pending.id], self.due[event.pending.id] = _words(entries), due
        await super()._answer(chat, event)

    # What must hold

    def check(self):
        super().check()
        began = self._count("takeover", lambda event: event.turn)
        assert set(began.values()) <= {1}, "a takeover began twice"
        withdrawn = {event.turn for _, event in self.events("done") if event.reply.status == "cancelled"}
        assert self.accepted - withdrawn <= {turn for _, turn in began}, "a takeover is lost"
        for id, state in self.states.items():
            self._check_control(state.events)
            said = self._check_words(state.events)
            assert {f"{id} again {n}" for n in range(3)} <= {*said, *withdrawn}, "a message is lost"

    def _check_control(self, events):
        """Only staff speak while they hold the conversation, and they say and do what they asked, once."""
        control, turn, is_taking, text, handoff = "front", None, False, None, None
        for before, event in zip([None, *events], events, strict=False):
            if event.type in ("input", "note", "takeover"):
                turn = event.turn
            if event.turn != turn or event.assignment:
                continue
            if event.type == "takeover":
                is_taking, (text, handoff) = control != "staff", self.plans[turn]
                if before.type == "done" and before.reply.status == "cancelled":
                    self.took_part.add("takeover in mid-turn")
            elif event.type == "input" and control == "staff":
                self.took_part.add("message to staff")
            elif event.type == "resolution" and event.agent == "staff" and event.outcome == "ok":
                text, handoff = f"answer to {event.pending.id}", self._hands_back_to(event.pending)
            elif event.type == "resolution" and event.agent == "staff":
                handoff = "front"  # It has expired, or its turn is about to end.
            elif event.type == "message" and event.agent == "staff":
                assert event.text == text, "staff said something twice"
                text = None
            elif event.type in ("message", "tool_call") and event.agent != "staff":
                assert control != "staff" and not is_taking, "an agent acted while staff held it"
            elif event.type == "handoff":
                if event.agent == "staff":
                    assert event.target == handoff, "staff handed back twice, or unasked"
                    assert not text, "an answer of staff is lost"
                    handoff = None
                    self.took_part.add("hand-back")
                control, is_taking = event.target, False
            elif event.type == "failed" or (event.type == "done" and event.reply.status != "waiting"):
                if event.type == "done" and event.reply.status == "done":
                    assert not text, "an answer of staff is lost"
                    assert not handoff, "a hand-back is lost"
                is_taking, text, handoff = False, None, None

    def _check_words(self, events):
        """Whoever answers has seen what the user and staff said before it got control, once and in order."""
        said, due = [], 0
        for event in events:
            if event.assignment:
                continue
            if event.type in ("input", "message") and (found := _WORDS.match(event.text)):
                said.append(found[0])
            elif event.type in ("handoff", "done"):
                due = len(said)
            elif event.type == "message" and event.agent in ("front", "back"):
                self._check_seen(self.seen[event.text.split()[2]], said, due)
            elif event.type == "resolution" and event.pending.id in self.seen:
                self._check_seen(self.seen[event.pending.id], said, self.due[event.pending.id])
        return said

    def _check_seen(self, seen, said, due):
        assert seen == said[: max(due, len(seen))], f"it saw {seen} of {said}"

    def tally(self):
        crossed = super().tally()
        return Counter(self.took_part, commits=crossed["commits"], faults=crossed["faults"])
