"""What an agent may ask about the work that it began, answered from the state alone."""

from collections.abc import Iterator

from callboard.journal import records as r
from callboard.messages.events import Assignment
from callboard.messages.steps import Queried
from callboard.messages.waits import Approval
from callboard.supervisor.routing import dialogue, timers, transfers
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.receipts import receipt
from callboard.supervisor.routing.state import Handle, State

_NEWEST_CHARACTERS = 1_000
_ENDINGS = {
    "done": "is done",
    "failed": "has failed",
    "cancelled": "was cancelled",
    "asked": "has asked a question, and waits for your answer",
}


def answer(state: State, job: JobState, asked: Queried) -> Iterator[r.Record]:
    """An agent is told only of what it began itself."""
    handles = dialogue.handles_of(state, job)
    if asked.check is not None:
        if asked.is_message and asked.check in handles:
            text = f"Not sent: {handles[asked.check].worker} is no longer one of your workers."
            yield receipt(state, job, asked.call, "not_run", text)
        elif handle := handles.get(asked.check):
            yield receipt(state, job, asked.call, "ok", _describe_worker(state, handle))
        else:
            yield receipt(state, job, asked.call, "error", dialogue.no_such_handle(state, job, asked.check))
        return
    works = {id: work for id, work in state.works.items() if state.assignments[id].assigner == job.agent}
    works.pop(job.background or "", None)  # It cannot end the work that it is part of.
    notes = {
        id: note for id, note in state.timers.items() if note.is_unprompted and note.entry.author == job.agent
    }
    target = handles[asked.cancel].newest if asked.cancel in handles else asked.cancel
    if target is None:
        supervised = {one.newest: one for one in handles.values()}
        asking = (id for id in supervised if state.assignments[id].status == "asked")
        lines = [
            _describe_worker(state, supervised[id]) if id in supervised else _describe_work(state, id)
            for id in (*works, *asking)
        ]
        lines += (
            f"{id}: {_kind_of(note)}, due in {(note.due or 0) - state.now:.0f} seconds: "
            f"{note.entry.text:.200}"
            for id, note in notes.items()
        )
        yield receipt(state, job, asked.call, "ok", "\n".join(lines) or "You have no work in the background.")
    elif target in works:
        yield from transfers.cancel(state, works[target].root, with_note=False)
        ended = state.assignments[target]
        text = f"{ended.handle}: {ended.result}" if ended.handle else ended.result or ""
        yield receipt(state, job, asked.call, "ok", text)
    elif target in notes:
        yield from timers.withdraw(state, target)
        yield receipt(state, job, asked.call, "ok", "The note was cancelled.")
    else:
        text = f"Error: you have no background work {asked.cancel!r:.80}. It may have ended already."
        yield receipt(state, job, asked.call, "error", text)


def _describe_work(state: State, id: str) -> str:
    work = state.assignments[id]
    return f"{id}: {work.tool or work.worker} ({work.task:.200}) {_standing(state, work)}"


def _describe_worker(state: State, handle: Handle) -> str:
    work, session = state.assignments[handle.newest], state.sessions.get(handle.key)
    seconds = (work.ended_at or state.now) - (work.started_at or state.now)
    cost = f"{work.usage.total_tokens:,} tokens" + (f", ${work.usage.cost:.4f}" if work.usage.cost else "")
    text = (
        f"{work.handle}: {work.worker} ({work.task:.200}) {_standing(state, work)}. "
        f"So far: {seconds:.0f} seconds, {work.usage.model_calls} model calls, {cost}."
    )
    job = state.job(work.id)
    running = (f"{call.tool} (open)" for call in (job.calls.values() if job else ()))
    if tools := ", ".join([*(session.recent_tools if session else ()), *running]):
        text += f" Last tools: {tools}."
    if job and (unread := state.unread(job)):
        text += f" Messages that it has yet to read: {unread}."
    if newest := work.result or (session and session.said and state.entries[session.said].text):
        more = " […]" if len(newest) > _NEWEST_CHARACTERS else ""
        text += f" Newest text: {newest[:_NEWEST_CHARACTERS]}{more}"
    return text


def _standing(state: State, work: Assignment) -> str:
    if not (job := state.job(work.id)):
        return _ENDINGS[work.status]
    tree = state.tree_of(job)
    awaited = [
        "approval"
        if isinstance(one, Approval)
        else f"a result for {one.reference or one.tool or one.agent:.200}"
        for one, asker in tree.waits.values()
        if asker == job.id
    ]
    return f"waits for {', '.join(awaited)}" if awaited else "waits" if tree.is_waiting else "is running"


def _kind_of(note: r.Queued) -> str:
    if not (schedule := note.schedule):
        return "a note"
    rounds = f"cron {schedule.cron}" if schedule.cron else f"every {schedule.every:g} seconds"
    return f"a note that repeats ({rounds}, {schedule.tz or 'UTC'})"
