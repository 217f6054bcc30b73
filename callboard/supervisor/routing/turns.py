"""How turns begin and end. A failure, a limit and a cancellation all end one the same way."""

from collections.abc import Iterator

from callboard.journal import records as r
from callboard.messages.envelopes import MessageBody
from callboard.messages.errors import ConversationClosed, Diverged, Problem
from callboard.supervisor.routing import background, budgets, compensation, note_filters, queueing, transfers
from callboard.supervisor.routing.job_tree import JobState, JobTree
from callboard.supervisor.routing.releases import Releases
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart


def settle(state: State, releases: Releases) -> Iterator[r.Record]:
    """Whatever follows from the state alone: closing, the next turn, queued work, a changed team, a pause."""
    if state.closing and not state.turn and not state.closed:
        yield from close(state)
    for work in list(state.background.values()):
        yield from _find_work(state, work, releases)
    if state.cut_runs:
        yield from compensation.begin_due(state, releases)
    if not state.turn and state.queue and not compensation.agents(state):
        yield from _begin(state, releases.chart())
    if not (turn := state.turn):
        return
    yield from _find_work(state, turn, releases)
    if not state.turn:
        yield from settle(state, releases)
        return
    yield from queueing.pass_to_person(state, releases.chart(turn.release))
    if state.cut_runs:
        yield from compensation.begin_due(state, releases)
    if turn.is_waiting and not (turn.queueing and compensation.agents(state)):
        untold = any(queued.turn not in state.endings for queued in state.queue)
        yield from [r.Paused()] if untold or not turn.paused else ()


def _find_work(state: State, tree: JobTree, releases: Releases) -> Iterator[r.Record]:
    yield from releases.take_over(tree)
    chart = releases.chart(tree.release)
    yield from _admit(state, tree, chart)
    while gone := [id for agent, ids in tree.ready.items() if agent not in chart.names for id in ids]:
        # Workers first, since a return makes its assigner ready.
        for job in sorted((tree.jobs[id] for id in gone), key=lambda job: not job.parent):
            if job.id in tree.jobs:
                yield from _replace(state, job, chart)
        yield from _admit(state, tree, chart)


def _admit(state: State, tree: JobTree, chart: Chart) -> Iterator[r.Record]:
    """Start the queued assignments for which there is room, and whose session is free."""
    # A clean-up that came late would undo what the same workflow has done for its next task.
    held_up = compensation.agents(state) if tree.queueing and not tree.root.internal else ()
    for assigner in [tree.jobs[id] for id in tree.queueing]:
        room = max(budgets.fan_out(tree, assigner, chart.limits), 1)  # An edit may have made it 0.
        while len(assigner.children) - assigner.queued < room:
            free = (
                ids
                for key, ids in assigner.queue.items()
                if not (key in state.sessions and state.sessions[key].busy)
                and tree.jobs[next(iter(ids))].agent not in held_up
            )
            if not (ids := next(free, None)):
                break
            worker = tree.jobs[next(iter(ids))]
            yield r.Admitted(job=worker.id)
            yield from budgets.first_permit_if_any(state, worker, chart)


def _begin(state: State, chart: Chart) -> Iterator[r.Record]:
    yield from note_filters.filter_first(state, chart)
    if not state.queue or note_filters.next_edge(state, state.queue[0], chart):
        return
    queued, agent = state.queue[0], state.control or chart.first
    yield r.Began(agent=agent)
    yield (posted := queueing.post(state, queued, agent))
    yield r.Opened(job=posted.envelope.id)
    yield from budgets.first_permit_if_any(state, state.current.root, chart)


def open_job(state: State, id: str, chart: Chart) -> Iterator[r.Record]:
    yield r.Opened(job=id)
    yield from budgets.first_permit(state, state.current.jobs[id], chart)


def _replace(state: State, job: JobState, chart: Chart) -> Iterator[r.Record]:
    if job.assignment:
        yield from transfers.send_back(state, job, "failed", f"{job.agent} is no longer in the team.")
        return
    unread, is_workflow = _unread_message(state, job), chart.first in chart.workflows
    if state.acted - chart.with_model or (is_workflow and not unread):
        # The turn would be taken from the top, and only an agent that is still there knows what it has done.
        gone = f"{job.agent!r} was working on this turn, and is no longer in the team. Nothing new was done."
        yield from fail(
            state, Problem.of(Diverged(f"{gone} Bring it back under that name, and retry the turn."))
        )
    else:
        # Without the note as its input, a workflow would take up the user's last message again.
        notes = [state.entries[id] for id in unread.transcript[-1:]] if unread and is_workflow else []
        input = next((note.text for note in notes if note.role == "note"), None)
        yield from transfers.take_over(state, job, chart.first, input)
        # Without a permit: the successor asks for one, and any limit is met there.
        yield r.Opened(job=f"{job.id}.takeover")


def _unread_message(state: State, job: JobState) -> MessageBody | None:
    bodies = (envelope.body for envelope in reversed(state.sessions[job.session].inbox))
    return next((body for body in bodies if isinstance(body, MessageBody) and not body.is_aside), None)


def _end(state: State, ending: r.Ended) -> Iterator[r.Record]:
    for job in [job for job in state.current.jobs.values() if not job.parent]:
        yield from transfers.cancel_workers(state, job, is_resumable=ending.status == "failed")
        yield from compensation.cut_short(job, is_resumable=ending.status == "failed")
    yield ending


def cancel(state: State, by: str | None = None, draft: str | None = None) -> Iterator[r.Record]:
    return _end(state, r.Ended(status="cancelled", by=by, draft=draft))


def cancel_current(state: State, by: str | None = None, draft: str | None = None) -> Iterator[r.Record]:
    """The open turn, or else the message that waits only for an internal job."""
    if state.turn:
        yield from cancel(state, by, draft)
    elif state.queue and state.queue[0].entry.role == "user":
        yield r.Withdrawn(turn=state.queue[0].turn, by=by)


def fail(state: State, problem: Problem) -> Iterator[r.Record]:
    return _end(state, r.Ended(status="failed", problem=problem))


def fail_job(state: State, job: JobState, problem: Problem) -> Iterator[r.Record]:
    return transfers.fail_attempt(state, job, problem) if job.assignment else fail(state, problem)


def check_open(state: State) -> None:
    if state.closed:
        raise ConversationClosed(f"Conversation {state.id!r} is closed. Start a new one, or fork this one.")


def close(state: State, by: str | None = None) -> Iterator[r.Record]:
    if state.turn:
        yield from cancel(state, by)
    yield from background.end_all(state)
    problem = Problem.of(
        ConversationClosed(f"Conversation {state.id!r} closed before this message was taken.")
    )
    for queued in list(state.queue):
        yield r.Withdrawn(turn=queued.turn, problem=problem if queued.entry.role == "user" else None)
    yield r.Closed(by=by)
