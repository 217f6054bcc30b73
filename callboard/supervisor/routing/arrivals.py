"""The part of `apply` that takes a message or a note through the queue into a turn, and ends that turn."""

import hashlib
import json
from typing import Any

from callboard.journal import records as r
from callboard.messages import blobs, exact_json
from callboard.messages.blobs import references_in
from callboard.messages.errors import Conflict, Problem
from callboard.messages.events import Reply
from callboard.messages.releases import name_of_release
from callboard.messages.requests import Note, Send
from callboard.messages.timings import Seconds
from callboard.messages.transcript import Entry
from callboard.messages.usage import BatchTag, Usage
from callboard.messages.values import Data
from callboard.supervisor.routing import jobs
from callboard.supervisor.routing.job_tree import JobTree
from callboard.supervisor.routing.state import State, waits_of

_SAME_TIME = 60
"""Seconds. A note's sender may work out its delay anew for each try."""


def accept(state: State, queued: r.Queued) -> None:
    state.blobs.update(references_in(queued.entry))
    state.digests[queued.turn] = digest_of(queued.entry, queued.data)
    if queued.entry.role == "note":
        state.notes.add(queued.turn)
    if queued.turn in state.withdrawn:
        state.withdrawn.remove(queued.turn)
        state.endings.pop(queued.turn, None)
        state.turns.pop(queued.turn, None)
    if queued.is_unprompted and not queued.holder:  # Format 2 does not name it.
        work = state.assignments.get(queued.turn)
        queued = queued.model_copy(update={"holder": work.assigner if work else queued.entry.author})
    if queued.due is None:
        _enqueue(state, queued, is_told=bool(queued.is_told))
    else:
        state.timers[queued.turn], state.scheduled_at[queued.turn] = queued, state.now
        state.tell("scheduled", None, queued.turn, text=queued.entry.text, due_at=queued.due)


def fall_due(state: State, turn: str) -> None:
    del state.scheduled_at[turn]
    _enqueue(state, state.timers.pop(turn), is_told=bool(state.turn or state.queue))


def fire(state: State, fired: r.Fired) -> None:
    timer = state.timers[fired.timer]
    state.timers[fired.timer] = timer.model_copy(update={"due": fired.next_due})
    if fired.turn:
        entry = timer.entry.model_copy(update={"id": f"{timer.entry.id}@{fired.turn.rpartition('@')[2]}"})
        state.firings[fired.timer] = fired.turn
        state.notes.add(fired.turn)
        firing = timer.model_copy(update={"turn": fired.turn, "entry": entry})
        _enqueue(state, firing, is_told=bool(state.turn or state.queue))


def _enqueue(state: State, queued: r.Queued, *, is_told: bool) -> None:
    state.queue.insert(0 if queued.takeover else len(state.queue), queued)
    state.turns[queued.turn] = len(state.events)
    if is_told:
        state.tell("queued", None, queued.turn, text=queued.entry.text, entry=queued.entry)


def withdraw(state: State, record: r.Withdrawn) -> None:
    turn = record.turn
    waiting = state.timers.pop(turn, None) or next((one for one in state.queue if one.turn == turn), None)
    state.queue = [queued for queued in state.queue if queued.turn != turn]
    state.scheduled_at.pop(turn, None)
    if waiting and turn in state.notes and turn not in state.assignments:
        state.withdrawn.add(turn)
        state.handled.add(waiting.entry.id)  # Or a repeat of its frame would set it again.
    reply = Reply(id=turn, status="cancelled", agent=state.control or "")
    if record.reader:
        reply = Reply(id=turn, status="done", agent=record.reader)
    if record.problem and turn in state.turns:
        state.last_turn = turn
    _conclude(state, reply, record.problem, by=record.by)


def leave_behind(state: State) -> None:
    """A fork takes none of what was queued in its parent."""
    for queued in state.queue:
        if queued.is_told or queued.due:
            _conclude(state, Reply(id=queued.turn, status="cancelled", agent=state.control or ""))
        del state.turns[queued.turn]
        state.notes.discard(queued.turn)
        state.endings.pop(queued.turn, None)
    state.queue = []


def begin(state: State, agent: str) -> None:
    queued = state.queue.pop(0)
    origin = queued.traceparent or queued.entry.id
    state.turn = JobTree(
        queued.turn, state.now, origin, cause=queued.cause or queued.turn, release=state.release
    )
    state.turn.is_from_timer, state.turn.takeover = queued.due is not None, queued.takeover
    state.acted.clear()
    state.control, state.client_tools = agent, queued.client_tools
    # What an item's background work or timer brings back is still the batch's. Format 2 names no cause.
    is_items = queued.cause in state.batch_turns if queued.cause else queued.is_unprompted
    open_turn(state, state.batch if is_items else queued.batch)
    jobs.forget_all(state, state.unfinished)
    _take(state, queued)


def open_turn(state: State, batch: BatchTag | None) -> None:
    turn = state.current
    state.is_batch_spent = False
    if batch:
        state.batch = batch
        state.batch_turns |= {turn.id, turn.cause}
    elif state.batch:
        causes = [work.cause for work in state.background.values()]
        causes += (note.cause or "" for note in (*state.queue, *state.timers.values()))
        if state.batch_turns.isdisjoint(causes):
            state.batch, state.batch_turns = None, set()


def join(state: State, turn: str) -> None:
    queued = state.queue.pop(next(n for n, one in enumerate(state.queue) if one.turn == turn))
    state.joined[turn] = state.current.id
    state.resume(state.current)  # If it still waits, that is said again.
    state.endings.pop(turn, None)
    _take(state, queued)


def _take(state: State, queued: r.Queued) -> None:
    state.unprompted = state.unprompted + 1 if queued.is_unprompted and not queued.schedule else 0
    state.data |= queued.data or {}
    if queued.takeover:
        state.tell("takeover", None, target=queued.takeover.person, by=queued.takeover.by)
        return
    state.position += 1
    entry = queued.entry.model_copy(update={"position": state.position})
    state.entries.add([entry])
    if entry.role == "user":
        state.transcript_ids.append(entry.id)
    state.tell("input" if entry.role == "user" else "note", None, text=entry.text, entry=entry)


def pause(state: State) -> None:
    turn = state.current
    if not turn.paused:
        _conclude(state, _reply(state, status="waiting"))
    turn.paused = True
    for queued in state.queue:
        if queued.turn not in state.endings:
            reply = Reply(id=queued.turn, status="waiting", agent=state.control or "", **waits_of([turn]))
            _conclude(state, reply)


def end(state: State, record: r.Ended) -> None:
    state.resume(state.current)
    for job in reversed(list(state.current.jobs.values())):
        jobs.drop(state, job)
        state.session(job.session).interrupted |= record.status != "done"
    status = "done" if record.status == "done" else "cancelled"
    reply = _reply(state, status=status, text=record.text, output=record.output)
    _conclude(state, reply, record.problem, by=record.by, text=record.draft, exact_output=record.exact)
    if record.digest:
        state.finished_by[reply.id] = record.digest
    state.last_turn = reply.id
    state.usage += reply.usage
    state.cut_takeover, state.turn = state.current.takeover, None
    state.files.pin()


def _reply(state: State, **details: Any) -> Reply:
    turn = state.current
    return Reply(
        id=turn.id,
        agent=state.control or "",
        usage=sum(turn.usage.values(), Usage()),
        usage_by_agent=turn.usage,
        seconds=Seconds(waiting=turn.ms[0] / 1_000, model=turn.ms[1] / 1_000, tools=turn.ms[2] / 1_000),
        release=name_of_release(turn.release) or None,
        **waits_of(tree for tree in state.trees if turn.id in (tree.id, tree.started_in)),
        **details,
    )


def _conclude(state: State, reply: Reply, problem: Problem | None = None, **details: Any) -> None:
    if reply.id in state.notes:
        reply = reply.model_copy(update={"started_by": "note"})
    if problem:
        details |= {"error": problem, "text": problem.message, "usage_by_agent": reply.usage_by_agent}
        details["release"] = reply.release
    else:
        details["reply"] = reply
    state.tell("failed" if problem else "done", None, reply.id, usage=reply.usage, **details)
    state.endings[reply.id] = len(state.events)


def digest_of(entry: Entry, data: Data | None = None) -> str:
    """That of a message with data begins with that of the same message without."""
    said = entry.text
    if entry.attachments:
        references = {url: _reference(url) for url in blobs.large_urls_in(entry)}
        said = json.dumps([said, *map(dict, blobs.with_urls(entry, references).attachments)])
    values = [exact_json.canonical({key: exact_json.loads(one) for key, one in data.items()})] if data else []
    return "".join(hashlib.blake2s(part.encode(), digest_size=8).hexdigest() for part in (said, *values))


def _reference(url: str) -> str:
    """Format 1 has a large attachment itself where later ones have its reference."""
    return url if len(url) < blobs.LARGE_URL else blobs.Digest(blobs.parts_of(url)).reference


def is_repeated_message(state: State, send: Send) -> bool:
    if not state.knows(send.turn):
        return False
    if send.turn in state.notes:
        raise _taken(state, send.turn, "a note or of background work")
    if not state.digests.get(send.turn, "").startswith(digest_of(send.entry, send.data)):
        raise _taken(state, send.turn, "another message")
    return True


def is_repeated_note(state: State, note: Note, now: float) -> bool:
    """The id of a note that was cancelled is free again."""
    if note.turn in state.turns and note.turn not in state.notes:
        raise _taken(state, note.turn, "a message")
    if not state.knows(note.turn) or note.entry.id in state.handled:
        return state.knows(note.turn)
    if note.turn in state.withdrawn:
        return False
    if state.digests.get(note.turn) != digest_of(note.entry):
        raise _taken(state, note.turn, "another note")
    if (timer := state.timers.get(note.turn)) and not _is_same_time(state, timer, note, now):
        raise _taken(state, note.turn, "a note that is due at another time", "Cancel that one first.")
    return True


def _is_same_time(state: State, timer: r.Queued, note: Note, now: float) -> bool:
    schedule, due = note.schedule, timer.due or 0
    if timer.schedule or (schedule and schedule.repeats):
        return bool(schedule and timer.schedule and schedule.is_like(timer.schedule))
    if schedule:
        return abs(due - schedule.first(now)) <= _SAME_TIME
    is_same_delay = abs(due - state.scheduled_at[note.turn] - note.delay) < 1e-3
    return is_same_delay or abs(due - now - note.delay) <= _SAME_TIME


def _taken(state: State, id: str, owner: str, remedy: str = "Choose another.") -> Conflict:
    return Conflict(f"{id!r} is the id of {owner} in conversation {state.id!r}. {remedy}")
