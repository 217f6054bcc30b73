"""Cues: how far a worker had come whenever it was written to, looked at or stopped.

A member's place counts its model's responses: 2n is after n of them, and 2n + 1 is during the next call.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from callboard.actors.session import changes as c
from callboard.journal import records as r
from callboard.messages.envelopes import USER, AlarmBody, AssignmentBody, CorrectionBody, ReturnBody
from callboard.messages.errors import Problem, TurnFailed
from callboard.messages.events import Assignment
from callboard.messages.quotas import is_out_of_funds
from callboard.messages.steps import Dropped, Queried
from callboard.replay.recording import RecordedCue
from callboard.supervisor.routing import budgets, transfers
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.state import State

OUTAGE_CODES = ("unavailable", "rate_limit", "quota", "auth")
BEFORE_START = -1


def names_of(assignments: Iterable[Assignment]) -> dict[str, str]:
    """By id, names that are the same in each run, in whatever order parallel workers go."""
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for one in assignments:
        stem = f"{names.get(one.parent or '', '')}/{one.assigner}>{one.tool or one.worker}"
        counts[stem] += 1
        names[one.id] = f"{stem}#{counts[stem]}"
    return names


class OpenCues:
    """Those that a replay has yet to give. One may be dropped while they are gone through."""

    def __init__(self, cues: Iterable[RecordedCue]) -> None:
        self._cues = {id(cue): cue for cue in cues}

    def __iter__(self) -> Iterator[RecordedCue]:
        return (cue for key, cue in list(self._cues.items()) if key in self._cues)

    def __len__(self) -> int:
        return len(self._cues)

    @property
    def has_endings(self) -> bool:
        return any(cue.is_ending for cue in self)

    def next_ending(self, member: str) -> RecordedCue | None:
        return next((cue for cue in self if cue.is_ending and cue.member == member), None)

    def take_messages(self, member: str) -> list[RecordedCue]:
        messages = [cue for cue in self if cue.text is not None and cue.member == member]
        for cue in messages:
            self.drop(cue)
        return messages

    def drop(self, cue: RecordedCue) -> None:
        self._cues.pop(id(cue), None)


class CueRecorder:
    def __init__(self, state: State) -> None:
        self._state = state
        self._cues: list[RecordedCue] = []
        self._responses: Counter[str] = Counter()
        self._unread: defaultdict[str, list[tuple[RecordedCue, int]]] = defaultdict(list)
        """By assignment: the cue of each correction, and how many responses had come before it."""
        self._cued: dict[str, int | None] = {}
        """By background work: where its newest cue leaves it."""
        self._turn = ""
        self._met_outage: set[str] = set()
        """The jobs whose newest model call did."""
        self._dropped: set[str] = set()
        self._alarms: Counter[str] = Counter()
        self._cancelled: defaultdict[str, list[RecordedCue]] = defaultdict(list)
        """By assigner. If that goes on, these workers did not end with it: staff cancelled them."""
        self.reached: dict[str, int] = {}
        """The place of each supervised worker, and each piece of background work, that was cancelled."""
        self.alarms_before: dict[str, int] = {}
        """How many of its timers had rung by then."""
        self.absorbed: set[str] = set()
        """The work whose outcome went to a worker, and so began no turn."""

    def cues(self) -> list[RecordedCue]:
        names = names_of(self._state.assignments.values())
        for cue in self._cues:
            cue.member = names[cue.member] if cue.is_worker else cue.member
            cue.work = names[cue.work] if cue.work else None
        return self._cues

    def take(self, record: r.Record) -> None:
        """Before it is applied."""
        if isinstance(record, r.Began):
            self._turn = self._state.queue[0].turn
            self._cued[self._turn] = None
        elif isinstance(record, r.Ended) and record.status == "done":
            self._cues += self._ended_with(self._state.current.root, "drop")
        elif isinstance(record, r.AttemptEnded):
            self._failed(self._state.open_job(record.job), record.problem)
        elif isinstance(record, r.Posted) and isinstance(alarm := record.envelope.body, AlarmBody):
            timers = (tree.timers[alarm.call] for tree in self._state.trees if alarm.call in tree.timers)
            self._alarms.update(job for _, job in timers)
        elif isinstance(record, r.Posted) and (job := self._state.job(record.job or "")):
            body = record.envelope.body
            if isinstance(body, CorrectionBody):
                self._corrected(job, record, body)
            elif isinstance(body, AssignmentBody) and body.follows:
                self._look(job, body.follows)
            elif isinstance(body, ReturnBody):
                self._returned(job, body)

    def change(self, job: JobState, change: c.Change) -> None:
        if isinstance(change, c.Responded):
            self._responses[self.member(job)] += 1
        elif isinstance(change, c.Prompted):
            (self._met_outage.add if change.error in OUTAGE_CODES else self._met_outage.discard)(job.id)
        elif isinstance(change, c.Corrected) and self._unread[job.id]:
            cue, before = self._unread[job.id].pop(0)
            place = before + self._responses[job.id]
            if cue.work == job.id:
                cue.until = place
            else:
                cue.at = place

    def step(self, job: JobState, step: r.Saved) -> None:
        """After its changes."""
        self._cues += self._cancelled.pop(job.id, ())
        self._dropped.update(report.call for report in step.progress.reports if isinstance(report, Dropped))
        cancels = {report.cancel for report in step.progress.reports if isinstance(report, Queried)}
        for name, handle in self._state.session(job.session).handles.items() if cancels else ():
            self._look(job, handle.newest, is_last=not cancels.isdisjoint((name, handle.newest)))

    def _returned(self, worker: JobState, back: ReturnBody) -> None:
        if back.outcome == "done":
            self._cues += self._ended_with(worker, "drop")
        elif back.outcome == "failed":
            reason = back.text.removesuffix(transfers.aftermath(self._state, worker, back.outcome))
            self._failed(worker, Problem.of(TurnFailed(reason, code=back.code or "error")))
        elif back.outcome == "cancelled":
            if worker.handle or worker.id == worker.background:
                self.reached[worker.id] = max(self._last_place(worker.id), int(_has_acted(worker)))
                self.alarms_before[worker.id] = self._alarms[worker.id]
            if worker.parent and back.call in self._dropped:
                self._cues += self._ending(worker, stop="drop")
            elif worker.parent:
                self._cancelled[worker.parent] += self._ending(worker, stop="cancel")
            elif worker.id == worker.background:
                self._cues += self._ended_with(worker, "hold")

    def _failed(self, worker: JobState, problem: Problem) -> None:
        """What failed by the team's own doing must fail again by itself."""
        is_outage = worker.id in self._met_outage or is_out_of_funds(problem.code, problem.message)
        if is_outage or budgets.is_out_of_time(self._state.tree_of(worker), worker):
            self._cues += self._ending(worker, failure=problem)
        self._cancelled.pop(worker.id, None)
        self._met_outage.discard(worker.id)

    def _ending(self, worker: JobState, **how: Any) -> list[RecordedCue]:
        """After those of the workers that end with it."""
        below = self._ended_with(worker, "hold")
        is_queued, alarms = self._state.tree_of(worker).is_queued(worker), self._alarms[worker.id]
        at = BEFORE_START if is_queued else 2 * self._responses[worker.id] + 1
        return [*below, RecordedCue(member=worker.id, is_worker=True, at=at, alarms=alarms, **how)]

    def _ended_with(self, assigner: JobState, stop: Literal["hold", "drop"]) -> list[RecordedCue]:
        cues = self._cancelled.pop(assigner.id, ())
        return [cue.model_copy(update={"stop": stop}) if cue.stop == "cancel" else cue for cue in cues]

    def _last_place(self, id: str) -> int:
        """Of a worker that is being cancelled. What it has not read came during its next call."""
        return 2 * self._responses[id] + bool(self._unread[id])

    def member(self, job: JobState) -> str:
        return job.id if job.assignment else self._turn

    def _cue_at(self, job: JobState) -> RecordedCue:
        """During the model call whose response it is acting on."""
        member = self.member(job)
        cue = RecordedCue(member=member, is_worker=bool(job.assignment), at=2 * self._responses[member] - 1)
        self._cues.append(cue)
        return cue

    def _look(self, job: JobState, id: str, *, is_last: bool = False) -> None:
        work = self._state.assignments[id]
        place = None if work.ended_at else self._last_place(id) if is_last else 2 * self._responses[id]
        if work.background and self._cued.get(id, 0) not in (place, None):
            self._move(self._cue_at(job), id, place)

    def _move(self, cue: RecordedCue, id: str, place: int | None) -> None:
        cue.work, cue.until, self._cued[id] = id, place, place
        if place is None:
            has_turn = any(queued.turn == id for queued in self._state.queue)
            cue.turn = id if has_turn else None
            if id in self.reached:
                cue.until, cue.alarms = self.reached[id], self.alarms_before.get(id)
                cue.stop = "cancel" if has_turn or id in self.absorbed else "withdraw"

    def _corrected(self, worker: JobState, posted: r.Posted, body: CorrectionBody) -> None:
        envelope, responses, unread = posted.envelope, self._responses[worker.id], self._unread[worker.id]
        # Unless it turns out to be read sooner, it came during the worker's next call.
        place = 2 * responses + 1
        if envelope.sender == USER or body.is_outcome:
            cue = RecordedCue(member=worker.id, is_worker=True, at=place)
            self._cues.append(cue)
            if body.is_outcome:
                self.absorbed.add(envelope.cause)
                self._move(cue, envelope.cause, None)
            else:
                cue.text, cue.by = body.text, body.by
        elif worker.id == worker.background:
            self._move(cue := self._cue_at(self._state.open_job(envelope.cause)), worker.id, place)
        else:  # In the foreground, it can only have come with the task.
            cue = RecordedCue(member="", at=0)
        unread.append((cue, responses))


def _has_acted(worker: JobState) -> bool:
    """Work that no model drives has no other place than before and after its start."""
    return bool(worker.ran or worker.calls or worker.timers)
