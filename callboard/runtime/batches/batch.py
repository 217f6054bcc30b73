"""Many conversations at once. The store is a batch's only state: each item's conversation has a fixed id."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Literal, get_args

from callboard.messages import bounds
from callboard.messages import requests as q
from callboard.messages.errors import (
    Busy,
    CallboardError,
    ClusterError,
    Conflict,
    InvalidInput,
    StoreError,
    TeamError,
    TurnFailed,
    batch_spent,
)
from callboard.messages.events import Event, Reply
from callboard.messages.usage import Usage
from callboard.messages.values import new_id
from callboard.runtime import inputs
from callboard.runtime.asking import Asker
from callboard.runtime.batches.budget import BatchBudget
from callboard.runtime.batches.items import (
    Item,
    ItemTurn,
    Occurrences,
    Outcome,
    PaddedItem,
    content_of,
    conversation_of,
    rerun_of,
    turn_id,
)
from callboard.runtime.batches.standing import STOPPING_CODES, Ending, Standing, standing_of
from callboard.runtime.conversation import Conversation
from callboard.team.checks import check_choice, check_count, check_dollars
from callboard.team.team import Team, check_prices

MOST_CONCURRENT = bounds.RUNNING_TURNS // 2
"""Leaves room for live conversations."""
_BUSY_SECONDS = 300


IfEdited = Literal["refuse", "keep", "rerun"]


class TeamEdited(Conflict):
    """The batch has an answer from another version of the team."""


class KeyReused(Conflict):
    """The batch has run an item with this key and other content."""


def check_batch(
    team: Team | None, name: str, concurrency: int, max_cost: float | None, if_edited: IfEdited = "refuse"
) -> None:
    bounds.check_id("batch", name)
    try:
        check_choice("if_edited", if_edited, get_args(IfEdited))
        check_count("concurrency", concurrency, least=1)
        if max_cost is not None:
            check_dollars("max_cost", max_cost)
    except TeamError as error:
        raise InvalidInput(str(error)) from None
    if concurrency > MOST_CONCURRENT:
        raise InvalidInput(f"concurrency is at most {MOST_CONCURRENT:,}, not {concurrency:,}.")
    if max_cost and team:
        check_prices(team, "max_cost")


def check_items(items: Any, *kinds: type) -> None:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, kinds):
        raise InvalidInput(f"A batch takes a list or an iterator of items, not a {type(items).__name__}.")


@dataclass
class _ItemRun:
    chat: Conversation
    took_a_turn: bool = False


class Batch:
    """One run. Its owner adds an item whenever it `has_room`, and takes the outcomes."""

    def __init__(
        self,
        caller: Asker,
        conversation: Callable[[str], Conversation],
        digest: Callable[[], str | None],
        name: str,
        concurrency: int,
        max_cost: float | None,
        if_edited: IfEdited,
        tenant: str | None,
    ) -> None:
        self._tenant = tenant
        self._digest, self._if_edited = digest, if_edited
        self._caller = caller
        self._conversation = conversation
        self._name, self._concurrency = name, concurrency
        self._budget = BatchBudget(caller, name, max_cost, tenant)
        self._over_budget = str(batch_spent(name, max_cost)) if max_cost else None
        self._occurrences = Occurrences()
        self._added = 0
        self._tasks: set[asyncio.Future[Outcome | None]] = set()
        self._ended: asyncio.Queue[asyncio.Future[Outcome | None] | None] = asyncio.Queue()
        self.stop: CallboardError | None = None
        """What the batch ends with, once the items under way have ended."""

    @property
    def has_room(self) -> bool:
        return not self.stop and len(self._tasks) < self._concurrency

    @property
    def is_idle(self) -> bool:
        return not self._tasks

    async def add(self, given: str | Item) -> None:
        item = given if isinstance(given, Item) else Item(given)
        outcome, self._added = partial(Outcome, self._added, item.key), self._added + 1
        task: asyncio.Future[Outcome | None]
        try:
            task = asyncio.create_task(self._run(outcome, *await self._identify(item)))
        except InvalidInput as error:
            task = asyncio.get_running_loop().create_future()
            task.set_result(outcome(None, None, error, Usage()))
        self._tasks.add(task)
        task.add_done_callback(self._ended.put_nowait)

    async def take(self) -> Outcome | None:
        """Waits for an item to end. None if the batch's stop ended it, or after `wake`."""
        if not (task := await self._ended.get()):
            return None
        self._tasks.remove(task)
        return task.result()

    def wake(self, _: object) -> None:
        self._ended.put_nowait(None)

    async def close(self) -> None:
        """The turns under way go on in the team, and a later run finds them."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._occurrences.close()

    async def _identify(self, item: Item) -> tuple[Conversation, q.Send]:
        if isinstance(item.key, bool) or not isinstance(item.key, str | int | None) or item.key == "":
            raise InvalidInput(f"An item's key must be text or a whole number, not {item.key!r:.80}.")
        make = partial(inputs.message, item.message, attachments=item.attachments, data=item.data)
        send = await asyncio.to_thread(make) if item.attachments else make()
        content = content_of(send, item.bare if isinstance(item, PaddedItem) else None)
        identity = content if item.key is None else f"key {item.key}"
        if (equals := self._occurrences.add(identity)) and item.key is not None:
            raise InvalidInput(f"An earlier item has the key {item.key!r:.80} too. Each needs its own.")
        if self._tenant:  # Another may have a batch of this name.
            identity = f"{self._tenant}\n{identity}"
        chat = self._conversation(conversation_of(self._name, identity, equals))
        return chat, send.model_copy(update={"turn": turn_id(content, self._digest())})

    async def _run(self, outcome: Callable[..., Outcome], chat: Conversation, send: q.Send) -> Outcome | None:
        run, usage = _ItemRun(chat), Usage()
        ending: Reply | CallboardError
        try:
            standing = await self._current_standing(run, send)
            ending, usage = standing.ending, standing.usage
        except CallboardError as failure:
            ending = failure
        if self._note_stop(ending):
            return None
        reply, error = (ending, None) if isinstance(ending, Reply) else (None, ending)
        return outcome(run.chat.id, reply, error, usage, is_from_earlier_run=not run.took_a_turn)

    async def _current_standing(self, run: _ItemRun, send: q.Send) -> Standing:
        """Each time that an item is run again for an edited team, it gets one more conversation."""
        first = run.chat.id
        for number in count(2):
            known = await self._outlines(run.chat)
            standing = (
                await self._go_on(run, send, known[0])
                if known
                else await self._take_turn(run, send, send.turn)
            )
            is_done = isinstance(standing.ending, Reply) and standing.ending.status == "done"
            if run.took_a_turn or not is_done or not (now := self._digest()):
                break
            # Without a digest, as before there were any, nothing is known of an edit.
            if await self._answered_by(run.chat, standing, known) in (None, now):
                break
            following = self._conversation(rerun_of(first, number))
            if self._if_edited != "rerun" and not await self._outlines(following):
                if self._if_edited == "keep":
                    break
                raise TeamEdited(
                    f"Batch {self._name!r} has answers from before the team was edited. To run those items "
                    'again, pass if_edited="rerun": their tools then run again too, with a new ctx.key, and '
                    'repeat what they did. To keep the answers and run only the rest, if_edited="keep".'
                )
            run.chat = following
        return standing

    async def _answered_by(
        self, chat: Conversation, standing: Standing, known: Sequence[q.TurnOutline]
    ) -> str | None:
        """The team that finished the item. Of an older answer, only the one that it was sent to is known."""
        outlines = standing.outlines or (known if known[0].ending else await self._outlines(chat))
        finished_by = {turn.id: turn.finished_by for turn in outlines}
        teams = (finished_by.get(turn) or ItemTurn.of(turn).digest for turn in reversed(standing.turns))
        return next(filter(None, teams), None)

    async def _go_on(self, run: _ItemRun, send: q.Send, first: q.TurnOutline) -> Standing:
        content = ItemTurn.of(send.turn).content
        if ItemTurn.of(first.id).content != content:
            raise KeyReused(
                f"In batch {self._name!r}, this key has already been used with other content. "
                "To run the item again, give it a new key, or give the batch a new name."
            )
        standing = await standing_of(run.chat, first.id, {}, may_have_work=first.called_tools)
        if not (isinstance(standing.ending, TurnFailed) and standing.can_retry):
            return standing
        turn = f"{turn_id(content, self._digest())}_{len(standing.turns) + 1}"
        retry = q.Retry(turn=turn, job=new_id("retry"), traceparent=send.traceparent)
        return await self._take_turn(run, retry, first.id)

    async def _outlines(self, chat: Conversation) -> Sequence[q.TurnOutline]:
        return await chat.ask(q.ListTurns())

    async def _take_turn(self, run: _ItemRun, ask: q.Send | q.Retry, first: str) -> Standing:
        chat, run.took_a_turn = run.chat, True
        ending: Ending
        # The budget learns what an item costs only once its background work has ended too.
        async with self._budget.admitted() as tag:
            if self.stop:
                raise self.stop
            try:
                ending = chat._reply(await self._ask(chat.id, ask.model_copy(update={"batch": tag})))
            except TurnFailed as failure:
                ending = failure
            self._note_stop(ending)  # No other item begins while this one's background work ends.
            return await standing_of(chat, first, {ask.turn: ending})

    async def _ask(self, conversation: str, ask: q.Send | q.Retry) -> Event | None:
        for _ in range(_BUSY_SECONDS):
            with suppress(Busy):
                return await self._caller.ask(conversation, ask)
            await asyncio.sleep(1)
        return await self._caller.ask(conversation, ask)

    def _note_stop(self, ending: Reply | CallboardError) -> bool:
        if isinstance(ending, CallboardError) and self._stops_all(ending):
            self.stop = self.stop or ending
            return True
        return False

    def _stops_all(self, error: CallboardError) -> bool:
        """Whether the next item would fail in the same way."""
        if isinstance(error, TurnFailed):
            return error.code in STOPPING_CODES or str(error) == self._over_budget
        return isinstance(error, Busy | ClusterError | StoreError | TeamError | TeamEdited)


async def outcomes(
    batch: Batch, items: Iterable[str | Item] | AsyncIterable[str | Item]
) -> AsyncGenerator[Outcome]:
    source = aiter(items) if isinstance(items, AsyncIterable) else _as_async(items)

    async def fill() -> bool:
        """Says whether the input has more."""
        while batch.has_room:
            try:
                await batch.add(await anext(source))
            except StopAsyncIteration:
                return False
        return True

    # A task, so that an input that waits for its next item holds back no outcome.
    filling = asyncio.create_task(fill())
    filling.add_done_callback(batch.wake)
    try:
        while True:
            has_more = not batch.stop and (not filling.done() or filling.result())
            if has_more and filling.done() and batch.has_room:
                filling = asyncio.create_task(fill())
                filling.add_done_callback(batch.wake)
            if batch.is_idle and not has_more:
                break
            if outcome := await batch.take():
                yield outcome
        if batch.stop:
            raise batch.stop
    finally:
        filling.cancel()
        await asyncio.gather(filling, return_exceptions=True)
        await batch.close()


async def _as_async(items: Iterable[str | Item]) -> AsyncIterator[str | Item]:
    for item in items:
        yield item
