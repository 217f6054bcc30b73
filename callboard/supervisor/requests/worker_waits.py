"""What each job waits for, so that a replay can tell one that has stalled from one that is slow."""

from callboard.messages import requests as q
from callboard.messages.envelopes import Answer, CorrectionBody
from callboard.supervisor.requests.table import Call, handles
from callboard.supervisor.routing import queries
from callboard.supervisor.routing.job_tree import JobState, JobTree
from callboard.supervisor.routing.state import State


@handles(q.GetWorkerWaits)
def worker_waits(call: Call, _: object) -> q.WorkerWaits:
    state = call.state
    waits = {
        job.id: _waits_of(state, tree, job)
        for tree in state.trees
        for job in tree.jobs.values()
        if not tree.is_queued(job)
    }
    return q.WorkerWaits(assignments=queries.assignments(state), waits=waits)


def _waits_of(state: State, tree: JobTree, job: JobState) -> q.JobWaits:
    awaited = [one for one, asker in tree.waits.values() if asker == job.id]
    asking = {one.call for one in awaited}
    tools = tuple(ref for ref, one in job.calls.items() if one.started and ref not in asking)
    taken = Answer | CorrectionBody if tools else Answer  # Else a correction waits for the next model call.
    has_news = any(isinstance(one.body, taken) for one in state.session(job.session).inbox)
    return q.JobWaits(
        epoch=job.epoch if job.holder else None,
        can_go_on=has_news if job.holder else job.id in tree.ready.get(job.agent, ()),
        tools=tools,
        answers=tuple(one.id for one in awaited),
        workers=tuple(id for id in job.children.values() if not tree.is_queued(tree.jobs[id])),
        sleeps=any(id != job.id for id in job.timers),
        is_paused=job.id in job.timers,
    )
