"""What falls due by the clock: a note, a workflow's sleep, the pause before a retry, and an expiry."""

from collections.abc import Iterator
from itertools import count

from callboard.journal import records as r
from callboard.messages.envelopes import AlarmBody, Envelope
from callboard.messages.requests import Skip
from callboard.messages.schedules import Timer
from callboard.supervisor.routing import budgets, compensation, transfers, waits
from callboard.supervisor.routing.job_tree import JobTree
from callboard.supervisor.routing.releases import Releases
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart

_NAME_CHARACTERS = 180
"""Of a schedule's id, in that of a firing. An id has 200 at most."""


def next_due(state: State) -> float | None:
    times = [note.due for note in state.timers.values() if not note.is_held]
    if state.files.uploads:  # An owner's memory has no job whose end would remove these.
        times += (upload.expires_at for upload in state.files.uploads.values() if not upload.job)
    for tree in state.trees:
        if tree.due:
            times.append(tree.due[0][0])
        if tree.ends_at and not tree.is_active:  # While it runs, its own clock bounds it.
            times.append(tree.ends_at)
        if tree.waits:
            times += (awaited.expires_at for awaited, _ in tree.waits.values())
    return min(filter(None, times), default=None)


def fire(state: State, releases: Releases) -> Iterator[r.Record]:
    yield from waits.expire(state)
    for work in compensation.running(state):
        if not work.is_active and (work.ends_at or 0) <= state.now:
            yield from transfers.send_back(state, work.root, "failed", compensation.too_slow())
    for tree in state.trees:
        yield from _wake_jobs(state, tree, releases.chart(tree.release), state.now)
    for note in sorted(state.timers.values(), key=lambda note: note.due or 0):
        if (note.due or 0) <= state.now and not note.is_held:
            yield _fired(state, note) if note.schedule else r.FellDue(turn=note.turn)


def _fired(state: State, timer: r.Queued) -> r.Fired:
    """While its last firing still waits to be read, this one is missed, and becomes one with that."""
    assert timer.schedule
    names = (f"{timer.turn[:_NAME_CHARACTERS]}@{number}" for number in count(len(state.turns) + 1))
    is_missed = _waiting_firing(state, timer.turn) or _is_with_person(state, timer.turn)
    turn = None if is_missed else next(name for name in names if not state.knows(name))
    return r.Fired(timer=timer.turn, turn=turn, next_due=timer.schedule.next(state.now))


def _waiting_firing(state: State, timer: str) -> str | None:
    return next((one.turn for one in state.queue if one.turn == state.firings.get(timer)), None)


def _is_with_person(state: State, timer: str) -> bool:
    """Its last firing has joined the turn that they are to answer."""
    firing = state.firings.get(timer)
    if not state.turn or firing not in state.joined:
        return False
    return any(envelope.cause == firing for envelope in state.session(state.turn.root.session).inbox)


def withdraw(state: State, turn: str, by: str | None = None) -> Iterator[r.Record]:
    for one in filter(None, (_waiting_firing(state, turn), turn)):
        yield r.Withdrawn(turn=one, by=by)


def listed(state: State) -> tuple[Timer, ...]:
    return tuple(
        Timer(
            id=note.turn,
            text=note.entry.text,
            due_at=note.due or 0,
            author=note.entry.author,
            **(note.schedule.model_dump(exclude={"at"}) if note.schedule else {}),
        )
        for note in sorted(state.timers.values(), key=lambda note: note.due or 0)
    )


def skip(state: State, wanted: Skip, releases: Releases) -> Iterator[r.Record]:
    if wanted.fail:
        assignment, problem = wanted.fail
        if (worker := state.job(assignment)) and worker.task:
            yield from transfers.fail_attempt(state, worker, problem)
        return
    for tree in [tree for tree in state.trees if tree.id == wanted.turn]:
        if wanted.expire in tree.waits:
            yield waits.expiry(tree.waits[wanted.expire][0])
        elif (
            not wanted.expire
            and tree.due
            and not (tree.ready or tree.is_timed)  # A job that waits to be cut off is held, but not timed.
            and tree.waits.keys() <= {*wanted.unanswered}
        ):
            yield from _wake_jobs(state, tree, releases.chart(tree.release), tree.due[0][0])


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
