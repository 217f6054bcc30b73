"""Going on from a turn that has failed."""

from collections.abc import Iterator

from callboard.journal import records as r
from callboard.messages.errors import Blocked, Conflict
from callboard.messages.requests import Retry
from callboard.messages.usage import BatchTag
from callboard.supervisor.routing import outlines, turns
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart


def begin(state: State, retry: Retry, chart: Chart) -> Iterator[r.Record]:
    if retry.turn in state.retries:
        return
    check(state, retry)
    origin, batch = retry.traceparent or retry.job, retry.batch or _batch_of_failure(state)
    yield r.Reopened(turn=retry.turn, origin=origin, batch=batch, gives_way=retry.gives_way)
    if batch and not retry.batch:  # No caller has admitted it, so its job must ask for a permit.
        yield r.Opened(job=retry.job)
    else:
        yield from turns.open_job(state, retry.job, chart)


def _batch_of_failure(state: State) -> BatchTag | None:
    return state.batch if state.last_turn in state.batch_turns else None


def check(state: State, retry: Retry) -> None:
    if retry.turns not in (None, len(state.turns) - len(state.joined)):
        raise Conflict(f"Conversation {state.id!r} has gone on since it failed.")
    if state.knows(retry.turn):
        raise Conflict(f"{retry.turn!r} is the id of a message in conversation {state.id!r}. Choose another.")
    turns.check_open(state)
    if not (failure := state.failure):
        raise Conflict(
            f"There is nothing to retry: the newest turn of conversation {state.id!r} has not failed."
        )
    if state.last_turn in state.notes and not outlines.began(state, state.last_turn):
        raise Conflict(f"A retry cannot bring back the note that was not passed on: {failure.message}")
    if retry.gives_way and not retry.batch and (batch := _batch_of_failure(state)) and batch.max_cost:
        # Only its batch starts no more items at once than the budget allows.
        raise Conflict(f"It is an item of batch {batch.name!r}, which has a max_cost. Run the batch again.")
    if failure.kind == Blocked.__name__ and not failure.code:
        # Format 1 does not say whether it was the message, without which the model must not go on.
        raise Conflict(
            f"A guardrail blocked the newest turn of conversation {state.id!r}. Send a new message."
        )
