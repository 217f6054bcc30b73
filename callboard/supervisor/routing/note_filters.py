"""A note from one member's work reaches another only through the filters of the handoffs between them.

A filter runs in its sender, so each such handoff on the way takes an internal job.
"""

from collections.abc import Iterator
from dataclasses import replace

from callboard.journal import records as r
from callboard.messages.envelopes import USER, AssignmentLimits, Envelope, MessageBody
from callboard.messages.errors import Problem, TurnFailed
from callboard.messages.transcript import Entry
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart


def next_edge(state: State, queued: r.Queued, chart: Chart) -> tuple[str, str] | None:
    """The next filtered handoff on the note's way to the member in control."""
    member = queued.holder
    reader = state.control if state.control in chart.names else chart.first  # Who is about to take over.
    while member and member not in (reader, state.control) and member in state.left_by:
        target, was_filtered = state.left_by[member]
        edges = (edge for agent in chart.agents if agent.name == member for edge in agent.handoffs)
        if was_filtered or any(edge.filter for edge in edges if edge.target == target):
            return member, target
        member = target
    return None


def filter_first(state: State, chart: Chart) -> Iterator[r.Record]:
    """For the head of the queue, once it is to be taken. Until then control may move on."""
    while state.queue and (edge := next_edge(state, state.queue[0], chart)):
        turn = state.queue[0].turn
        if any(
            work.root.internal == "filter" and work.started_in == turn for work in state.background.values()
        ):
            return
        if edge[0] in chart.names:
            limits = AssignmentLimits.of(replace(chart.limits, tokens=None, cost=None))
            id = f"filter_{state.internal_jobs + 1}"
            yield r.FilteringBegan(job=id, turn=turn, agent=edge[0], target=edge[1], limits=limits)
            return
        gone = TurnFailed(f"The note must pass a filter of {edge[0]!r}, which is no longer in the team.")
        yield r.Withdrawn(turn=turn, problem=Problem.of(gone))


def end(state: State, job: JobState, passed: str, failure: str | None) -> Iterator[r.Record]:
    """`passed` is the id of the entry that the filter made of the note. Without one, its sender keeps it."""
    assert job.task
    turn = state.tree_of(job).started_in
    yield r.InternalEnded(job=job.id)
    for queued in [queued for queued in state.queue if queued.turn == turn]:
        if passed:
            yield r.NotePassed(turn=queued.turn, entry=passed, holder=job.task.task)
        else:
            yield r.Withdrawn(turn=queued.turn, problem=Problem.of(TurnFailed(failure)) if failure else None)
            if not _holds_earlier_firing(state, job.agent, queued):
                yield from leave_for(state, job.agent, queued.entry)


def _holds_earlier_firing(state: State, member: str, queued: r.Queued) -> bool:
    """A schedule must not fill the inbox of a member that is long out of control."""
    if not (queued.schedule and member in state.sessions):
        return False
    unread = (state.entries[id] for envelope in state.sessions[member].inbox for id in envelope.transcript)
    return any((one.role, one.text) == ("note", queued.entry.text) for one in unread)


def leave_for(state: State, member: str, note: Entry) -> Iterator[r.Record]:
    """A note that starts no turn. The member finds it when it next has control."""
    note = note.model_copy(update={"position": state.position + 1})
    yield r.Stored(entries=(note,))
    body = MessageBody(transcript=(note.id,), is_aside=True)
    yield r.Posted(
        envelope=Envelope(
            id=f"{note.id}.message",
            cause=note.id,
            conversation=state.id,
            sender=USER,
            recipient=member,
            body=body,
        )
    )
