"""Where an item stands, once its background work and the turns that this starts have come to rest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from callboard.messages import requests as q
from callboard.messages.errors import BATCH_SPENT, BATCH_STOPPING_CODES, NOTHING_TO_RETRY, TurnFailed
from callboard.messages.events import Assignment, Reply
from callboard.messages.quotas import QUOTA_SPENT
from callboard.messages.usage import Usage
from callboard.runtime.conversation import Conversation

Ending = Reply | TurnFailed
STOPPING_CODES = (*BATCH_STOPPING_CODES, QUOTA_SPENT)


@dataclass(frozen=True)
class Standing:
    ending: Ending
    usage: Usage
    turns: Sequence[str]
    """The item's own, up to the one with this ending."""
    outlines: Sequence[q.TurnOutline] = ()
    """Of all turns, if they had to be read."""
    can_retry: bool = True


async def ending_of(chat: Conversation, turn: str) -> Ending:
    try:
        return await chat.wait(turn)
    except TurnFailed as failure:
        return failure


async def standing_of(
    chat: Conversation, first: str, seen: Mapping[str, Ending], *, may_have_work: bool = False
) -> Standing:
    """Waits for all of the item but its timers and people. `seen` has the endings of this run's turns."""
    endings = {first: seen.get(first) or await ending_of(chat, first), **seen}
    summary = await chat.summary()
    # Since an earlier run, its background work may have been cancelled without a trace in the summary.
    if summary.turns == 1 and not summary.background and not (may_have_work and await _had_work(chat)):
        return Standing(endings[first], summary.usage, [first])
    while True:
        # In this order, all the work that an ended turn has started is listed.
        outlines, assignments = await chat.ask(q.ListTurns()), await chat.assignments()
        own = _own(first, outlines, [(one.id, one.turn) for one in assignments if one.background])
        # What waited for a person may have got its answer since.
        news = {id: await ending_of(chat, id) for id in own if id not in endings or _waits(endings[id])}
        if all(_waits(ending) and ending == endings.get(id) for id, ending in news.items()):
            break
        endings |= news
    summary = await chat.summary()
    usage = summary.usage if len(own) > 1 else endings[first].usage
    ending, turns = endings[first], [first]
    for turn in outlines[1:]:
        has_failed = isinstance(ending, TurnFailed)
        if turn.joined or (turn.id not in own and not has_failed):
            continue
        # A model that hears of its background work still sees the item. A workflow would start afresh.
        goes_on = turn.id in own and (turn.is_retry or summary.agent in chat._chart.with_model)
        if isinstance(ending, TurnFailed) and not goes_on:
            return Standing(_overtaken(ending), usage, turns, outlines, can_retry=False)
        if isinstance(ending, Reply) and ending.status != "done":
            break
        if turn.began or turn.ending != "cancelled":  # Or else nobody has heard the outcome.
            ending = _cause(endings[turn.id], ending)
            turns.append(turn.id)
    ending = _with_waits(ending, (endings[id] for id in own))
    if isinstance(ending, Reply) and ending.status == "done":
        works = [one for one in assignments if one.id in own]
        if work := _stopped(works):
            failure = _unfinished(work, ending, is_news=first in seen)
            return Standing(failure, usage, turns, outlines, can_retry=False)
        cancelled = [one.id for one in works if one.status == "cancelled" and one.id not in turns]
        if cancelled and await _ended_at(chat, cancelled) > await _ended_at(chat, turns[-1:]):
            # Nobody in the team has heard of it, so the answer still says that it is under way.
            ending = ending.model_copy(update={"status": "cancelled", "approvals": (), "pending": ()})
    return Standing(ending, usage, turns, outlines)


async def _had_work(chat: Conversation) -> bool:
    return any(one.background for one in await chat.assignments())


def _stopped(works: Sequence[Assignment]) -> Assignment | None:
    """Background work that failed for a cause that stops the batch, and that no later turn gave again."""
    newest = {one.worker: one.turn for one in works}
    for work in works:
        if work.tool or work.turn != newest[work.worker]:
            continue
        is_spent = work.code == "limit" and BATCH_SPENT in (work.result or "")
        if is_spent or work.code in STOPPING_CODES:
            return work
    return None


def _unfinished(work: Assignment, reply: Reply, *, is_news: bool) -> TurnFailed:
    """A cause from an earlier run must not stop this one."""
    error = TurnFailed(
        f"The item's background worker {work.worker!r} was stopped, and cannot be resumed. To run the item "
        f"again, give it a new key, or give the batch a new name. It failed with: {work.result}",
        code=work.code if is_news else None,
    )
    error.turn, error.usage = reply.id, reply.usage
    return error


async def _ended_at(chat: Conversation, turns: Sequence[str]) -> int:
    endings = [await chat.ask(q.Wait(turn=turn)) for turn in turns]
    return max((ending and ending.seq) or 0 for ending in endings)


def _own(first: str, outlines: Sequence[q.TurnOutline], works: Sequence[tuple[str, str]]) -> dict[str, None]:
    """The ids of the item's turns and background work. Such work gives its id to the turn that it starts."""
    following: dict[str, list[str]] = {}
    for work, turn in works:
        following.setdefault(turn, []).append(work)
    for before, after in pairwise(one for one in outlines if not one.joined):
        if after.is_retry:
            following.setdefault(before.id, []).append(after.id)
    own = [first]
    for id in own:
        own += following.pop(id, ())
    return dict.fromkeys(own)


def _waits(ending: Ending) -> bool:
    return isinstance(ending, Reply) and ending.status == "waiting"


def _with_waits(ending: Ending, others: Iterable[Ending]) -> Ending:
    waiting = [one for one in others if isinstance(one, Reply) and _waits(one)]
    if isinstance(ending, TurnFailed) or not waiting:
        return ending
    approvals = {one.id: one for reply in waiting for one in reply.approvals}
    pending = {one.id: one for reply in waiting for one in reply.pending}
    waits = {"approvals": tuple(approvals.values()), "pending": tuple(pending.values())}
    return ending.model_copy(update={"status": "waiting", "output": None, **waits})


def _cause(ending: Ending, earlier: Ending) -> Ending:
    """The retry of a message that was blocked or refused does not say why it was."""
    is_mute = isinstance(ending, TurnFailed) and str(ending) == NOTHING_TO_RETRY
    return earlier if is_mute and isinstance(earlier, TurnFailed) else ending


def _overtaken(cause: TurnFailed) -> TurnFailed:
    """Without the cause's code, since a quota that ran out in an earlier run must not stop this one."""
    error = TurnFailed(
        "The item cannot be retried, because its conversation has gone on since it failed. To run it again, "
        f"give it a new key, or give the batch a new name. It failed with: {cause}"
    )
    error.turn, error.usage = cause.turn, cause.usage
    return error
