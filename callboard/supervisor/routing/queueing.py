"""The one way to start a turn. A message, a note and a background outcome all enter the same queue."""

from collections.abc import Iterator
from typing import Any

from callboard.journal import records as r
from callboard.messages import bounds
from callboard.messages.envelopes import USER, Envelope, MessageBody
from callboard.messages.errors import Busy, Problem
from callboard.messages.schedules import Schedule
from callboard.messages.steps import Scheduled
from callboard.messages.transcript import Entry
from callboard.supervisor.routing import note_filters
from callboard.supervisor.routing.job_tree import JobState, JobTree
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart


def enqueue(state: State, turn: str, entry: Entry, *, due: float | None = None, **details: Any) -> r.Queued:
    has_to_wait = due is None and bool(state.turn or state.queue)
    return r.Queued(turn=turn, entry=entry, due=due, is_told=has_to_wait or None, **details)


def own_note(state: State, tree: JobTree, turn: str, note: Entry, **details: Any) -> r.Queued:
    """One that the tree's work has led to. It keeps to that work's limits, and to its member's filters."""
    return enqueue(
        state, turn, note, is_unprompted=True, cause=tree.cause, holder=state.member_of(tree), **details
    )


def schedule(state: State, job: JobState, wanted: Scheduled) -> Iterator[r.Record]:
    """A tool's note. The agent has checked the bounds, but could not know of the jobs beside it."""
    if state.knows(wanted.turn):
        return
    try:
        bounds.check_timers(state.open_notes)
    except Busy as refusal:
        yield r.Withdrawn(turn=wanted.turn, problem=Problem.of(refusal))
    else:
        entry = Entry(id=f"{wanted.turn}.entry", role="note", author=job.agent, text=wanted.text)
        when = timing(state.now, wanted.delay, wanted.schedule)
        yield own_note(state, state.tree_of(job), wanted.turn, entry, is_held=wanted.is_held, **when)


def timing(now: float, delay: float, schedule: Schedule | None) -> dict[str, Any]:
    """As the fields of a queued note."""
    if not schedule:
        return {"due": now + delay if delay else None}
    schedule = schedule.anchored(now, delay)
    return {"due": schedule.first(now), "schedule": schedule if schedule.repeats else None}


def post(state: State, queued: r.Queued, agent: str) -> r.Posted:
    envelope = Envelope(
        id=f"{queued.entry.id}.message",
        cause=queued.turn,
        conversation=state.id,
        sender=USER,
        recipient=agent,
        body=MessageBody(transcript=() if queued.takeover else (queued.entry.id,)),
    )
    return r.Posted(envelope=envelope)


def steering_for(state: State, job: JobState) -> list[r.Queued]:
    return [] if job.assignment else [queued for queued in state.queue if queued.steers]


def steer(state: State, job: JobState) -> Iterator[r.Record]:
    """While the job waits for its permit, so that the messages come after all that its model has said."""
    for queued in steering_for(state, job):
        yield r.Joined(turn=queued.turn)
        yield post(state, queued, job.agent)


def pass_to_person(state: State, chart: Chart) -> Iterator[r.Record]:
    """While a person is to answer, all that arrives is theirs to read. Past the bound it waits as usual."""
    turn = state.current
    if state.queue and any(one.tool is None and job == turn.root.id for one, job in turn.waits.values()):
        for _ in range(bounds.QUEUED_MESSAGES - len(state.session(turn.root.session).inbox)):
            yield from note_filters.filter_first(state, chart)
            if not state.queue or note_filters.next_edge(state, queued := state.queue[0], chart):
                return
            yield r.Joined(turn=queued.turn)
            yield post(state, queued, turn.root.agent)
