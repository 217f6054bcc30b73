"""Playing one recording to a team: its messages in order, and all else from outside as it came then."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count, zip_longest
from typing import Any

from callboard import requests as q
from callboard.actors import prompts
from callboard.actors.job import JobContext, ToolResult
from callboard.actors.session.changes import Noted
from callboard.actors.session.exchanges import CallState
from callboard.messages.errors import Conflict, ConversationClosed, TurnFailed
from callboard.messages.files.client import FileClient
from callboard.messages.steps import DataWrite
from callboard.messages.values import new_id
from callboard.replay.answers import Answers
from callboard.replay.cue_giver import IDLE_LOOKS, LOOK_SECONDS, CueGiver
from callboard.replay.reads import PlayedReads, ReadPlayer
from callboard.replay.recorder import result_of
from callboard.replay.recording import RecordedTurn, Recording, call_text
from callboard.replay.replayed_chat import Played, ReplayedChat
from callboard.runtime.conversation import Conversation

_NOT_RECORDED = prompts.error("this call cannot be made now.")


class Replayer:
    """One turn or piece of background work runs at a time. Other work moves only on a cue."""

    def __init__(self, recording: Recording, chat: Conversation) -> None:
        self._recording, self._chat = recording, chat
        self._replayed = ReplayedChat(chat)
        self._answers = Answers(recording, chat, self._replayed)
        self._cues = CueGiver(recording, chat, self._replayed, self._answers)
        self.reads = ReadPlayer(recording, lambda what: self._replayed.played.unrecorded.append(what))
        self._openings: defaultdict[str, list[tuple[str, dict[str, str] | None]]] = defaultdict(list)
        for turn in recording.turns:
            for agent, notes in turn.openings.items():
                self._openings[agent] += zip_longest(notes, turn.opening_memos.get(agent, ()))
        self._early_calls: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._begin(self._replayed.turn)

    def _begin(self, turn: RecordedTurn) -> None:
        self._replayed.turn, self._replayed.played = turn, Played()
        self._calls_left, self._calls_in_control = Counter(turn.calls), 0
        self._steering, self._times = list(turn.steering), iter(turn.times)
        self._is_at_the_cut = False

    async def play(self) -> list[Played]:
        played = []
        if history := self._recording.history:
            await self._replayed.ask(q.Import(entries=history))
        for turn in self._recording.turns:
            self._begin(turn)
            played.append(self._replayed.played)
            with suppress(ConversationClosed):
                await self._play_turn(turn)
        await self._chat.close()
        return played

    async def _play_turn(self, turn: RecordedTurn) -> None:
        if turn.data:
            await self._replayed.ask(q.SetData(id=new_id("data"), data=turn.data))
        id = await self._replayed.post(turn.input) if turn.input else await self._cues.release(turn.work)
        if not id:
            return
        self._replayed.played.id = id
        self._calls_left -= self._early_calls[id]
        self._cues.take_up(id)
        for retries_left in reversed(range(turn.retries + 1)):
            try:
                await self._follow(id)
                return
            except TurnFailed as failure:
                recorded = {cue.failure.code for cue in self._recording.cues if cue.failure}
                if failure.code in {"auth", "quota"} - recorded:
                    raise  # Every conversation would seem to have changed.
                if not retries_left:
                    return
            try:
                id = await self._chat.retry(wait=False)
            except Conflict:  # It has failed after a cue, and the next turn has begun.
                return

    async def _follow(self, turn: str) -> None:
        """Until the turn ends. Its waits get their recorded answers, and its timers ring at once."""
        unanswered: set[str] = set()
        idle, calls = count(), -1
        while True:
            is_waiting = False
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    if not (is_waiting := (await self._chat.wait(turn)).status == "waiting"):
                        return
            summary = await self._chat.summary()
            if await self._answers.answer_all(turn, summary, unanswered):
                continue
            if await self._cues.stalls.cut_off_one(unanswered):
                continue
            is_quiet = summary.usage.model_calls >= self._replayed.calls
            if calls != self._replayed.calls or not is_quiet:
                idle, calls = count(), self._replayed.calls
            if is_waiting or (is_quiet and (self._is_at_the_cut or next(idle) > IDLE_LOOKS)):
                await self._chat.cancel(turn)
            else:
                await self._replayed.ask(q.Skip(turn=turn, unanswered=tuple(unanswered)))

    # What the agents call

    async def before_job(self, job: JobContext) -> None:
        await self._cues.before_job(job)
        if self._recording.reads:
            self.reads.dispatched(await self._replayed.member(job), job)
        await self._cues.start(job)

    async def before_step(self, job: JobContext) -> None:
        await self._cues.before_step(job)

    async def before_model_call(self, job: JobContext) -> None:
        await self._cues.before_model_call(job)
        if self._cues.is_early(job):
            self._early_calls[job.frame.turn][job.agent.name] += 1
        elif self._replayed.turn.status == "cut_short" and self._calls_left[job.agent.name] < 1:
            await self._stop_here()
        else:
            self._calls_left[job.agent.name] -= 1
        self._replayed.calls += 1
        self._calls_in_control += not job.assignment
        while self._steering and self._steering[0].after_calls <= self._calls_in_control:
            await self._replayed.post(self._steering.pop(0), "steer")

    async def result(self, job: JobContext, call: CallState) -> ToolResult:
        wanted = result_of(call, await self._replayed.name(job.id if job.assignment else None))
        found = self._answers.take_result(wanted)
        if not found or found.was_cut:
            if job.assignment:
                await self._cues.wait_if_cut(job, call.ref, was_cut=bool(found))
            if self._replayed.turn.status == "cut_short" and not self._cues.is_early(job):
                await self._stop_here()
        if not found:
            what = call_text(wanted.tool, wanted.arguments)
            self._replayed.played.unrecorded.append(f"{job.agent.name} calls {what}")
            return ToolResult("error", _NOT_RECORDED)
        ctx = job.context()
        if found.handoff:
            with suppress(ValueError):  # The edge is gone, which the comparison will show.
                ctx.handoff(found.handoff)
        if found.close:
            ctx.close()
        ctx._scheduled += (
            note.model_copy(update={"is_held": True}) for note in found.notes if note.delay or note.schedule
        )
        has_written = found.written or found.erased
        write = DataWrite(call=call.ref, after=found.written, erased=found.erased) if has_written else None
        return ToolResult(
            found.outcome, found.text, ctx, write, found.attachments, found.form, found.exact, memo=found.memo
        )

    def opening(self, job: JobContext) -> str | None:
        """The last also serves any further session. Without one, the toolkits are asked."""
        if not (left := self._openings[job.agent.name]):
            return None
        note, memo = left.pop(0) if len(left) > 1 else left[0]
        if memo:
            job.change(Noted(memo=memo))
        return note if note or memo else None

    def now(self) -> float | None:
        return next(self._times, None)

    async def _stop_here(self) -> None:
        """The recorded turn got no further, so this one is to be cancelled."""
        self._is_at_the_cut = True
        await asyncio.Future()


class Replayers(dict[str, Replayer]):
    """By conversation. This is the team's `Playback`."""

    async def before_job(self, job: JobContext) -> None:
        await self[job.conversation].before_job(job)

    async def before_step(self, job: JobContext) -> None:
        await self[job.conversation].before_step(job)

    async def before_model_call(self, job: JobContext) -> None:
        await self[job.conversation].before_model_call(job)

    async def result(self, job: JobContext, call: CallState) -> ToolResult:
        return await self[job.conversation].result(job, call)

    def opening(self, job: JobContext) -> str | None:
        return self[job.conversation].opening(job)

    def files(self, job: JobContext, *args: Any) -> FileClient:
        return PlayedReads(self[job.conversation].reads, job, *args)

    def now(self, job: JobContext) -> float | None:
        return self[job.conversation].now()
