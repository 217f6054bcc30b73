"""One job's line to the supervisor. It repeats its last step and its text if the link breaks."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from callboard.messages.agent_frames import Ack, Calling, Job, Live, Text
from callboard.messages.peers import Uplink
from callboard.messages.steps import Queueing, Step
from callboard.messages.usage import Usage
from callboard.messages.values import well_formed

_PROGRESS_CHARACTERS = 2_000
_PROGRESS_AT_ONCE = 100
_PROGRESS_SECONDS = 0.02


class _Nowhere:
    is_up = False

    def send(self, frame: object) -> None:
        pass


class Channel:
    def __init__(self, job: Job, uplink: Uplink, stored_setups: set[str]) -> None:
        self.uplink = uplink
        self.stored_setups = stored_setups
        """The digests of those that the store is known to have. The replica's jobs share the set."""
        self.about: dict[str, Any] = {"conversation": job.conversation, "job": job.job, "epoch": job.epoch}
        self._whose = (job.conversation, job.job, job.epoch)
        self.finished = False
        self.first_text_at: float | None = None
        """Of the newest model call."""
        self._step: Step | None = None
        self._acknowledged: asyncio.Future[Ack] | None = None
        self._draft: list[str] = []
        self._sent = 0
        self._is_muted = False
        self._spent: dict[str, Usage] | None = None
        """By the model call that is under way."""
        self._is_call_untold = False
        self._queueing: Queueing | None = None
        self._loop = asyncio.get_running_loop()
        self._reasoning: list[str] = []
        self._progress: deque[tuple[str, str]] = deque(maxlen=_PROGRESS_AT_ONCE)
        self._is_progress_due = False
        self._has_reconnected = False
        """Since the last answer from the supervisor."""
        self._on_saved: tuple[Callable[[], None], ...] = ()

    @property
    def is_cut_off(self) -> bool:
        return isinstance(self.uplink, _Nowhere)

    @property
    def may_have_missed_stop(self) -> bool:
        return self._has_reconnected or not self.uplink.is_up

    @property
    def is_saving(self) -> bool:
        return self._step is not None and (
            not self.finished or bool(self._step.progress.reports or self._step.writes)
        )

    @property
    def spent_so_far(self) -> dict[str, Usage]:
        """By the model call that is under way, on each model."""
        return self._spent or {}

    def calling(self) -> None:
        self.first_text_at = None
        self._tell_of_call({})

    def spending(self, model: str, usage: Usage) -> None:
        """What the call has cost so far on this model."""
        self._tell_of_call((self._spent or {}) | {model: usage})

    def _tell_of_call(self, spent: dict[str, Usage]) -> None:
        # What changes in one pass of the event loop goes out as one frame.
        if not self._is_call_untold:
            self._loop.call_soon(self._flush_call)
        self._spent, self._is_call_untold = spent, True

    def _flush_call(self) -> None:
        if self._is_call_untold and self._spent is not None:
            self.uplink.send(Calling(**self.about, spent=self._spent or None))
        self._is_call_untold = False

    def queueing(self, is_waiting: bool) -> None:
        self._queueing = Queueing(**self.about, is_waiting=is_waiting)
        self.uplink.send(self._queueing)

    def text(self, delta: str) -> None:
        if not self._draft:
            self.first_text_at = time.monotonic()
        self._draft.append(delta)
        self._flush()

    def reasoning(self, delta: str) -> None:
        if not self._is_muted:
            if not self._reasoning:
                self._loop.call_soon(self._flush)
            self._reasoning.append(delta)

    def progress(self, call: str, text: str) -> None:
        """From any thread. Of a flood, only the newest are sent."""
        if self._is_muted or self.finished or self._loop.is_closed():
            return
        self._progress.append((call, text[:_PROGRESS_CHARACTERS]))
        if not self._is_progress_due:
            self._is_progress_due = True
            self._loop.call_soon_threadsafe(self._loop.call_later, _PROGRESS_SECONDS, self._flush_progress)

    def _flush_progress(self) -> None:
        self._is_progress_due = False
        for _ in range(len(self._progress)):
            call, text = self._progress.popleft()
            if not self.finished:
                self.uplink.send(Live(**self.about, type="progress", text=well_formed(text), call=call))

    def mute(self, muted: bool) -> None:
        self._is_muted = muted
        self._flush()

    def _flush(self) -> None:
        if self._reasoning:
            text, self._reasoning = well_formed("".join(self._reasoning)), []
            self.uplink.send(Live(**self.about, type="reasoning", text=text))
        if self._sent < len(self._draft) and not self._is_muted:
            self.uplink.send(Text(*self._whose, "".join(self._draft[self._sent :])))
            self._sent = len(self._draft)

    def reset(self) -> None:
        if self._sent:
            self.uplink.send(Text(*self._whose, "", reset=True))
        self._draft, self._sent = [], 0

    def save(self, step: Step) -> Awaitable[Ack]:
        if self.is_cut_off:  # The user's code has swallowed the cancellation.
            raise asyncio.CancelledError
        self._send(step)
        self._acknowledged = self._loop.create_future()
        return self._acknowledged

    def when_saved(self, then: Callable[[], None]) -> None:
        """Once the next step is in the journal, or never will be."""
        self._on_saved += (then,)
        if self.is_cut_off:
            self._tell_of_save()

    def _tell_of_save(self) -> None:
        waiting, self._on_saved = self._on_saved, ()
        for then in waiting:
            then()

    def finish(self, step: Step) -> None:
        self._send(step)
        self.finished = True

    def _send(self, step: Step) -> None:
        self._flush()
        self._flush_progress()
        self.uplink.send(step)
        self._step, self._draft, self._sent, self._spent = step, [], 0, None

    def acknowledge(self, ack: Ack) -> bool:
        """Says whether that was the job's last step."""
        if not self._step or ack.index != self._step.index:
            return False
        self.stored_setups.update(self._step.setups or ())
        self._step, self._has_reconnected = None, False
        if self._on_saved:
            self._tell_of_save()
        if self._acknowledged and not self._acknowledged.done():
            self._acknowledged.set_result(ack)
        return self.finished

    def cut_off(self) -> None:
        """For good. Its epoch may be given out again, and what it sends must not pass for the next job's."""
        self.uplink = _Nowhere()
        if self._on_saved:
            self._tell_of_save()

    def repeat(self) -> None:
        # Even empty text gets an answer if the job ended while the link was down.
        self.uplink.send(self._step or Text(*self._whose, "".join(self._draft), reset=True))
        self._sent, self._is_muted = len(self._draft), False
        self._is_call_untold = self._has_reconnected = True
        self._flush_call()
        if self._queueing:
            self.uplink.send(self._queueing)
