"""A session: all that one agent knows of a conversation or an assignment, and how each step changes it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, assert_never

from callboard.actors import prompts
from callboard.actors.files.tool_files import LocalTree
from callboard.actors.session import changes as c
from callboard.actors.session.aside import holds_result
from callboard.actors.session.earlier_runs import EarlierRuns
from callboard.actors.session.exchanges import CallState, Exchange
from callboard.actors.session.files_seen import FilesSeen
from callboard.actors.session.history import History, PrivateItem
from callboard.actors.session.remote_record import SEND, RemoteRecord
from callboard.actors.session.run_record import ANSWERED, RunRecord
from callboard.messages.blobs import Held
from callboard.messages.cleaning import insert_in_place
from callboard.messages.entry_store import EntryStore, note_id
from callboard.messages.envelopes import Cleaned
from callboard.messages.files.values import Location
from callboard.messages.large_texts import size_of
from callboard.messages.transcript import Entry
from callboard.models.view import Cursor, FunctionCall, Output, Reminder, ViewItem

_OPENING = "opening"
_KEPT_MESSAGES = 30
"""Of a dialogue's earlier assignments, so many stay word for word beside the first task."""


@dataclass(frozen=True, slots=True)
class Unseen:
    """A result that has been in no request that was answered."""

    tool: str | None
    size: int
    is_partial: bool


class Suspended(Protocol):
    def close(self) -> None: ...


class Session(History):
    def __init__(self, conversation: str, length: int) -> None:
        super().__init__()
        self.conversation = conversation
        self.length = length
        """How many steps have been saved."""
        self.entries = EntryStore()
        self.blobs: Held = {}
        """The large attachments of its entries. The journal has each."""
        self.position = 0
        self.cursor: Cursor | None = None
        self.tokens = 0
        self.said: Entry | None = None
        """The fullest thing that the model has said beside a call, while working on that."""
        self.counted = 0
        """The input tokens of the last call, if the view has only grown since."""
        self.unknown_calls: dict[tuple[str, str], str] = {}
        """The keys of calls whose outcome is unknown, by signature."""
        self.detached: dict[tuple[str, str], str] = {}
        """Those of the calls that went to the background, whose outcome only the supervisor knows."""
        self.shown: list[str] = []
        """The entries that a person was last given to read."""
        self.untried: set[str] = set()
        """The entries that have been in no request that was answered."""
        self.unseen: dict[str, Unseen] = {}
        self.partial_results: list[CallState] = []
        """Those of a workflow that it has yet to fetch whole."""
        self.memo: dict[str, str] = {}
        self._just_noted: list[str] = []
        self.versioned: dict[str, list[tuple[Exchange, CallState]]] = {}
        """By version: the results that give a part of the team, such as a skill."""
        self.found: dict[str, int] = {}
        """The tools on demand, the last that was found last, each with the position of its first find."""
        self.is_opened = False
        self._opening: set[int] = set()
        """Its position, if there is one."""
        self.local_trees: dict[Location, LocalTree] = {}
        """No part of the log."""
        self.files_seen = FilesSeen()
        self.rejected: set[str] = set()
        self.unjudged: set[str] = set()
        """The entries and envelopes on which an input guardrail has broken."""

        self.job: str | None = None
        self.task: str | None = None
        self.is_blocked = False
        self.input: str | None = None
        self.responses = 0
        self.answers = 0
        """Responses without a call, in this job."""
        self.progress = 0
        """Responses and results in this job. By these a replay knows when a file was read."""
        self.questions = 0
        """Those that its assigner has answered since it last gave an answer itself."""
        self.has_unread = False
        """Whether a correction has come since the model last responded."""
        self.handles: dict[str, str] = {}
        """Those of its supervised workers, each with the arguments of its first assignment."""
        self.exchange: Exchange | None = None
        """The newest response, if it is this job's."""
        self.run: RunRecord | None = None
        self._earlier_runs = EarlierRuns()
        self.remote: RemoteRecord | None = None
        self.local_until = -1
        """The position at which a model, a workflow or a person last set to work on it."""
        self.function: Suspended | None = None
        """A workflow's function, while it is in memory. It is no part of the log."""
        self.unfinished: dict[str | None, tuple[RunRecord, str | None]] = {}
        """In a named session: the run and the input of each task that another took over from, for a retry."""
        self.own_answers: set[str] = set()
        """The ids that its answers have as notes, if its assigner shares them."""
        self.setup = self.private_setup = ""
        """Those of its last model call."""
        self.trial: tuple[c.Change, ...] = ()
        """In a copy for trying a remedy: the changes that set it apart."""

        self._follows = False
        self._calls = self._provider_items = 0

    @property
    def pinned(self) -> set[int]:
        """The positions of what stays word for word in all later jobs too."""
        return self._opening | self.kept_results.positions()

    def restore(self, opening: Iterable[str], log: Iterable[bytes]) -> None:
        """From a worker's assigned transcript, and the saved steps."""
        self._take(0, [self.entries[id] for id in opening])
        for step in log:
            for change in c.CHANGES.unpack(step):
                self.apply(change)

    def apply(self, change: c.Change) -> None:
        match change:  # The commonest first.
            case c.Prompted():
                self.setup = change.setup or self.setup
                self.private_setup = change.private_setup(self.private_setup)
                self._work_locally()
            case c.Responded():
                self._respond(change)
            case c.Staged():
                assert self.exchange
                self.exchange.stage(change)
            case c.Resolved():
                self._resolve(change)
            case c.TranscriptSet():
                self._take(change.keep, [self.entries[id] for id in change.ids])
            case c.JobStarted():
                self._start_job(change)
            case c.InputBlocked():
                self.is_blocked = True
            case c.GuardrailBroke():
                self.unjudged.add(change.id)
            case c.RunStarted():
                self._start_run(change)
            case (
                c.CallMade()
                | c.CallCancelled()
                | c.ResultReused()
                | c.Marked()
                | c.RunFailed()
                | c.RunCancelled()
            ):
                assert self.run
                self.run.apply(change)
                if isinstance(change, c.CallMade):
                    self.position = change.position
            case c.RemoteStep():
                self.remote = self.remote or RemoteRecord(change)
                self.remote.apply(change)
            case c.NoteAdded():
                self.input = change.input or self.input
                self.request.add(self.position)
                self._add_private(Entry(id="brief", role="note", author=change.author, text=change.text))
            case c.Corrected():
                self._correct(change)
            case c.ReminderAdded():
                self._add_private(Reminder(text=change.text))
            case c.CallOpened():
                made = FunctionCall(id=change.ref, name=change.name, arguments=change.arguments)
                call = CallState(change.ref, made, self.position, change.arguments)
                self.exchange, self.input = Exchange(0, Output(), None, [call]), change.input or self.input
                self.shown = [entry.id for entry in self.transcript]
                if change.name != SEND:
                    self._work_locally()
            case c.Detached():
                assert self.exchange
                if found := self.exchange.find(change.ref):
                    self.detached |= dict.fromkeys(found.signatures, change.key)
            case c.Returned():
                assert self.exchange
                stage = c.Staged(ref=change.ref, stage="writing" if change.files else "merging")
                self.exchange.stage(stage).returned = change
            case c.Noted():
                self._just_noted = [key for key in change.memo if key not in self.memo]
                self.memo |= change.memo
            case c.Opened():
                self._just_noted = []
                self._open(change.text)
            case c.FilesRead():
                self.files_seen.update(change.workspace, change.files)
                self.files_seen.add_contents(change.contents or {})
            case c.CursorDropped():
                self.cursor = None
            case c.Compacted():
                text = prompts.summary(change.summary) + prompts.workers(self.handles)
                note = Entry(id="summary", role="note", author="callboard", text=text)
                self.summary, self._kept = PrivateItem(change.position, note), change.kept or ()
                self.cursor, self.tokens, self._settled = None, 0, None
            case c.ContentHidden():
                self._withhold(change)
            case c.MessageRejected():
                self.rejected.update(change.originals)
                self.is_blocked = self.task is None  # A worker still has its task.
            case c.ResultsClipped():
                self._hidden.clips[change.position] = change.characters
                self._give_up(self.kept_results.longer_than(change.characters, change.position))
                self.cursor, self.counted, self._settled = None, 0, None
            case c.SetAside():
                self.aside.apply(change)
                self._give_up(change.keys)
                self._settled = None
                if not change.characters:  # The others have yet to be sent.
                    self.cursor, self.tokens, self.counted = None, 0, 0
            case c.Outdated():
                self._withdraw(change.versions)
            case _:
                assert_never(change)

    def _start_job(self, change: c.JobStarted) -> None:
        self.drop_function()
        if self.run and not change.compensates:
            self.run.resume(change.redo or ())
        if not change.resumes or change.task != self.task:
            if self.task and self.run and ANSWERED not in self.run.marks:
                self.unfinished[self.task] = (self.run, self.input)
            kept = self.input if change.follows else None  # An answer or a follow-up is only words.
            (self.run, self.input), self.is_blocked = self.unfinished.pop(change.task, (None, kept)), False
        self.job, self.task, self.answers, self.progress = change.job, change.task, 0, 0
        if not change.resumes:
            earlier = sorted(self.request) if change.follows else []
            self.request, self.said = {*earlier[:1], *earlier[-_KEPT_MESSAGES:]}, None
        self._follows = bool(change.follows)
        if self.run or not (change.follows and self.exchange and self.exchange.unanswered):
            self.exchange = self.run.exchange if self.run else None
        if change.call:
            self.own_answers.add(note_id(change.call))

    def _start_run(self, change: c.RunStarted) -> None:
        self.run = RunRecord(change.input, change.exact, tuple(self.transcript))
        if self.task is None:
            self._earlier_runs.begin(self.run, change.turn)
        self.exchange = self.run.exchange
        self._work_locally()

    def _work_locally(self) -> None:
        """If its member was remote, that knows nothing of what follows."""
        self.remote, self.local_until = None, self.position

    def _correct(self, change: c.Corrected) -> None:
        self.answers, self.has_unread = 0, True
        note = Entry(id=change.result or "correction", role="note", author=change.author, text=change.text)
        if change.result:
            self.unseen[note.id] = Unseen(None, size_of(note.text, change.omitted), bool(change.omitted))
            note = note.model_copy(update={"omitted": change.omitted})
        else:
            self.request.add(self.position)
        self._add_private(note)

    def _open(self, text: str) -> None:
        self.is_opened = True
        if text:
            self._own.insert(
                0, PrivateItem(0, Entry(id=_OPENING, role="note", author="callboard", text=text))
            )
            self._opening = {0}
            self.cursor, self.counted, self._settled, self._kept = None, 0, None, (0, *self._kept)

    def close(self) -> None:
        """It leaves this replica."""
        self.drop_function()
        for tree in self.local_trees.values():
            tree.layout.close()

    def drop_function(self) -> None:
        if self.function:
            self.function.close()
        self.function = None

    def _take(self, keep: int, entries: list[Entry]) -> None:
        if keep == len(self.transcript) and all(entry.position > self.position for entry in entries):
            self._extend(entries)
        elif self._follows and {entry.id for entry in self.transcript[keep:]} <= {one.id for one in entries}:
            self._add_late(entries)
        else:
            # The past has changed, so whatever was made of it is void.
            self.cursor, self.tokens, self._settled = None, 0, None
            if any(map(self._is_summarised, (*self.transcript[keep:], *entries))):
                self.summary = None
            self._own = [
                own
                for own in self._own
                if not (isinstance(own, PrivateItem) and isinstance(own.item, Reminder))
            ]
        self.untried |= {entry.id for entry in entries} - {entry.id for entry in self.transcript[keep:]}
        for entry in entries:
            if entry.role == "note" and entry.id in self.untried and holds_result(entry):
                size = size_of(entry.text, entry.omitted)
                self.unseen[entry.id] = Unseen(prompts.tool_of_outcome(entry.text), size, bool(entry.omitted))
        self.transcript[keep:] = entries
        asked = [
            entry
            for entry in entries
            if entry.role == "user" or (entry is entries[-1] and entry.role == "note")
        ]
        if self.job and not self.task:
            self.request.update(entry.position for entry in asked[-1:])
        self.position = max([self.position, *(entry.position for entry in entries)])

    def _add_late(self, entries: list[Entry]) -> None:
        """What was said while the worker ran comes after its work, which it did without knowing of it."""
        held = {entry.id for entry in self.transcript}
        if new := [entry for entry in entries if entry.id not in held]:
            self.position += 1
            self._late |= {entry.id: self.position for entry in new if entry.position < self.position}
            self._extend(new)

    def _withhold(self, change: c.ContentHidden) -> None:
        self.cursor, self.counted, self._settled = None, 0, None
        if change.part in ("messages", "attachments"):
            masked = self._hidden.texts if change.part == "messages" else self._hidden.attachments
            masked.update(change.originals)
            return
        if change.part == "result_attachments":
            self._hidden.result_attachments_until = self.position
            return
        if change.part == "opening":
            self._own = [own for own in self._own if not _is_opening(own)]
            return
        for index, own in reversed(list(enumerate(self._own))):
            if isinstance(own, Exchange):
                if change.part == "results":
                    self.kept_results.forget(own, self.memo)
                (own.withhold_results if change.part == "results" else own.withhold_arguments)()
                return
            if change.part == "results" and isinstance(own.item, Entry):
                self._own[index] = PrivateItem(own.position, own.item.with_text(prompts.MESSAGE_WITHHELD))

    def _give_up(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.kept_results.give_up(key, self.memo)

    def _withdraw(self, versions: Iterable[str]) -> None:
        self.cursor, self.tokens, self.counted, self._settled = None, 0, 0, None
        results = [one for version in versions for one in self.versioned.pop(version, ())]
        for exchange, call in results:
            self.kept_results.give_up(call.ref, self.memo)
            self.unseen.pop(call.ref, None)
            exchange.replace_result(call, prompts.OUTDATED)
        summary, first = self.summary, min((exchange.position for exchange, _ in results), default=math.inf)
        if summary and isinstance(note := summary.item, Entry) and first <= summary.position:
            text = note.text.removesuffix(prompts.OUTDATED_IN_SUMMARY) + prompts.OUTDATED_IN_SUMMARY
            self.summary = PrivateItem(summary.position, note.with_text(text))

    def _add_private(self, item: Entry | Reminder) -> None:
        self._own.append(PrivateItem(self.position, item))
        if self.exchange and not self.exchange.is_answered:  # Its results are yet to come before this.
            self._settled = None
        self._extend([item])

    def _extend(self, items: Iterable[ViewItem]) -> None:
        if self._settled is not None:
            self._settled += items

    def _respond(self, change: c.Responded) -> None:
        output, self.untried = change.output, {change.entry} if change.entry else set()
        if change.entry:
            entry = self.entries[change.entry]
            output = output.model_copy(update={"text": entry.text, "citations": entry.citations})
            self.transcript.append(entry)
            self._spoken.add(entry.id)
            is_fuller = not self.said or len(entry.text) >= len(self.said.text)
            if output.calls and entry.phase != "commentary" and is_fuller:
                self.said = entry
        calls = [
            CallState(ref, call, change.position + number, call.arguments)
            for number, (ref, call) in enumerate(zip(change.refs, output.calls, strict=True), 1)
        ]
        self.exchange = Exchange(change.position, output, change.entry, calls)
        self._own.append(self.exchange)
        self.position, self.tokens = change.position + len(calls), change.tokens
        self.counted = change.input_tokens or 0
        self.cursor = change.cursor if change.conversation == self.conversation else None
        self.responses += 1
        self.progress += 1
        self.answers += not calls
        self.unseen, self.remote = {}, None  # Older logs have no `Prompted` before it.
        self.questions, self.has_unread = self.questions if calls else 0, False
        self._calls += len(calls)
        self._provider_items += output.native is not None
        self._extend(() if calls else [output])

    def _resolve(self, result: c.Resolved) -> None:
        assert self.exchange
        self.progress += 1
        call = self.exchange.resolve(result, self.entries[result.entry] if result.entry else None)
        if call.key and result.outcome == "unknown":
            self.unknown_calls |= dict.fromkeys(call.signatures, call.key)
        elif self.unknown_calls and result.outcome == "ok":
            self.unknown_calls = {
                signature: key for signature, key in self.unknown_calls.items() if key != call.key
            }
        for name in result.finds or ():
            call.loads += () if name in self.found else (name,)
            self.found[name] = self.found.pop(name, self.exchange.position)
        if result.handle:
            self.handles.setdefault(result.handle, call.arguments)
        if call.is_kept and result.outcome == "ok":
            call.noted = tuple(self._just_noted)
            self.kept_results.add(self.exchange, call)
            if call.stage == "asking":
                self.request.add(self.exchange.position)
                self.questions += 1
        self._just_noted = []
        if result.version:
            self.versioned.setdefault(result.version, []).append((self.exchange, call))
        if result.note:
            insert_in_place(self.transcript, self.entries[result.note])
            self._shared.add(result.note)
        if self.run:
            self.run.answered(call)
            self.partial_results += [call] if call.omitted else []
            return
        if call.result and (call.omitted or not call.is_kept):
            size = size_of(call.result.text, call.omitted)
            self.unseen[call.ref] = Unseen(call.call.name, size, bool(call.omitted))
        if self.exchange.is_answered and self.exchange.output.calls:
            self._extend(self.exchange.items(with_text=True))

    def given_result(self, key: str) -> Entry | None:
        """As the model may see it: a filter may have removed a note since, or a server refused it."""
        for call in self.calls():
            if call.ref == key and call.result:
                text, files = call.result.text, call.attachments
                if call.position <= self._hidden.result_attachments_until:
                    files = ()
                return Entry(role="note", text=text, attachments=files, omitted=call.omitted)
        outcomes = (own.outcome for own in self._own if isinstance(own, PrivateItem) and own.outcome)
        notes = (*self.transcript, *outcomes)
        return next((self._hidden.over_entry(entry) for entry in notes if entry.id == key), None)

    def calls(self) -> Iterator[CallState]:
        exchanges = [self.run.exchange] if self.run else self._own
        return (call for own in exchanges if isinstance(own, Exchange) for call in own.calls)

    def cleaned(self) -> Cleaned:
        return Cleaned(tool_calls=self._calls, provider_items=self._provider_items)


def _is_opening(own: Exchange | PrivateItem) -> bool:
    return isinstance(own, PrivateItem) and isinstance(own.item, Entry) and own.item.id == _OPENING
