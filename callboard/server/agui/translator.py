"""Callboard's events as AG-UI's.

A turn is replayed from its start on every run. Ids depend only on the events, so whatever the client
already holds is recognised and left out.
"""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Self

from ag_ui import core
from ag_ui.encoder import EventEncoder
from pydantic import BaseModel, Field
from pydantic_core import to_json

from callboard.messages.events import Event, Reply
from callboard.messages.waits import Approval
from callboard.server.agui.thread import PROGRESS_SUFFIX
from callboard.server.client_tools import calls_for_client
from callboard.server.context import notice_for
from callboard.server.requester import Requester

Frames = Iterator[bytes]

_ENCODER = EventEncoder()


def encode(event: core.BaseEvent) -> bytes:
    return _ENCODER.encode(event).encode()


class Translator:
    def __init__(self, requester: Requester, run: core.RunAgentInput, past: int) -> None:
        """Events with a `seq` up to `past` were stored before this run began."""
        self._requester = requester
        self._run = run
        self._past = past
        self._held: dict[str, core.Message] = {message.id: message for message in run.messages}
        self._counts: Counter[tuple[str, str | None]] = Counter()
        # By assignment: an unfinished message, and its content frame on either side of the delta.
        self._drafts: dict[str | None, tuple[core.AssistantMessage, list[str], bytes, bytes]] = {}
        self._assignments: dict[str, Event] = {}
        self._caught_up: set[int | None] = set()
        self._answered = {one.tool_call_id for one in run.messages if isinstance(one, core.ToolMessage)}
        self._open: dict[str, None] = {}
        self._askers: dict[str, str | None] = {}

    def catch_up(self, event: Event) -> Frames:
        if event.seq not in self._caught_up:
            self._caught_up.add(event.seq)
            if event.type == "message":  # Stored events have no deltas.
                yield from self.take(event.model_copy(update={"type": "text", "delta": event.text}))
            yield from self.take(event)

    def take(self, stored: Event) -> Frames:
        if not (event := self._requester.view(stored)):
            return
        is_news = (event.seq or 0) > self._past
        match event.type:
            case "text":
                yield from self._text(event, self._message_id(event))
            case "message":
                yield from self._complete(self._message_id(event), event.text or "")
                self._counts[event.turn, event.assignment] += 1
                yield from self._end_text(event.assignment)
            case "text_reset":
                yield from self._withdraw(event.assignment)
            case "tool_call":
                yield from self._call(event)
            case "tool_result":
                yield from self._result(event)
            case "pending" if (pending := event.pending) and pending.resolver == "client":
                asked = {
                    "call": pending.call,
                    "tool": pending.tool,
                    "arguments": pending.arguments,
                    "exact_arguments": pending.exact_arguments,
                }
                yield from self._call(event.model_copy(update=asked))
            case "assignment" if (
                event.outcome == "background"
            ):  # It outlasts the run, which no sub-agent may.
                if event.tool:
                    yield from self._result(
                        event.model_copy(update={"text": "It goes on in the background."})
                    )
                if is_news:
                    value = {"id": event.envelope, "agent": event.target, "tool": event.tool}
                    yield encode(core.CustomEvent(name="background", value=value))
            case "assignment" if event.envelope:
                self._assignments[event.envelope] = event
                yield from self._enter(event.envelope if is_news else None)
            case "return" if event.assignment and (is_news or event.assignment in self._open):
                yield from self._return(event, event.assignment)
            case "handoff" if is_news:
                value = {"from": event.agent, "to": event.target}
                yield encode(core.CustomEvent(name="handoff", value=value))
            case "retry" if event.assignment and is_news:
                yield from self._enter(event.assignment)
                value = {"agent": event.agent, "reason": event.text}
                yield encode(core.CustomEvent(name="retry", value=value, subagent_run_id=event.assignment))
            # A background worker is no sub-agent of this run.
            case "correction" if is_news and event.assignment in self._assignments:
                yield from self._enter(event.assignment)
                value = {"agent": event.agent, "from": event.by or event.sender, "text": event.text}
                yield encode(
                    core.CustomEvent(name="correction", value=value, subagent_run_id=event.assignment)
                )
            case "approval" if event.approval:
                self._askers[event.approval.id] = event.assignment
            case "done" if stored.reply:
                yield from self._finish(event, stored.reply)

    # Text

    def _message_id(self, event: Event) -> str:
        id = f"{event.assignment or event.turn}:{self._counts[event.turn, event.assignment]}"
        return id + PROGRESS_SUFFIX if event.is_progress else id

    def _text(self, event: Event, id: str) -> Frames:
        if not event.delta or id in self._held:
            return
        if (subagent := event.assignment) not in self._drafts:
            yield from self._enter(subagent)
            name = event.agent
            yield encode(
                core.TextMessageStartEvent(
                    message_id=id, role="assistant", name=name, subagent_run_id=subagent
                )
            )
            sample = encode(core.TextMessageContentEvent(message_id=id, delta="?", subagent_run_id=subagent))
            before, _, after = sample.rpartition(b'"?"')
            message = core.AssistantMessage(id=id, name=name, subagent_run_id=subagent)
            self._drafts[subagent] = (message, [], before, after)
        _, parts, before, after = self._drafts[subagent]
        parts.append(event.delta)
        yield before + to_json(event.delta) + after

    def _end_text(self, subagent: str | None, *, keep: bool = True) -> Frames:
        if draft := self._drafts.pop(subagent, None):
            if keep:
                self._held[draft[0].id] = _written(*draft[:2])
            yield encode(core.TextMessageEndEvent(message_id=draft[0].id, subagent_run_id=subagent))

    def _withdraw(self, subagent: str | None) -> Frames:
        """The protocol's only way to take text back is a snapshot without it."""
        if subagent in self._drafts:
            yield from self._end_text(subagent, keep=False)
            yield self._snapshot()

    def _complete(self, id: str, text: str) -> Frames:
        """A client whose connection broke holds only the start of a message."""
        held = self._held.get(id)
        if isinstance(held, core.AssistantMessage):
            start = held.content or ""
            if start != text and text.startswith(start):
                self._held[id] = _written(held, [text])
                yield self._snapshot()

    def _snapshot(self) -> bytes:
        unfinished = [_written(*draft[:2]) for draft in self._drafts.values()]
        return encode(core.MessagesSnapshotEvent(messages=[*self._held.values(), *unfinished]))

    # Tools

    def _call(self, event: Event) -> Frames:
        call, tool, subagent = event.call or "", event.tool or "", event.assignment
        if (id := f"{call}:call") in self._held:
            return
        arguments = event.exact_arguments or to_json(event.arguments or {}, inf_nan_mode="null").decode()
        made = core.ToolCall(id=call, function=core.FunctionCall(name=tool, arguments=arguments))
        self._held[id] = core.AssistantMessage(id=id, tool_calls=[made], subagent_run_id=subagent)
        yield from self._enter(subagent)
        yield encode(
            core.ToolCallStartEvent(
                tool_call_id=call, tool_call_name=tool, parent_message_id=id, subagent_run_id=subagent
            )
        )
        yield encode(core.ToolCallArgsEvent(tool_call_id=call, delta=arguments, subagent_run_id=subagent))
        yield encode(core.ToolCallEndEvent(tool_call_id=call, subagent_run_id=subagent))

    def _result(self, event: Event) -> Frames:
        call, text, subagent = event.call or "", event.text or event.outcome or "", event.assignment
        if (id := f"{call}:result") in self._held or call in self._answered:
            return
        self._held[id] = core.ToolMessage(id=id, tool_call_id=call, content=text, subagent_run_id=subagent)
        yield from self._enter(subagent)
        yield encode(
            core.ToolCallResultEvent(
                message_id=id, tool_call_id=call, content=text, role="tool", subagent_run_id=subagent
            )
        )

    # Workers

    def _enter(self, subagent: str | None) -> Frames:
        """Start a sub-agent, after its assigners. One that was suspended comes back under the same id."""
        if subagent is None or subagent in self._open:
            return
        assigned = self._assignments[subagent]
        yield from self._enter(assigned.assignment)
        self._open[subagent] = None
        yield encode(
            core.SubagentStartedEvent(
                subagent_run_id=subagent,
                name=assigned.target or "",
                description=assigned.text,
                parent_subagent_run_id=assigned.assignment,
            )
        )

    def _return(self, event: Event, subagent: str) -> Frames:
        yield from self._enter(subagent)
        del self._open[subagent]
        if event.outcome == "done":
            yield encode(core.SubagentFinishedEvent(subagent_run_id=subagent, result=event.text))
        elif event.outcome == "asked":  # Not suspended: the answer starts a sub-agent with another id.
            value = {"agent": event.agent, "text": event.text}
            yield encode(core.CustomEvent(name="question", value=value, subagent_run_id=subagent))
            yield encode(core.SubagentFinishedEvent(subagent_run_id=subagent))
        else:
            message = event.text or "The worker gave no result."
            yield encode(
                core.SubagentErrorEvent(subagent_run_id=subagent, message=message, code=event.outcome)
            )

    # The end of a run

    def _finish(self, event: Event, reply: Reply) -> Frames:
        interrupts = [
            interrupt_for(one, call_was_shown=self._requester.sees_tools, subagent=self._askers.get(one.id))
            for one in reply.approvals
            if self._requester.may_decide(one) and not one.background
        ]
        for one in filter(self._requester.may_decide, reply.approvals):
            if one.background:  # An interrupt would hold up the chat.
                yield encode(core.CustomEvent(name="approval", value=one.model_dump(mode="json")))
        for interrupt in interrupts:
            yield from self._enter(interrupt.subagent_run_id)
        for subagent in reversed(self._open):
            own = [interrupt.id for interrupt in interrupts if interrupt.subagent_run_id == subagent]
            suspended = core.SubagentFinishedSuspendedOutcome(interrupt_ids=own or None)
            yield encode(core.SubagentFinishedEvent(subagent_run_id=subagent, outcome=suspended))
        outcome: core.RunFinishedOutcome = core.RunFinishedSuccessOutcome()
        if interrupts:
            outcome = core.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif reply.status == "cancelled":
            outcome = core.RunFinishedCancelledOutcome()
        elif calls := calls_for_client(reply):
            outcome = core.RunFinishedSuccessOutcome(pending_tool_call_ids=[one.call for one in calls])
        elif reply.status == "waiting":
            # An interrupt would ask the customer for what only staff may give.
            yield encode(core.CustomEvent(name="waiting", value={"agent": reply.agent}))
            yield from self._text(
                event.model_copy(update={"delta": notice_for(reply)}), f"{event.turn}:waiting"
            )
            yield from self._end_text(None)
        run = self._run
        yield encode(
            core.RunFinishedEvent(
                thread_id=run.thread_id, run_id=run.run_id, outcome=outcome, result=reply.output
            )
        )


def _written(message: core.AssistantMessage, parts: list[str]) -> core.AssistantMessage:
    return message.model_copy(update={"content": "".join(parts)})


class InterruptAnswer(BaseModel):
    approved: bool = Field(strict=True)
    reason: str | None = None
    edited_args: dict[str, Any] | None = Field(default=None, alias="editedArgs")

    @classmethod
    def of(cls, entry: core.ResumeEntry) -> Self:
        return cls(approved=False) if entry.status == "cancelled" else cls.model_validate(entry.payload)


_SCHEMA = InterruptAnswer.model_json_schema()


def interrupt_for(approval: Approval, *, call_was_shown: bool, subagent: str | None) -> core.Interrupt:
    expiry = approval.expires_at
    exact = {"exactArguments": approval.exact_arguments} if approval.exact_arguments else {}
    return core.Interrupt(
        id=approval.id,
        reason="tool_call" if call_was_shown else "confirmation",
        message=approval.reason or f"Allow {approval.agent} to run {approval.tool}?",
        tool_call_id=approval.call if call_was_shown else None,
        subagent_run_id=subagent,
        response_schema=_SCHEMA,
        expires_at=None if expiry is None else datetime.fromtimestamp(expiry, UTC).isoformat(),
        metadata={"agent": approval.agent, "tool": approval.tool, "arguments": approval.arguments} | exact,
    )
