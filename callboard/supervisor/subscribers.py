"""The callers that follow a conversation, and what each has yet to be told."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from callboard.messages.agent_frames import Live, Mute, Text
from callboard.messages.caller_frames import CallerResponse, Delta, Notice
from callboard.messages.errors import NotFound, Problem
from callboard.messages.events import Event
from callboard.messages.ownership import UNCONFINED, Ownership
from callboard.messages.peers import Peer
from callboard.messages.requests import Wait
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.state import State


@dataclass(slots=True)
class Subscriber:
    peer: Peer
    request: int
    turn: str | None
    """None to follow every turn."""
    after: int | None
    """None to hear only the ending."""
    forever: bool = False
    last_firing: str | None = None
    """Whoever waits for a schedule waits for the firing after this one."""
    whose: Ownership = UNCONFINED
    """A conversation that is followed before it exists may turn out to be another's."""

    def hears(self, turn: str) -> bool:
        return self.after is not None and self.turn in (None, turn)


class Subscribers:
    def __init__(self, send: Callable[..., None], send_text: Callable[[Peer, Delta], None]) -> None:
        self._send, self._send_text = send, send_text
        self._subscribers: dict[str, list[Subscriber]] = {}
        # Text that has run ahead of the journal, by conversation and job, for those who join late.
        self._drafts: dict[str, dict[str, tuple[int, Event, list[str]]]] = {}
        # The replicas that have been told to send no text, and the epoch, by conversation and job.
        self._muted: dict[str, dict[str, tuple[Peer, int]]] = {}

    def join(self, state: State, subscriber: Subscriber) -> None:
        subscriber.last_firing = state.firings.get(subscriber.turn or "")
        if subscriber.turn is not None and subscriber.after is not None:
            subscriber.after = max(subscriber.after, state.turns.get(subscriber.turn, 0))
        if self._update(state, subscriber):
            self._subscribers.setdefault(state.id, []).append(subscriber)
            for _, start, parts in self._drafts.get(state.id, {}).values():
                if subscriber.hears(start.turn):
                    draft = start.model_copy(update={"delta": "".join(parts)})
                    self._send(subscriber.peer, Notice(id=subscriber.request, events=(draft,)))
            self._unmute(state, subscriber)

    def follows(self, conversation: str) -> bool:
        return conversation in self._subscribers

    def publish(self, state: State, moved: Iterable[str]) -> None:
        """`moved` are the jobs that may have left their replica, and with it their draft."""
        drafts, muted = self._drafts.get(state.id, {}), self._muted.get(state.id, {})
        for id in moved if drafts or muted else ():
            epoch = job.epoch if (job := state.job(id)) and job.holder else None
            if id in drafts and drafts[id][0] != epoch:
                self._withdraw(state, id)
            if id in muted and muted[id][1] != epoch:
                del muted[id]
        if not muted:
            self._muted.pop(state.id, None)
        self._keep(state.id, lambda subscriber: self._update(state, subscriber))

    def _update(self, state: State, subscriber: Subscriber) -> bool:
        """Tell the subscriber what is new. Says whether there is more to come."""
        try:
            state.check_owner(subscriber.whose)
        except NotFound as error:
            self._send(subscriber.peer, CallerResponse(id=subscriber.request, problem=Problem.of(error)))
            return False
        own = subscriber.turn
        if (firing := state.firings.get(own or "")) and firing != subscriber.last_firing:
            own = subscriber.turn = firing
        if own in state.joined:
            subscriber.turn = state.joined[own]
            self._unmute(state, subscriber)
        if subscriber.after is not None and subscriber.after < len(state.events):
            events = state.events.after(subscriber.after)
            subscriber.after = len(state.events)
            if subscriber.turn is not None:
                # A turn's ending is in the response, and earlier pauses are no longer true.
                events = [
                    e
                    for e in events
                    if e.turn in (own, subscriber.turn) and e.type not in ("done", "failed", "closed")
                ]
            if events:
                self._send(subscriber.peer, Notice(id=subscriber.request, events=tuple(events)))
        ending = None if subscriber.turn is None else state.ending(subscriber.turn)
        if ending or (subscriber.turn is None and not subscriber.forever and state.status != "running"):
            self._send(subscriber.peer, CallerResponse.to(subscriber.request, Wait, ending))
            return False
        return True

    def relay(self, state: State, job: JobState, text: Text, replica: Peer) -> None:
        if text.reset:
            self._withdraw(state, job.id)
        if not text.delta:
            return
        if not (draft := (drafts := self._drafts.setdefault(state.id, {})).get(job.id)):
            turn = state.tree_of(job).id
            start = Event(type="text", turn=turn, agent=job.agent, assignment=job.assignment_id)
            draft = drafts[job.id] = (job.epoch, start, [])
        _, start, parts = draft
        parts.append(text.delta)
        is_heard = False
        for subscriber in self._subscribers.get(state.id, ()):
            if subscriber.hears(start.turn):
                delta = Delta(subscriber.request, start.turn, start.agent, start.assignment, text.delta)
                self._send_text(subscriber.peer, delta)
                is_heard = True
        if not is_heard:
            self._mute(text, replica)

    def relay_live(self, state: State, job: JobState, live: Live, replica: Peer) -> None:
        turn, call = state.tree_of(job).id, job.calls.get(live.call or "")
        event = Event(
            type=live.type,
            turn=turn,
            agent=job.agent,
            assignment=job.assignment_id,
            delta=live.text if live.type == "reasoning" else None,
            text=live.text if live.type == "progress" else None,
            call=live.call,
            tool=call.tool if call else None,
        )
        if not (listeners := [one for one in self._subscribers.get(state.id, ()) if one.hears(turn)]):
            self._mute(live, replica)
        for subscriber in listeners:
            self._send(subscriber.peer, Notice(id=subscriber.request, events=(event,)))

    def _mute(self, text: Text | Live, replica: Peer) -> None:
        muted = self._muted.setdefault(text.conversation, {})
        if muted.get(text.job) != (replica, text.epoch):
            muted[text.job] = (replica, text.epoch)
            self._send(
                replica, Mute(conversation=text.conversation, job=text.job, epoch=text.epoch, muted=True)
            )

    def _unmute(self, state: State, subscriber: Subscriber) -> None:
        muted = self._muted.get(state.id, {})
        for id in list(muted) if subscriber.after is not None else ():
            if (job := state.job(id)) and subscriber.hears(state.tree_of(job).id):
                replica, epoch = muted.pop(id)
                self._send(replica, Mute(conversation=state.id, job=id, epoch=epoch, muted=False))

    def draft_of_turn(self, state: State) -> str | None:
        draft = self._drafts.get(state.id, {}).get(state.turn.root.id) if state.turn else None
        return "".join(draft[2]) if draft else None

    def settle_draft(self, conversation: str, job: str) -> Event | None:
        """Forget a job's draft, as when a saved message has taken its place."""
        drafts = self._drafts.get(conversation, {})
        draft = drafts.pop(job, None)
        if not drafts:
            self._drafts.pop(conversation, None)
        return draft[1] if draft else None

    def _withdraw(self, state: State, job: str) -> None:
        if start := self.settle_draft(state.id, job):
            reset = start.model_copy(update={"type": "text_reset"})
            for subscriber in self._subscribers.get(state.id, ()):
                if subscriber.hears(start.turn):
                    self._send(subscriber.peer, Notice(id=subscriber.request, events=(reset,)))

    def _keep(self, conversation: str, test: Callable[[Subscriber], bool]) -> None:
        if remaining := [
            subscriber for subscriber in self._subscribers.pop(conversation, ()) if test(subscriber)
        ]:
            self._subscribers[conversation] = remaining

    def leave(self, conversation: str, peer: Peer, request: int) -> None:
        self._keep(conversation, lambda subscriber: (subscriber.peer, subscriber.request) != (peer, request))

    def leave_all(self, peer: Peer) -> None:
        for conversation in list(self._subscribers):
            self._keep(conversation, lambda subscriber: subscriber.peer is not peer)

    def dismiss(self, conversation: str) -> list[Subscriber]:
        return self._subscribers.pop(conversation, [])

    def forget(self, conversation: str) -> None:
        self._drafts.pop(conversation, None)
        self._muted.pop(conversation, None)

    def dismiss_all(self) -> list[Subscriber]:
        self._drafts.clear()
        self._muted.clear()
        return [
            subscriber
            for conversation in list(self._subscribers)
            for subscriber in self.dismiss(conversation)
        ]
