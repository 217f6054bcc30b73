"""Where an item stands, once its background work and the turns that this starts have come to rest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from callboard.messages import requests as q
from callboard.messages.errors import NOTHING_TO_RETRY, TurnFailed
from callboard.messages.events import Reply
from callboard.messages.usage import Usage
from callboard.runtime.conversation import Conversation

Ending = Reply | TurnFailed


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


async def standing_of(chat: Conversation, first: str, seen: Mapping[str, Ending]) -> Standing:
    """Waits for all of the item but its timers and people. `seen` has the endings that are known."""
    endings = {first: seen.get(first) or await ending_of(chat, first), **seen}
    summary = await chat.summary()
    if summary.turns == 1 and not summary.background:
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
        if (
            turn.began or turn.ending != "cancelled"
        ):  # Or else the outcome was withdrawn, and nobody heard it.
            ending = _cause(endings[turn.id], ending)
            turns.append(turn.id)
    return Standing(_with_waits(ending, (endings[id] for id in own)), usage, turns, outlines)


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
