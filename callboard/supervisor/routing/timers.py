"""What falls due by the clock: a workflow's sleep, the pause before a retry, and an approval's expiry."""

from collections.abc import Iterator

from callboard.messages.envelopes import AlarmBody, Envelope
from callboard.supervisor.journal import records as r
from callboard.supervisor.routing import approvals, budgets
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart


def next_due(state: State) -> float | None:
    expiry, timer = (
        approvals.next_expiry(state),
        state.turn.due[0][0] if state.turn and state.turn.due else None,
    )
    return min(expiry, timer) if expiry and timer else expiry or timer


def fire(state: State, chart: Chart) -> Iterator[r.Record]:
    yield from approvals.expire(state)
    while (turn := state.turn) and turn.due and turn.due[0][0] <= state.now:
        id = turn.due[0][1]
        job = turn.jobs[turn.timers[id][1]]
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
