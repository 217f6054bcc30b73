"""A dialogue whose worker, and the target of a handoff, is an A2A agent that outlives every fault.

It stands in for the SDK's client and all beyond it. It takes even a repeated message for a new one,
except an answer that a gateway has delayed: a retry can cross that on the way, which no client can prevent.
"""

import asyncio
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from math import inf

import httpx2
from a2a import types as a2a
from a2a.client.errors import A2AClientError
from a2a.utils import errors
from simulated_dialogue import DialogueWorld

import callboard as cb
from callboard.actors.a2a.client import A2AClient
from callboard.actors.drivers import remote
from callboard.actors.session import changes as c

FEATURES = {
    "remote answer to a question",
    "remote cancel",
    "remote correction",
    "remote handoff",
    "remote outcome unknown",
    "remote task followed again",
}
_MARK = re.compile(r"mark-\w{12}-\d|turn-\w+")
_LABEL = re.compile(r"(?:says|wonders|is down) (\w{12})")
_WORKING, _ASKED = a2a.TaskState.TASK_STATE_WORKING, a2a.TaskState.TASK_STATE_INPUT_REQUIRED
_DONE, _FAILED = a2a.TaskState.TASK_STATE_COMPLETED, a2a.TaskState.TASK_STATE_FAILED
_CANCELLED = a2a.TaskState.TASK_STATE_CANCELED
_CLOSED = -1
"""An arrival's state, if only the end of the conversation has cancelled it."""
_AFTER_A_DOUBT = ("It has not asked", "gone on from an earlier answer")
_WORDS = {_DONE: "says", _ASKED: "wonders", _FAILED: "is down"}


@cache
def _team(is_background):
    coder = cb.Worker("coder", background=is_background, supervise=True, retries=1, timeout=4)
    return cb.Team(
        cb.Agent("lead", workers=[coder], handoffs=["coder"]),
        cb.Remote("coder", "https://coder.invalid", replicas=2),
        model="simulated",
    )


@dataclass(eq=False)
class Arrival:
    """A message that has reached the agent, and what came of it."""

    id: str
    marks: list
    task: a2a.Task
    at: float
    state: int = _WORKING
    label: str | None = None
    is_named: bool = False
    """Whether the journal has its task's id, and does not leave its arrival in doubt."""
    is_followed: bool = False

    @property
    def is_answer(self):
        return self.task.history[0].message_id != self.id


class AgentElsewhere:
    def __init__(self, world):
        self.world, self.arrivals, self.tasks = world, [], {}
        self.followers, self.turned_away = defaultdict(set), []
        self.delayed = {}
        """By task: an answer that a gateway has given up on, and has yet to deliver."""
        self.delivered, self.looked_at = set(), {}

    def _label(self):
        return f"{self.world.random.getrandbits(48):012x}"

    async def _travel(self, error=None):
        await self.world.moment(boundary=True, slow=0.15)
        if error and self.world.random.random() < 0.04:
            raise A2AClientError("The network failed.") from error("")

    async def _reply(self, task, error=None):
        copy = a2a.Task()
        copy.CopyFrom(task)
        await self._travel(error)
        return copy

    async def send_message(self, request):
        message, dice = request.message, self.world.random
        await self._travel(httpx2.ConnectError)
        if message.task_id in self.delayed:
            self._deliver(message.task_id)  # It wins by a hair.
        elif message.task_id and dice.random() < 0.5:
            self.delayed[message.task_id] = message
            self.world.later(dice.choice([0.01, 0.03, 0.3, 3]), lambda: self._deliver(message.task_id))
            raise A2AClientError("The gateway gave up.") from httpx2.ReadError("")
        yield a2a.StreamResponse(task=await self._reply(self._receive(message), httpx2.ReadError))

    def _deliver(self, task):
        if message := self.delayed.pop(task, None):
            with suppress(errors.UnsupportedOperationError):
                self._receive(message)
                self.delivered.add(message.message_id)

    def _receive(self, message):
        is_new = message.message_id not in self.delivered
        if not message.task_id:
            task = a2a.Task(id=f"task-{self._label()}", context_id=message.context_id or self._label())
            self._take(message, self.tasks.setdefault(task.id, task))
        elif (task := self.tasks[message.task_id]).status.state == _ASKED and is_new:
            self._take(message, task)
        else:
            if task.status.state != _CANCELLED:
                self.turned_away.append(self._arrival(message, task))
            raise errors.UnsupportedOperationError("It has not asked")
        return task

    def _arrival(self, message, task):
        return Arrival(message.message_id, _MARK.findall(message.parts[0].text), task, self.world.now())

    def _take(self, message, task):
        dice = self.world.random
        task.history.append(message)
        task.status.CopyFrom(a2a.TaskStatus(state=_WORKING))
        self.arrivals.append(arrival := self._arrival(message, task))
        # Only a cancel ends a worker's longest, and only a worker has a timeout.
        seconds = dice.choice([0, 0.05, 0.3, 1, 2, 2 if "turn-" in message.parts[0].text else 9_999])
        (state,) = dice.choices([_DONE, _ASKED, _FAILED], [5, 3, 1])
        self.world.later(seconds, lambda: self._end(arrival, state))

    def _end(self, arrival, state):
        if arrival.state == _WORKING:
            arrival.state, arrival.label = state, self._label()
            words = a2a.Message(parts=[a2a.Part(text=f"{_WORDS[state]} {arrival.label}")])
            arrival.task.status.CopyFrom(a2a.TaskStatus(state=state, message=words))

    async def get_task(self, request):
        await self._travel(httpx2.ConnectError)
        self.looked_at[request.id] = self.world.now()
        return await self._reply(self.tasks[request.id])

    async def subscribe(self, request, context):
        task = self.tasks[request.id]
        yield a2a.StreamResponse(task=await self._reply(task, httpx2.ReadError))
        while task.status.state == _WORKING:
            await asyncio.sleep(0.2)

    async def cancel_task(self, request):
        await self._travel()
        if (task := self.tasks[request.id]).status.state not in (_WORKING, _ASKED):
            raise errors.TaskNotCancelableError
        task.status.CopyFrom(a2a.TaskStatus(state=_CANCELLED))
        for arrival in self.arrivals:
            if arrival.task is task and arrival.state == _WORKING:
                arrival.state = _CLOSED if self.world.is_closing else _CANCELLED
        await self._travel()


class Client(A2AClient):
    def __init__(self, member, agent):
        self._remote, self._agent = member, agent

    async def connect(self):
        return self._agent, self._agent if self._agent.world.seed % 3 else None

    async def follow(self, task, *args):
        self._agent.followers[task].add(self)
        for one in self._agent.arrivals:
            one.is_followed |= one.task.id == task
        return await super().follow(task, *args)

    async def close(self):
        pass


class RemoteWorld(DialogueWorld):
    last_boundary = 150
    causes = (*DialogueWorld.causes, "outcome is unknown", "did not get the message", *_AFTER_A_DOUBT)

    def __init__(self, seed, path):
        super().__init__(seed, path)
        self.agent, self.seen, self.is_closing = AgentElsewhere(self), set(), False

    def _team(self):
        return _team(self.seed % 2 == 0)

    def _patch(self, patch):
        super()._patch(patch)
        patch.setattr(remote, "A2AClient", lambda member: Client(member, self.agent))

    async def _talk(self, chat):
        async def retry_twice(retry=chat.retry):
            """The first can lose to the answer that it repeats."""
            with suppress(cb.TurnFailed):
                return await retry()
            return await retry()

        chat.retry = retry_twice
        if not self.is_closing:
            await super()._talk(chat)
        self.is_closing = True
        await chat.close()
        while (await chat.summary()).background:
            await asyncio.sleep(0.4)

    # What must hold

    def _may_fail_with(self, error):
        causes = ("outcome is unknown", *_AFTER_A_DOUBT)
        return super()._may_fail_with(error) or any(one in error.message for one in causes)

    def _check_seen(self):
        state = self.states["a"]
        sessions, events = {None: None}, defaultdict(list)
        for event in state.events:
            if event.type == "assignment":
                sessions[event.envelope] = sessions.get(event.follows or "", event.envelope)
            events[sessions[event.envelope if event.type == "assignment" else event.assignment]].append(event)
        said = Counter(_LABEL.findall(" ".join(one.text for _, one in self.events("message"))))
        assert set(said.values()) <= {1}, "an answer or a question came twice"
        log = [one for own in state.sessions.values() for part in own.log for one in c.CHANGES.unpack(part)]
        steps = [one for one in log if isinstance(one, c.RemoteStep)]
        doubted, taken = ({one.message for one in steps if one.stage == at} for at in ("doubted", "working"))
        # An answer that another has beaten stays in doubt, and may yet reach the task's next question.
        taken -= {one.id for one in self.agent.arrivals if self._came_after_the_last_look(one)}
        for one in (unclaimed := self.agent.arrivals):
            one.is_named = one.task.id in {step.task for step in steps} and one.id not in doubted - taken
        for own in events.values():
            stored_at = {one.text: one.at for one in own if one.type in ("input", "assignment", "correction")}
            arrivals = [one for one in unclaimed if stored_at.keys() >= set(one.marks)]
            unclaimed = [one for one in unclaimed if one not in arrivals]
            self._check_sent_once(arrivals, stored_at)
            self._check_turned_away(stored_at, doubted)
            self._check_followed(arrivals, own, stored_at)
            self._check_answers(arrivals, own)
        assert doubted or not any(one.is_overtaken for one in steps), "a message was given up for no reason"
        assert not unclaimed, "a message was sent that is not in the journal"

    def _came_after_the_last_look(self, arrival):
        return arrival.id in self.agent.delivered and arrival.at > self.agent.looked_at.get(
            arrival.task.id, inf
        )

    def _is_retried(self, arrival, stored_at):
        retries = (event.at for _, event in self.events("retry") if not event.assignment)
        return any(stored_at[arrival.marks[-1]] <= at <= arrival.at for at in retries)

    def _check_turned_away(self, stored_at, doubted):
        """Two answers meet at one question only if the first was in doubt, and someone asked for another."""
        for one in (one for one in self.agent.turned_away if stored_at.keys() >= set(one.marks)):
            taken = {message.message_id for message in one.task.history[1:]}
            is_asked = one.id not in taken or self._is_retried(one, stored_at)
            assert is_asked and doubted & {one.id, *taken}, "a question was answered twice"

    def _check_sent_once(self, arrivals, stored_at):
        """Again only after its task has failed, or under the same id when the user retries."""
        last = {}
        for one in arrivals:
            assert len(one.marks) == len(set(one.marks)), "a message was sent twice"
            for before in (last[mark] for mark in one.marks if mark in last):
                is_asked = before.id == one.id and self._is_retried(one, stored_at)
                # A frozen process's copy may arrive after its repeat, whose task is the one that counts.
                named = (copy for copy in arrivals if copy.id == before.id != one.id and copy.is_named)
                has_failed = any(copy.state == _FAILED for copy in (before, *named))
                assert has_failed or is_asked, f"a message was sent twice: {one.marks}"
                is_moved = before.is_answer and before.task is not one.task
                assert before.state == _FAILED or not is_moved, f"an answer began another task: {one.marks}"
            last |= dict.fromkeys(one.marks, one)

    def _check_followed(self, arrivals, events, stored_at):
        """A task that the journal names is followed or cancelled. Of any other, someone is told."""
        texts = [(one.at, one.error.message if one.error else one.text or "") for one in events]
        warnings = [(one.at, one.text) for _, one in self.events("warning")]
        for one in arrivals:
            since = stored_at[one.marks[-1]]
            is_doubted = any(
                at >= since and re.search("outcome is unknown|not named its task", text)
                for at, text in (*texts, *warnings)
            )
            is_cut = any(event.at >= since and _cuts_short(event) for event in events)
            if not one.is_named:
                assert is_doubted or one.state == _CANCELLED, f"nobody was told of a task: {one.marks}"
                self.seen.add("remote outcome unknown")
            else:
                is_heard = one.label and any(one.label in text for _, text in texts)
                assert is_heard or is_cut, f"a task was not followed: {one.marks}"
            if one.is_named or one.is_followed:
                assert one.state not in (_WORKING, _CLOSED), f"a cancel was not passed on: {one.marks}"
            assert not one.is_answer or one.state != _WORKING, f"a task outlived its session: {one.marks}"
            took_part = {
                "remote answer to a question": one.is_answer,
                "remote cancel": one.state == _CANCELLED,
                "remote handoff": one.marks[0].startswith("turn"),
                "remote task followed again": len(self.agent.followers[one.task.id]) > 1 and not is_cut,
            }
            self.seen.update(filter(took_part.get, took_part))

    def _check_answers(self, arrivals, events):
        """When a worker returns, the agent has been sent all that was not given up, in that order."""
        sent, owed = [], set()
        for event in events:
            if event.type in ("assignment", "correction"):
                sent.append(event.text)
                owed.add(event.text)
            elif event.type == "return" and event.outcome in ("done", "asked"):
                labels = [one.label for one in arrivals]
                until = labels.index(_LABEL.search(event.text)[1]) + 1
                got = list(
                    dict.fromkeys(mark for one in arrivals[:until] if one.is_named for mark in one.marks)
                )
                assert got == [mark for mark in sent if mark in owed or mark in got], (
                    f"it got {got} of {sent}"
                )
                if any(one.type == "correction" and one.text in got for one in events):
                    self.seen.add("remote correction")
            elif event.type == "return":
                owed.clear()

    def tally(self):
        return Counter(self.seen, commits=self.commits, faults=len(self.strikes))


def _cuts_short(event):
    outcome = event.reply.status if event.reply else event.outcome
    text = event.error.message if event.error else event.text or ""
    return outcome == "cancelled" or "timed out" in text or "crashed or froze" in text
