"""A seeded run in which leads and staff write to workers that end, fail, are cancelled and are killed.

Every task, message and answer has a mark of its own. Results are large, and the window is small.
"""

import asyncio
import json
import random
import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache

from simulated_desk import FAULTS, World
from simulated_promises import check_form
from simulated_tools import current

import callboard as cb
from callboard.messages import large_texts
from callboard.models.view import Completion, FunctionCall, ModelError, Output, Result
from callboard.supervisor.routing.router import FATAL_CRASHES

FEATURES = {
    "answered question",
    "clearing",
    "correction",
    "follow-up",
    "message across a cancel",
    "message across a kill",
    "message across a retry",
    "message during the last answer",
    "nested outcome",
    "page of a large result",
    "tell",
}
LONGEST_INLINE = 2 * large_texts.END + 1_000
"""Stands in for the real bound, so that a result of a few parts is enough."""

_WINDOW = 2_000
_MARK = re.compile(r"mark-\w{12}-\d")
_ANSWER = re.compile(r"(?:says|wonders) (\w{12})")
_PAGE = re.compile(r"\[(result-\d+), .*from (\d+) to (\d+)\..*\]\n(.*)", re.DOTALL)
_SENT_AS = ("Your task: ", "A message about your task: ", "You asked your assigner: ", "mark-")


def log_of(label, size):
    return "".join(f"{label}@{at:05}" for at in range(0, size, 20))


@cb.tool(on_crash="retry")
async def run_tests(label: str, size: int):
    await current.world.moment(boundary=True, slow=0.3)
    return log_of(label, size)


@cache
def _team(is_background, is_nested_in_background):
    terms = {"supervise": True, "retries": 1, "timeout": 3}
    return cb.Team(
        cb.Agent(
            "lead",
            workers=[
                cb.Worker("coder", background=is_background, limits=cb.Limits(model_calls=12), **terms),
                cb.Worker("senior", background=not is_background, **terms),
            ],
        ),
        cb.Agent(
            "senior",
            tools=[run_tests],
            workers=[cb.Worker("coder", background=is_nested_in_background, **terms)],
        ),
        cb.Agent("coder", tools=[run_tests], replicas=2),
        model=cb.Model("simulated", context_window=_WINDOW),
    )


def _marks_sent(view):
    """Those that the agent was sent, as against those of its own messages that a receipt repeats."""
    texts = (item.text for item in view if not isinstance(item, Output) and item.text.startswith(_SENT_AS))
    return [mark for text in texts for mark in _MARK.findall(text)]


def _outcomes(view):
    return re.findall(r"The background .*?, (assignment_\w+)\)", " ".join(item.text for item in view))


class TalkativeModel:
    def __init__(self, world):
        self.world = world
        self.left = {"lead": 8, "senior": 6, "coder": 20}
        """Responses with calls, so that the run comes to an end."""
        self.shown = {}
        """By the label of a response: the marks, and the outcomes of background work, that it answered."""
        self.summarised = set()
        """The outcomes that a summary has been asked to stand for."""
        self.results, self.pages, self.was_late = {}, 0, False

    async def complete(self, model, prompt, listener):
        dice, calls = self.world.random, []
        label = f"{dice.getrandbits(48):012x}"
        if prompt.tools:
            with self.world.noting_errors():
                self._check(prompt.agent, prompt.view, label)
        else:
            self.summarised.update(_outcomes(prompt.view))
        await self.world.moment(boundary=True, slow=0.4)
        if dice.random() < 0.07:
            raise ModelError("The server is down.", code="unavailable")
        if prompt.tools and self.left[prompt.agent] and dice.random() < 0.75:
            self.left[prompt.agent] -= 1
            calls = [self._call(prompt, f"{label}-{number}") for number in range(dice.choice([1, 1, 2, 3]))]
        text = "" if calls else f"{prompt.agent} says {label}"
        listener.text(text)
        return Completion(Output(text=text, calls=tuple(calls)), cb.Usage(model_calls=1), model.name)

    def _call(self, prompt, label):
        dice, text = self.world.random, " ".join(item.text for item in prompt.view)
        handles, ids = re.findall(r"(?:coder|senior)-\d+", text), re.findall(r"result-\d+", text)
        handle, task = dice.choice(handles or [""]), {"task": f"mark-{label}"}
        size = dice.choice([900, 900, 900, 3_000, LONGEST_INLINE + 8_000])
        page = {"id": dice.choice(ids or [""]), "offset": dice.choice([0, 500, large_texts.END - 50])}
        choices = {
            "assign_to_coder": (1 if handles else 8 if prompt.agent == "senior" else 4, task),
            "assign_to_senior": (1 if "senior-" in text else 3, task),
            "message_worker": (6 * bool(handles), {"worker": handle, "text": f"mark-{label}"}),
            "check_worker": (0.5 * bool(handles), {"worker": handle}),
            "cancel_background_work": (bool(handles), {"id": handle}),
            "ask_assigner": (1, {"question": f"wonders {label}"}),
            "run_tests": (5, {"label": label, "size": size}),
            "read_result": (2, page),
            "transfer_to_coder": (0.7, {}),
        }
        names = [one.name for one in prompt.tools if one.name in choices]
        (name,) = dice.choices(names, [choices[name][0] for name in names])
        self.results[label] = log_of(label, size) if name == "run_tests" else None
        return FunctionCall(id=label, name=name, arguments=json.dumps(choices[name][1]))

    def _check(self, agent, view, label):
        marks = _marks_sent(view)
        assert len(marks) == len(set(marks)), "a message is seen twice"
        outcomes = _outcomes(view)
        assert len(outcomes) == len(set(outcomes)), "an outcome is seen twice"
        check_form(view, has_follow_ups=agent != "lead")
        self.shown[label] = marks, outcomes
        self.was_late |= any("before your answer was passed on" in item.text for item in view)
        results = [item for item in view if isinstance(item, Result)]
        assert all(len(result.text) <= 4 * _WINDOW // 8 for result in results), "a large result is seen whole"
        # A page is that of the result which was given its id.
        named = {
            id: self.results[one.call]
            for one in results
            for id in re.findall(r"(?:kept|all) as (result-\d+)", one.text)
            if self.results[one.call]
        }
        for result in results:
            if (page := _PAGE.fullmatch(result.text)) and page[1] in named and " as result-" not in page[4]:
                assert page[4] == named[page[1]][int(page[2]) : int(page[3])], "a page is wrong"
                self.pages += 1

    async def close(self):
        pass


class DialogueWorld(World):
    ids = ("a",)
    last_boundary = 220
    causes = ("is down", "timed out", "reached its limit", "Not run")
    """For which a worker may fail."""

    def __init__(self, seed, path):
        dice = random.Random(f"dialogue {seed}")
        faults = {dice.randint(1, self.last_boundary): dice.choice(FAULTS) for _ in range(dice.randint(1, 5))}
        super().__init__(seed, path, noise=dice.choice([0, 0.005, 0.02]), faults=faults)
        self.model = TalkativeModel(self)
        self.told, self.refused = set(), set()
        self.commits, self.strikes = 0, []
        """For each fault, how many messages staff had sent by then."""

    def _team(self):
        return _team(self.seed % 2 == 0, self.seed % 3 > 0)

    def on_commit(self, writes):
        self.commits += 1

    def _strike(self, fault):
        self.strikes.append(len(self.told))
        super()._strike(fault)

    async def _talk(self, chat):
        # After a restart of the program it all begins again, under the same ids.
        for turn in ("one", "two", "three"):
            await chat.post(f"turn-{turn}", id=turn)
            for _ in range(4):
                await self.moment(slow=0.7)
                await self._meddle(chat)
            try:
                await chat.wait(turn)
            except cb.TurnFailed:
                with suppress(cb.Conflict, cb.TurnFailed):  # A note may have begun another turn.
                    await chat.retry()
        while (summary := await chat.summary()).status != "idle" or summary.background:
            await asyncio.sleep(0.4)

    async def _meddle(self, chat):
        if not (running := [one.id for one in await chat.assignments() if one.status == "running"]):
            return
        worker, mark = self.random.choice(running), f"mark-{self.random.getrandbits(48):012x}-0"
        await self.moment(slow=0.3)
        racing = [self._tell(chat, worker, mark)]
        if self.random.random() < 0.25:
            racing.append(chat.cancel(assignment=self.random.choice([worker, worker, None])))
        await asyncio.gather(*self.random.sample(racing, len(racing)))

    async def _tell(self, chat, worker, mark):
        try:
            await chat.tell(worker, mark)
        except cb.Conflict:
            self.refused.add(mark)
        else:
            self.told.add(mark)

    # What must hold

    def _may_fail_with(self, error):
        return error.code in ("limit", "unavailable")

    def check(self):
        assert not self.errors, self.errors
        state = self.states["a"]
        # A job that every one of five faults has hit is given up, as it should be.
        are_fatal = sum("agent" in fault for fault in self.faults.values()) >= FATAL_CRASHES
        fatal = ["crashed or froze"] * are_fatal
        for _, event in self.events("failed"):
            assert self._may_fail_with(event.error) or any(one in event.text for one in fatal), event.error
        causes = (*self.causes, *fatal)
        for _, event in self.events("return"):
            assert event.outcome != "failed" or any(cause in event.text for cause in causes), event.text
        assert all(one.ended_at for one in state.assignments.values()), "an assignment has no return"
        calls, results = ([one.call for _, one in self.events(type)] for type in ("tool_call", "tool_result"))
        assert sorted(calls) == sorted(results) == sorted(set(calls)), "a call has no result, or two"
        self._check_stored()
        self._check_seen()

    def _check_stored(self):
        """A message is stored once if its sender was told so, and not at all if it was refused."""
        stored = Counter(one.text for type in ("assignment", "correction") for _, one in self.events(type))
        assert set(stored.values()) <= {1}, "a message is stored twice"
        taken, refused = set(self.told), set(self.refused)
        outcomes = {one.call: one.outcome for _, one in self.events("tool_result")}
        for _, one in self.events("tool_call"):
            if one.tool == "message_worker" and outcomes[one.call] != "error":
                (taken if outcomes[one.call] == "ok" else refused).add(one.arguments["text"])
        assert taken <= stored.keys(), "a message is lost"
        assert not refused & stored.keys(), "a message that was refused is stored"

    def _check_seen(self):
        """Whenever a worker answers or asks, it sees all that its session was ever sent, in that order."""
        state, self.seen = self.states["a"], Counter()
        sessions, marks, outcomes, open_since = {}, defaultdict(list), defaultdict(list), defaultdict(set)
        for event in state.events:
            if event.type == "assignment":
                follows = state.assignments[event.envelope].follows
                session = sessions[event.envelope] = sessions.get(follows, event.envelope)
                marks[session].append(event.text)
                self.seen["follow-up"] |= bool(follows)
                self.seen["answered question"] |= (
                    bool(follows) and state.assignments[follows].status == "asked"
                )
            elif event.type == "correction" and event.envelope.endswith(".outcome"):
                outcomes[sessions[event.assignment]].append(event.envelope.removesuffix(".outcome"))
                self.seen["nested outcome"] = 1
            elif event.type == "correction":
                marks[sessions[event.assignment]].append(event.text)
                self.seen["tell" if event.sender == "user" else "correction"] = 1
            elif event.type == "retry" and event.assignment and len(marks[sessions[event.assignment]]) > 1:
                open_since[sessions[event.assignment]].add("message across a retry")
            elif event.type == "return":
                session = sessions[event.assignment]
                if event.outcome == "cancelled" and "yet to read" in event.text:
                    open_since[session].add("message across a cancel")
                elif event.outcome in ("done", "asked"):
                    seen, seen_outcomes = self.model.shown[_ANSWER.search(event.text)[1]]
                    assert seen == marks[session], f"{event.handle} saw {seen} of {marks[session]}"
                    known = {*seen_outcomes, *self.model.summarised}
                    assert known.issuperset(outcomes[session]), "an outcome is lost"
                    self.seen.update(open_since.pop(session, ()))

    def tally(self):
        """How much happened, and a 1 for each of the `FEATURES` that took part."""
        took_part = {
            **self.seen,
            "clearing": any(one.outcome == "cleared" for _, one in self.events("compaction")),
            "message across a kill": any(self.strikes),
            "message during the last answer": self.model.was_late,
            "page of a large result": self.model.pages,
        }
        return Counter(filter(took_part.get, FEATURES), commits=self.commits, faults=len(self.strikes))
