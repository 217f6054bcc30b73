"""What falls due by the clock: a note, a workflow's sleep, the pause before a retry, and an expiry."""

from collections.abc import Iterator

from callboard.journal import records as r
from callboard.messages.envelopes import AlarmBody, Envelope
from callboard.messages.requests import Skip
from callboard.supervisor.routing import budgets, compensation, transfers, waits
from callboard.supervisor.routing.job_tree import JobTree
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart


def next_due(state: State) -> float | None:
    times = [note.due for note in state.timers.values()]
    for tree in state.trees:
        if tree.due:
            times.append(tree.due[0][0])
        if tree.ends_at and not tree.is_active:  # While it runs, its own clock bounds it.
            times.append(tree.ends_at)
        if tree.waits:
            times += (awaited.expires_at for awaited, _ in tree.waits.values())
    return min(filter(None, times), default=None)


def fire(state: State, chart: Chart) -> Iterator[r.Record]:
    yield from waits.expire(state)
    for work in compensation.running(state):
        if not work.is_active and (work.ends_at or 0) <= state.now:
            yield from transfers.send_back(state, work.root, "failed", compensation.too_slow())
    for tree in state.trees:
        yield from _wake_jobs(state, tree, chart, state.now)
    for note in sorted(state.timers.values(), key=lambda note: note.due or 0):
        if (note.due or 0) <= state.now:
            yield r.FellDue(turn=note.turn)


def skip(state: State, wanted: Skip, chart: Chart) -> Iterator[r.Record]:
    for tree in [tree for tree in state.trees if tree.id == wanted.turn]:
        if wanted.expire in tree.waits:
            yield waits.expiry(tree.waits[wanted.expire][0])
        elif (
            not wanted.expire
            and tree.due
            and not tree.is_active
            and tree.waits.keys() <= {*wanted.unanswered}
        ):
            yield from _wake_jobs(state, tree, chart, tree.due[0][0])


def _wake_jobs(state: State, tree: JobTree, chart: Chart, until: float) -> Iterator[r.Record]:
    while tree.due and tree.due[0][0] <= until:
        id = tree.due[0][1]
        job = tree.jobs[tree.timers[id][1]]
        if id == job.id:
            yield r.AttemptBegan(job=id)
            yield from budgets.first_permit_if_any(state, job, chart)
        else:
            alarm = Envelope(
                id=f"{id}.alarm",
                cause=id,
                conversation=state.id,
                sender=job.agent,
                recipient=job.agent,
                body=AlarmBody(call=id),
            )
            yield r.Posted(envelope=alarm)
