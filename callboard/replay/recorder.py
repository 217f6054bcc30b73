"""Making a `Recording` of a conversation's records."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from callboard.actors import prompts
from callboard.actors.session import changes as c
from callboard.actors.session.exchanges import CallState
from callboard.actors.tools.arguments import arguments_of
from callboard.journal import records as r
from callboard.messages.envelopes import ResolutionBody, ReturnBody, VerdictBody
from callboard.messages.events import Event
from callboard.messages.quotas import is_out_of_funds
from callboard.messages.steps import Answered, Asked, Deferred, Progress, Scheduled
from callboard.messages.transcript import Entry
from callboard.messages.usage import Usage
from callboard.messages.values import Data
from callboard.messages.waits import Approval, Awaited
from callboard.replay.cues import OUTAGE_CODES, CueRecorder, names_of
from callboard.replay.reads import ReadRecorder
from callboard.replay.recording import (
    RecordedAnswer,
    RecordedInput,
    RecordedResult,
    RecordedTurn,
    RecordedWork,
    Recording,
    TraceStep,
)
from callboard.replay.response_ends import ResponseEnds
from callboard.runtime.reading.stored_sessions import StoredSessions
from callboard.supervisor.routing.job_tree import JobState


def answer_to(awaited: Awaited, asker: str | None) -> RecordedAnswer:
    """With no outcome yet."""
    return RecordedAnswer(
        to="approval" if isinstance(awaited, Approval) else "pending",
        name=awaited.tool or awaited.agent,
        arguments=awaited.arguments if awaited.tool else None,
        asker=asker,
    )


def result_of(call: CallState, asker: str | None) -> RecordedResult:
    """With nothing in it yet."""
    arguments = arguments_of(call.arguments)
    return RecordedResult(tool=call.call.name, arguments=arguments, outcome="ok", text="", asker=asker)


class _Recorder:
    def __init__(self, conversation: str) -> None:
        self._stored = StoredSessions(conversation)
        self._state = self._stored.state
        self._history: tuple[Entry, ...] = ()
        self._turns: dict[str, RecordedTurn] = {}
        """By id. A retry's id leads to the turn that it goes on from."""
        self._taken: list[RecordedTurn] = []
        self._data: Data = {}
        self._writes: dict[str, r.DataSet] = {}
        self._answers: dict[str, RecordedAnswer] = {}
        self._running: dict[str, CallState] = {}
        self._cut_calls: set[str] = set()
        """What these are answered later is no tool's result, unless they are started again."""
        self._memo: dict[str, str] = {}
        """It is noted just before the result or the opening that wrote it."""
        self._calls_in_control = 0
        self._cues = CueRecorder(self._state)
        self._responses = ResponseEnds()
        self._reads = ReadRecorder()

    def recording(self, records: Iterable[r.Record]) -> Recording:
        for record in self._stored.records(records):
            self._cues.take(record)
            self._responses.take(record)
            self._take(record)
        self._trace()
        self._name_works()
        state = self._state
        names = names_of(state.assignments.values())
        self._name_askers(names)
        self._keep_unreported()
        return Recording(
            format=1,
            conversation=state.id,
            owner=state.owner,
            tenant=state.tenant,
            history=self._history,
            turns=self._taken,
            cues=self._cues.cues(),
            reads=self._reads.reads(names),
            contents=self._reads.contents,
        )

    def _turn(self, id: str) -> RecordedTurn:
        return self._turns.get(id) or self._turns.setdefault(id, RecordedTurn(id=id))

    def _take(self, record: r.Record) -> None:
        state = self._state
        match record:
            case r.Stored(imported=True):
                self._history = record.entries
            case r.DataSet(call=str(call)):
                self._writes[call] = record
            case r.DataSet():
                self._data |= record.data
            case r.Began():
                queued, turn = state.queue[0], self._turn(state.queue[0].turn)
                turn.input = None if queued.turn in state.assignments else _input(queued)
                turn.data, self._data, self._calls_in_control = self._data, {}, 0
                self._taken.append(turn)
            case r.Reopened():
                self._turns[record.turn] = self._taken[-1]
                self._taken[-1].retries += 1
                self._taken[-1].status = "cut_short"
            case r.Joined():
                self._join(next(queued for queued in state.queue if queued.turn == record.turn))
            case r.Saved():
                self._step(record)
            case r.Posted() if isinstance(body := record.envelope.body, VerdictBody):
                answer = self._answer(body.approval)
                answer.outcome, answer.text, answer.edited = body.outcome, body.reason, body.arguments
                answer.by = body.by
            case r.Posted() if isinstance(body := record.envelope.body, ResolutionBody):
                answer = self._answer(body.pending)
                answer.outcome, answer.text, answer.handoff = body.outcome, body.text, body.handoff
                answer.by, answer.exact = body.by, body.exact
            case r.Posted() if isinstance(record.envelope.body, ReturnBody):
                if worker := state.job(record.job or ""):
                    self._cut(worker)
            case r.AttemptEnded():
                self._cut(state.open_job(record.job))
            case r.Ended():
                turn, problem = self._turn(state.current.id), record.problem
                turn.agent, turn.output, turn.code = (
                    state.control or "",
                    record.output,
                    problem.code if problem else None,
                )
                turn.text = problem.message if problem else record.text
                is_outage = turn.code in OUTAGE_CODES or is_out_of_funds(turn.code, turn.text)
                if record.status != "cancelled" and not is_outage:
                    turn.status = record.status
            case r.Forked():  # It goes on where its source may have closed.
                for result in (result for turn in self._taken for result in turn.results):
                    result.close = False

    def _join(self, queued: r.Queued) -> None:
        tree = self._state.current
        people = [id for id, (one, job) in tree.waits.items() if not one.tool and job == tree.root.id]
        joined = _input(queued)
        if people:
            self._answer(people[0]).messages.append(joined)
        else:
            joined.after_calls = self._calls_in_control
            self._turn(tree.id).steering.append(joined)

    def _answer(self, id: str) -> RecordedAnswer:
        if id not in self._answers:  # A background call's approval, which comes in its assignment.
            tree = next(tree for tree in self._state.trees if id in tree.waits)
            self._ask(self._turn(tree.id), *tree.waits[id])
        return self._answers[id]

    def _ask(self, turn: RecordedTurn, awaited: Awaited, job: str) -> None:
        self._answers[awaited.id] = answer_to(awaited, job)
        turn.answers.append(self._answers[awaited.id])

    def _turn_of(self, job: JobState) -> RecordedTurn:
        tree = self._state.tree_of(job)
        return self._turn(tree.started_in or "") if tree.root.internal else self._turn(tree.id)

    def _cut(self, worker: JobState) -> None:
        """Its attempt ends, and with it the waits and calls that it has open."""
        for id, (_, asker) in self._state.tree_of(worker).waits.items():
            if asker == worker.id:
                self._answer(id)  # So that a replay leaves it unanswered.
        for ref in worker.calls:
            if call := self._running.pop(ref, None):
                result = result_of(call, worker.id)
                result.outcome, result.text, result.was_cut = (
                    "unknown",
                    prompts.unknown("it was cancelled"),
                    True,
                )
                self._turn_of(worker).results.append(result)
                self._cut_calls.add(ref)

    def _step(self, step: r.Saved) -> None:
        job, progress, is_outage = self._state.open_job(step.job), step.progress, False
        turn = self._turn_of(job)
        for session, change in self._stored.changes(step):
            self._cues.change(job, change)
            self._responses.change(change)
            self._reads.change(self._cues.member(job), job, session, change)
            if isinstance(change, c.Prompted):
                is_outage = change.error in OUTAGE_CODES
            elif isinstance(change, c.Marked) and change.key.startswith("now "):
                turn.times.append(float(change.value))
            elif isinstance(change, c.Noted):
                self._memo = change.memo
            elif isinstance(change, c.Opened):
                turn.openings.setdefault(job.agent, []).append(change.text)
                turn.opening_memos.setdefault(job.agent, []).append(self._memo)
                self._memo = {}
            elif isinstance(change, c.Resolved | c.Staged) and session.exchange:
                self._call_changed(job, session.exchange.find(change.ref), change, progress)
                self._memo = {}
        self._cues.step(job, step)
        for report in progress.reports:
            if isinstance(report, Asked | Deferred):
                self._ask(turn, report.approval if isinstance(report, Asked) else report.pending, job.id)
        if progress.usage and not is_outage:
            turn.usage += progress.usage
            if progress.usage.model_calls:
                turn.calls[job.agent] = turn.calls.get(job.agent, 0) + 1
                self._calls_in_control += not job.assignment

    def _call_changed(
        self, job: JobState, call: CallState | None, change: c.Resolved | c.Staged, step: Progress
    ) -> None:
        if not call:
            return
        if isinstance(change, c.Staged) and change.stage == "started":
            self._running[call.ref] = call
            self._cut_calls.discard(call.ref)
        elif result := self._result(job, call, change, step):
            self._running.pop(call.ref, None)
            self._turn_of(job).results.append(result)

    def _result(
        self, job: JobState, call: CallState, change: c.Resolved | c.Staged, step: Progress
    ) -> RecordedResult | None:
        """If the change is the end of a tool's function."""
        if not call.key or call.stage in ("deferred", "assigned") or call.ref in self._cut_calls:
            return None
        result = result_of(call, job.id)
        result.handoff, result.memo = change.handoff, self._memo or None
        if isinstance(change, c.Resolved):
            entry = self._state.entries[change.entry] if change.entry else None
            text = entry.text if entry else change.text
            result.text = text.removeprefix(prompts.with_changed_arguments(call.arguments, ""))
            result.outcome, result.form, result.exact = change.outcome, change.form, change.exact
            result.attachments = entry.attachments if entry else ()
        elif change.stage == "deferred":
            waits = (report.pending for report in step.reports if isinstance(report, Deferred))
            result.text = next((pending.reference or "" for pending in waits if pending.call == call.ref), "")
        else:
            return None
        if result.outcome == "ok":
            write = self._writes.get(call.ref, step)  # Formats 1 and 2 have it in the step.
            result.written, result.erased, result.close = write.data or {}, write.erased or (), step.close
            result.notes = _notes_of(call.ref, step)
        return result

    def _trace(self) -> None:
        """Each assignment's steps stand inside it, so the order of parallel workers does not show."""
        lanes: defaultdict[str, list[TraceStep]] = defaultdict(list)
        for event in self._state.events:
            if not (step := self._traced(event)):
                continue
            is_outermost = event.assignment in (None, event.turn) and event.turn not in self._cues.absorbed
            (self._turn(event.turn).steps if is_outermost else lanes[event.assignment or ""]).append(step)
            if event.type == "assignment":
                lanes[event.envelope or ""] = step.steps
            self._responses.traced(event, step)
        self._responses.mark()

    def _traced(self, event: Event) -> TraceStep | None:
        agent, assignments = event.agent, self._state.assignments
        match event.type:
            case "tool_call":
                return TraceStep(
                    kind="tool_call", agent=agent, name=event.tool or "", arguments=event.arguments
                )
            case "approval" if (approval := event.approval) and not approval.reason:
                return TraceStep(
                    kind="approval", agent=agent, name=approval.tool, arguments=approval.arguments
                )
            case "handoff" | "assignment" if not event.tool:
                return TraceStep(kind=event.type, agent=agent, name=event.target or "", text=event.text)
            case "return" if not assignments[event.assignment or ""].tool:
                return TraceStep(kind="return", agent=agent, name=event.outcome or "", text=event.text)
        return None

    def _name_works(self) -> None:
        counts: Counter[tuple[str, str, str | None]] = Counter()
        for one in self._state.assignments.values():
            if one.background:
                kind = (one.assigner, one.worker, one.tool)
                self._turn(one.id).work = RecordedWork(
                    assigner=one.assigner,
                    worker=one.worker,
                    tool=one.tool,
                    nth=counts[kind],
                    was_cancelled=one.status == "cancelled",
                    reached=self._cues.reached.get(one.id, 0),
                    alarms=self._cues.alarms_before.get(one.id),
                )
                counts[kind] += 1

    def _name_askers(self, names: dict[str, str]) -> None:
        for turn in (turn for id, turn in self._turns.items() if id == turn.id):
            for one in turn.results + turn.answers:
                one.asker = names.get(one.asker or "")

    def _keep_unreported(self) -> None:
        """A supervised worker that began no turn has still been met by its assigner, so it is played."""
        taken = {turn.id for turn in self._taken}
        for one in self._state.assignments.values():
            if one.background and one.handle and one.id not in taken:
                work, last = self._turn(one.id), self._taken[-1]
                last.results += work.results
                last.answers += work.answers
                for agent, notes in work.openings.items():
                    last.openings.setdefault(agent, []).extend(notes)
                    last.opening_memos.setdefault(agent, []).extend(work.opening_memos[agent])
                last.usage += work.usage if one.id in self._cues.absorbed else Usage()


def _notes_of(call: str, step: Progress) -> tuple[Scheduled, ...]:
    """They follow the report of the call's end."""
    notes, ended = [], None
    for report in step.reports:
        if isinstance(report, Answered | Deferred):
            ended = report.call if isinstance(report, Answered) else report.pending.call
        elif isinstance(report, Scheduled) and ended == call:
            notes.append(report)
    return tuple(notes)


def _input(queued: r.Queued) -> RecordedInput:
    return RecordedInput(
        turn=queued.turn,
        entry=queued.entry,
        data=queued.data,
        client_tools=queued.client_tools,
        takeover=queued.takeover,
    )


def record(conversation: str, records: Iterable[r.Record]) -> Recording:
    """Background work that never reported back is left out, unless it was supervised."""
    return _Recorder(conversation).recording(records)
