"""What one job works with: its session, its team's declarations, and the step that it is building."""

import asyncio
import logging
from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, Protocol, cast

from callboard.actors.channel import Channel
from callboard.actors.files.kept_reads import KeptReads
from callboard.actors.files.tool_files import CallWorkspaces
from callboard.actors.model_choice import chosen_model
from callboard.actors.replica import ReplicaContext
from callboard.actors.session.changes import CHANGES, Change, Resolved, ResultForm, Stage, Staged
from callboard.actors.session.exchanges import CallState
from callboard.actors.session.session import Session
from callboard.actors.tools.input_request import InputNeeded
from callboard.actors.toolset import Toolset
from callboard.actors.user_code import describe
from callboard.messages import exact_json, large_texts
from callboard.messages.agent_frames import Ack, Job
from callboard.messages.blobs import Held
from callboard.messages.bounds import NO_TOOLS, decode_data
from callboard.messages.entry_store import result_id
from callboard.messages.envelopes import Answer, AssignmentBody, CorrectionBody, Envelope, Outcome
from callboard.messages.errors import Problem, TurnFailed
from callboard.messages.files.client import FileClient
from callboard.messages.files.values import FileWrite, Location
from callboard.messages.requests import R, Request
from callboard.messages.steps import Answered, DataWrite, Fail, Progress, Report, RequestPermit, Step, Then
from callboard.messages.timings import Timed
from callboard.messages.transcript import Attachment, Entry, Omitted
from callboard.messages.usage import Usage
from callboard.messages.values import well_formed
from callboard.team.agent import without_tools
from callboard.team.chart import choose_workspace
from callboard.team.context import Context, ReadOnlyData
from callboard.team.model import Model

log = logging.getLogger("callboard")

LONG_RESULT = 200
"""Characters. From here on a result is stored once, as an entry that the event and the session both name."""

_UNREPORTED = ("assigned", "chosen", "sleeping", "cancelling", "questioned", "asking")
"""The stages of calls that are no tool's, or that the supervisor answers itself."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    outcome: Outcome
    text: str
    ctx: Context | None = None
    """Set on success: what the tool asked for through it is stored with the result."""
    write: DataWrite | None = None
    attachments: tuple[Attachment, ...] = ()
    form: ResultForm | None = None
    exact: str | None = None
    omitted: Omitted | None = None
    files: tuple[FileWrite, ...] = ()
    memo: dict[str, str] | None = None
    needs: InputNeeded | None = None
    """In place of a result."""


class Playback(Protocol):
    """Where a replay steps into an agent's work. Outside a replay, a role has no playback."""

    async def before_job(self, job: "JobContext") -> None: ...

    async def before_step(self, job: "JobContext") -> None:
        """Before a model's agent takes in the corrections that have come."""

    async def before_model_call(self, job: "JobContext") -> None: ...

    async def result(self, job: "JobContext", call: CallState) -> ToolResult:
        """In place of running the tool."""

    def opening(self, job: "JobContext") -> str | None:
        """In place of the toolkits' note at the start of a session, such as an owner's memory."""

    def files(self, job: "JobContext", *args: Any) -> FileClient:
        """In place of the store, for code outside a tool. The arguments are a `FileClient`'s."""

    def now(self, job: "JobContext") -> float | None:
        """In place of a workflow's clock."""


@dataclass(slots=True)
class UnsavedStep:
    changes: list[Change] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    made: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    barred: list[str] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    assignments: list[Envelope] = field(default_factory=list)
    taken: int = 0
    usage: Usage | None = None
    spent: dict[str, Usage] | None = None
    setups: dict[str, bytes] = field(default_factory=dict)
    writes: list[DataWrite] = field(default_factory=list)
    timings: list[Timed] = field(default_factory=list)
    close: bool = False

    @property
    def ms(self) -> tuple[int, int, int] | None:
        if not self.timings:
            return None
        sums = {"waiting": 0.0, "model": 0.0, "tool": 0.0, "first_token": 0.0}
        for kind, _, seconds, _, _ in self.timings:
            sums[kind] += 1_000 * seconds
        return round(sums["waiting"]), round(sums["model"]), round(sums["tool"])


class JobContext:
    def __init__(self, frame: Job, session: Session, channel: Channel, replica: ReplicaContext) -> None:
        self.frame = frame
        self.id, self.conversation, self.assignment = frame.job, frame.conversation, frame.assignment
        body = self.assignment and self.assignment.body
        self.body = body if isinstance(body, AssignmentBody) else None
        self.internal = self.body.internal if self.body else None
        self.background_call = self.body.tool_call if self.body else None
        """Set if making that call is all that the job does."""
        self.timers = frame.timers or 0
        self.attempt = self.id if frame.attempt == 1 else f"{self.id}/{frame.attempt}"
        """To its session, each attempt at an assignment is a job of its own."""
        self.is_new = False
        """Whether it has only now been given its message or task."""
        self.task: str | None = None
        """A new job's task, typed input or note, as the guardrails left it."""
        self.sent_input: tuple[str, str | None] | None = None
        """A typed input as it was sent, and its exact form."""
        self.session = session
        self.channel = channel
        self.replica = replica
        self.role = replica.role
        self.playback: Playback | None = self.role.playback
        self.agent = without_tools(self.role.agent) if NO_TOOLS in frame.data else self.role.agent
        self.unsaved = UnsavedStep()
        self.data = dict(frame.data)
        self.toolset = Toolset()
        self.arrivals: list[Envelope] = []
        """The answers and corrections that came after the job did, and are yet to be taken."""
        self.messages: list[Envelope] = []
        """Likewise, the messages that have joined the turn."""
        self.wakeup = asyncio.Event()
        """Set when one arrives, or a tool ends."""
        self._received = {envelope.id for envelope in frame.inbox}
        self.tool_ms: dict[str, int] = {}
        """For the calls whose tool has ended, until they are answered."""
        self._permit = frame.permit
        self._model = self.role.model
        self.has_quota = bool(frame.has_quota)
        self._is_loaded = False

    async def load_session(self) -> None:
        frame, session = self.frame, self.session
        if frame.log is None:
            await self._add_entries(frame.entries)
        else:
            session.entries.add(await self._whole(frame.entries), frame.splices)
            session.restore(frame.opening, frame.log)
        self._is_loaded = True

    async def _whole(self, entries: Iterable[Entry]) -> list[Entry]:
        whole, blobs = self.replica.blobs.whole, self.session.blobs
        return [await whole(self.conversation, one, blobs) if one.attachments else one for one in entries]

    async def _add_entries(self, entries: Iterable[Entry]) -> None:
        for entry in await self._whole(entries):
            self.session.entries.add(*self.session.entries.shortened([entry]))

    def receive(self, envelopes: Iterable[Envelope]) -> None:
        """After a broken link the whole inbox comes again."""
        for envelope in envelopes:
            if envelope.id not in self._received and isinstance(envelope.body, Answer | CorrectionBody):
                self._received.add(envelope.id)
                self.arrivals.append(envelope)
                self.wakeup.set()

    @property
    def model(self) -> Model:
        assert self._model, "a workflow has no model"
        return self._model

    @property
    def has_effects_at_stake(self) -> bool:
        """Whether stopping now would leave a tool's outcome unknown, or an answer unsaved."""
        calls = self.session.exchange.unanswered if self.session.exchange else ()
        return (
            self.channel.is_saving
            or bool(self.unsaved.reports or self.unsaved.writes)
            or any(call.stage == "started" for call in calls)
            or bool(self.session.remote and self.session.remote.step.stage == "sending")
        )

    def change(self, change: Change) -> None:
        self.session.apply(change)
        self.unsaved.changes.append(change)

    def take_back(self, changes: Iterable[Change] | None = None) -> None:
        """Leave these out of the next step, or else all that it has so far. The job must then end."""
        if changes is None:
            self.unsaved = UnsavedStep()
        for change in changes or ():
            self.unsaved.changes.remove(change)
        self._is_loaded = False  # The session in memory has them, so it is not kept.

    def store(self, entry: Entry) -> str:
        """Have an entry that was made here stored with the next step."""
        if entry.id not in self.session.entries:
            self.session.entries.add(*self.session.entries.shortened([entry]))
            self.unsaved.entries.append(entry)
        return entry.id

    async def ask(self, request: Request[R]) -> R:
        return await self.replica.requests.ask(self.conversation, request)

    async def ask_about(self, files: Location, request: Request[R]) -> R:
        return await self.replica.requests.ask(files.conversation, request, files.owner, files.tenant)

    def workspaces(self, client: Callable[..., FileClient] = FileClient, *, is_tool: bool) -> CallWorkspaces:
        terms = partial(choose_workspace, self.role.workspaces)
        return CallWorkspaces(
            self.frame, terms, self.ask_about, self.session.local_trees, client, is_tool=is_tool
        )

    def _reading_client(self, *args: Any) -> FileClient:
        return self.playback.files(self, *args) if self.playback else KeptReads(self, *args)

    def with_memo(self, ctx: Context) -> dict[str, str]:
        """Lets it be written to, and gives what is."""
        written: dict[str, str] = {}
        ctx.memo = ChainMap(written, self.session.memo)
        return written

    async def shortened(self, entry: Entry) -> Entry:
        """A new entry as it can be stored. User code is given `large_texts.whole` of one."""
        text, omitted = await large_texts.shortened(entry.text, self.ask, self.id)
        return entry.model_copy(update={"text": text, "omitted": omitted}) if omitted else entry

    def keep(self, entry: Entry) -> str:
        """Store an entry that goes into this session's own transcript."""
        self.unsaved.made.append(entry.id)
        return self.store(entry)

    def report(self, report: Report) -> None:
        # What an earlier job left open, the supervisor has already reported.
        if self.session.job == self.attempt:
            self.unsaved.reports.append(report)

    def stage(
        self, call: CallState, stage: Stage, arguments: str | None = None, **details: str | None
    ) -> None:
        self.change(
            Staged.model_validate({"ref": call.ref, "stage": stage, "arguments": arguments, **details})
        )

    def key_for(self, call: CallState) -> str:
        """A call that repeats one whose outcome is unknown has that one's key."""
        session, earlier = self.session, None
        if session.unknown_calls or self.frame.unknown_calls:
            unknown = {
                like: key for like, key in session.detached.items() if key in (self.frame.unknown_calls or ())
            }
            earlier = next(filter(None, map((unknown | session.unknown_calls).get, call.signatures)), None)
        own = self.background_call.key if self.background_call else call.ref
        return call.key or (None if call.is_edited_repeat else call.first_ref) or earlier or own

    def answer(
        self,
        call: CallState,
        outcome: Outcome,
        text: str,
        note: str | None = None,
        handoff: str | None = None,
        attachments: tuple[Attachment, ...] = (),
        omitted: Omitted | None = None,
        **details: Any,
    ) -> None:
        text, entry = well_formed(text), None
        if len(text) >= LONG_RESULT or attachments:
            result = Entry(
                id=result_id(call.ref),
                role="note",
                author=self.agent.name,
                text=text,
                attachments=attachments,
                omitted=omitted,
            )
            text, entry = "", self.store(result)
            self.unsaved.results.append(entry)
        if call.stage not in _UNREPORTED:
            ms = self.tool_ms.pop(call.ref, None)
            self.report(Answered(call=call.ref, outcome=outcome, text=text, entry=entry, ms=ms))
        self.change(
            Resolved(
                ref=call.ref, outcome=outcome, text=text, entry=entry, note=note, handoff=handoff, **details
            )
        )

    def context(self, key: str = "") -> Context:
        return Context(
            conversation_id=self.conversation,
            owner=self.frame.owner,
            tenant=self.frame.tenant,
            turn=self.frame.turn,
            agent=self.agent.name,
            assignment=self.assignment.id if self.assignment and not self.internal else None,
            key=key,
            transcript=tuple(self.session.transcript),
            input=exact_json.loads(self.session.input) if self.session.input else None,
            data=ReadOnlyData(decode_data(self.data)),
            resources=self.replica.resources,
            memo=cast("dict[str, str]", MappingProxyType(self.session.memo)),
            _workspaces=self.workspaces(self._reading_client, is_tool=False),
            _targets=() if self.assignment else [edge.target for edge in self.agent.handoffs],
            _timers=self.timers,
            _unprompted=self.frame.unprompted or 0,
        )

    async def refresh_toolset(self) -> None:
        """With the model, if a function chooses it."""
        if choose := self.role.choose_model:
            self._model = await chosen_model(choose, self.context(), needs_price=bool(self.frame.needs_price))
        await self.toolset.refresh(self)

    async def obtain_permit(self, *, between_steps: bool = False) -> None:
        """Before a model call. If the turn's budget is spent, the supervisor stops the job here.

        So it does if it has ended the job while the link was down.
        """
        if not self._permit or self.channel.may_have_missed_stop:
            ack = await self.save(RequestPermit(between_steps=between_steps or None))
            self._permit = True
            if ack.messages:
                await self._add_entries(ack.entries or ())
                self.messages += ack.messages

    def spend(self, usage: Usage, by_model: dict[str, Usage]) -> None:
        self.unsaved.usage, self.unsaved.spent, self._permit = usage, by_model, False

    async def save(self, then: RequestPermit | None = None) -> Ack:
        acknowledged = self.channel.save(await self._step(then))
        self.session.length, self.unsaved = self.session.length + 1, UnsavedStep()
        self.data = dict((ack := await acknowledged).data or {})
        self.has_quota |= bool(ack.has_quota)  # A `HasQuota` may have come right behind it.
        return ack

    async def finish(self, then: Then) -> bool:
        """Send the job's last step. Says whether the session is as the journal will have it."""
        try:
            self.channel.finish(await self._step(then))
        except Exception as error:
            log.exception("A step of agent %r cannot be stored", self.agent.name)
            failure = TurnFailed(f"A step of agent {self.agent.name!r} cannot be stored: {describe(error)}")
            self.unsaved = UnsavedStep(usage=self.unsaved.usage, spent=self.unsaved.spent)
            self.channel.finish(await self._step(Fail(problem=Problem.of(failure))))
            return False
        self.session.length, self.unsaved = self.session.length + 1, UnsavedStep()
        return self._is_loaded

    async def _by_reference(self, entry: Entry) -> Entry:
        held: Held = {}
        entry = await self.replica.blobs.by_reference(entry, held)
        for reference in held.keys() - self.session.blobs.keys():
            await self.replica.blobs.upload(self.conversation, held[reference], self.id)
            self.session.blobs[reference] = held[reference]
        return entry

    async def _step(self, then: Then | None) -> Step:
        unsaved, run = self.unsaved, self.session.run or self.session.remote
        has_open_run = bool(run and run.is_open) if run or self._is_loaded else self.frame.has_open_run
        progress = Progress(
            log=CHANGES.pack(unsaved.changes),
            taken=unsaved.taken,
            made=tuple(unsaved.made),
            barred=tuple(unsaved.barred) or None,
            results=tuple(unsaved.results) or None,
            position=self.session.position,
            reports=tuple(unsaved.reports),
            usage=unsaved.usage,
            ms=unsaved.ms,
            has_open_run=has_open_run or None,
            close=unsaved.close,
        )
        return Step(
            **self.channel.about,
            index=self.session.length,
            progress=progress,
            entries=tuple(
                [await self._by_reference(one) if one.attachments else one for one in unsaved.entries]
            ),
            assignments=tuple(unsaved.assignments),
            writes=tuple(unsaved.writes) or None,
            then=then,
            spent=unsaved.spent,
            timings=tuple(unsaved.timings) or None,
            setups=unsaved.setups or None,
        )
