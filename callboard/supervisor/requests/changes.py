"""The requests that change a conversation, or wait for its turns. The router decides what comes of most."""

import asyncio
from collections.abc import Awaitable, Iterable
from functools import partial
from itertools import chain

from callboard.journal.writes import BlobRow, BookmarkRow
from callboard.messages import bounds
from callboard.messages import requests as q
from callboard.messages.blobs import references_in
from callboard.messages.caller_frames import Accepted, BlobsLacking
from callboard.messages.errors import Busy, Conflict, NotFound, StoreError
from callboard.messages.ownership import Ownership
from callboard.messages.transcript import Entry
from callboard.messages.waits import Pending
from callboard.supervisor.requests.table import Call, handles
from callboard.supervisor.routing import compensation, waits
from callboard.supervisor.storage import forks
from callboard.supervisor.storage.blob_store import Target

PAUSE = 0.05
"""Between two looks at a conversation, while a request waits for something in it."""
_CLEAN_UP_SECONDS = 5


@handles(q.Note, "team")
@handles(q.Tell, "team")
@handles(q.Skip, "team")
@handles(q.SetData, "team")
def execute(call: Call, change: q.Change) -> None:
    call.execute(change)


@handles(q.Send, "team")
@handles(q.Retry, "team")
def take_turn(call: Call, request: q.Send | q.Retry) -> None:
    if request.turn not in call.state.turns:
        _check_blobs(call, [request.entry] if isinstance(request, q.Send) else [])
        _check_room(call)
    call.execute(request)
    if call.subscriber:
        call.cache.send(call.subscriber.peer, Accepted(id=call.subscriber.request))
    call.follow(request.turn)


def _check_room(call: Call) -> None:
    """A tenant may take as much as it leaves free, so its flood leaves room for the others."""
    running, tenant = call.supervisor.running, call.state.tenant if call.state.exists else call.whose.tenant
    if (free := bounds.RUNNING_TURNS - len(running)) <= 0:
        raise Busy(f"{bounds.RUNNING_TURNS:,} turns are already running. Try again later.")
    if (
        tenant
        and len(running) >= free
        and sum(one.state.tenant == tenant for one in running.values()) >= free
    ):
        raise Busy(f"Tenant {tenant!r} has its share of the running turns. Try again later.")


@handles(q.TakeOver, "team")
def take_over(call: Call, request: q.TakeOver) -> None:
    call.execute(request)
    call.follow(request.turn)


@handles(q.Import, "team")
def load(call: Call, history: q.Import) -> None:
    _check_blobs(call, history.entries)
    call.execute(history)


def _check_blobs(call: Call, entries: Iterable[Entry]) -> None:
    if lacks := call.store.blobs.lacking(call.state, chain.from_iterable(map(references_in, entries))):
        raise BlobsLacking(lacks)


@handles(q.PutBlob, "team")
def put_blob(call: Call, part: q.PutBlob) -> None:
    if part.job is None or call.state.job(part.job):
        call.store.blobs.put(BlobRow(call.conversation, part.reference, part.part, part.text))
        if not call.state.exists:
            call.store.blobs.strays.add(call.conversation, call.whose)


@handles(q.Wait, "team")
def wait(call: Call, wanted: q.Wait) -> None:
    turn = next(reversed(call.state.turns), None) if wanted.turn is None else wanted.turn
    if turn is None or not call.state.knows(turn):
        raise NotFound(
            f"Conversation {call.conversation!r} has no turn{'' if turn is None else f' {turn!r}'}."
        )
    call.follow(turn)


@handles(q.Watch, "team")
def watch(call: Call, wanted: q.Watch) -> None:
    if subscriber := call.subscriber:
        subscriber.after, subscriber.forever = subscriber.after or 0, wanted.forever
        subscriber.whose = call.whose
    call.follow(None)


@handles(q.Decide, "team")
def decide(call: Call, decision: q.Decide) -> None:
    call.execute(decision)
    call.follow(call.state.settled[decision.approval].turn)


@handles(q.Resolve, "team")
def resolve(call: Call, request: q.Resolve) -> Awaitable[None] | None:
    return _resolve(call, request, waits.deferring(call.state))


def _resolve(call: Call, request: q.Resolve, running: set[str]) -> Awaitable[None] | None:
    """`running` are the deferred calls that had given no reference when the request came."""
    if running & waits.deferring(call.state) and not waits.is_known(call.state, request.pending):
        return call.after(asyncio.sleep(PAUSE), partial(_resolve, call, request, running))
    request = request.model_copy(update={"pending": waits.pending_id(call.state, request.pending)})

    def store() -> None:
        waits.pending_id(call.state, request.pending)  # It may have been deleted meanwhile.
        call.execute(request)
        call.follow(call.state.settled[request.pending].turn)

    pending = waits.open_waits(call.state).get(request.pending)
    if isinstance(pending, Pending) and pending.result_schema and request.error is None:
        return call.after(call.supervisor.result_checks.check(call.state, pending, request), store)
    store()
    return None


@handles(q.Cancel, "team")
@handles(q.Close, "team")
def cancel(call: Call, request: q.Cancel | q.Close) -> Awaitable[None] | None:
    if isinstance(request, q.Cancel):
        request = request.model_copy(update={"draft": call.supervisor.subscribers.draft_of_turn(call.state)})
    call.execute(request)
    return _wait_for_clean_up(call, round(_CLEAN_UP_SECONDS / PAUSE))


def _wait_for_clean_up(call: Call, pauses: int) -> Awaitable[None] | None:
    """A program may end right after a cancel, and a clean-up would then wait for its next start."""
    if pauses and any(work.is_active for work in compensation.running(call.state)):
        return call.after(asyncio.sleep(PAUSE), partial(_wait_for_clean_up, call, pauses - 1))
    return None


@handles(q.Fork, "team")
async def fork(call: Call, request: q.Fork) -> None:
    with call.store.forks.one_more(), call.store.blobs.copying_to(call.conversation) as target:
        try:
            await _fork(call, request, target)
        except StoreError:  # Its copies cannot be erased now, so the next purge does that.
            call.store.blobs.strays.add(call.conversation)
            raise


async def _fork(call: Call, request: q.Fork, target: Target) -> None:
    is_taken, now, blobs = call.state.exists, call.supervisor.clock(), call.store.blobs
    copy = await call.cache.read(forks.make_copy, call.conversation, request, call.whose, now)

    def fill() -> None:
        state = call.state
        if request.id in state.handled:
            return
        if state.exists or target.is_lost or blobs.lacking(state, copy.attachments):
            fate = "already exists" if state.exists else "was deleted meanwhile"
            raise Conflict(f"Conversation {state.id!r} {fate}. Give the fork another id.")
        copy.put_in_place(call.cache, call.cached, request)
        blobs.begun(call.cached, target)

    try:
        if not is_taken:
            await blobs.copy(request.source, target, copy.attachments)
            await blobs.copy_contents(request.source, target, copy.contents)
        await call.inside(fill)
    except (Conflict, NotFound):
        if not is_taken:
            await _erase_copies(call.unconfined(call.conversation))
        raise


async def _erase_copies(call: Call) -> None:
    """Those of a fork that has failed. No purge of their owner would find them."""

    def erase() -> None:
        if not call.state.exists:  # Otherwise they went when the id was taken.
            call.store.blobs.erased(call.conversation)
            call.cache.erase(call.cached)

    await call.inside(erase)
    await _scrub(call, call.cache.committed())


@handles(q.SetBookmark, "writing")
def set_bookmark(call: Call, request: q.SetBookmark) -> None:
    if call.state.exists:  # It may have been erased meanwhile.
        call.cache.write(BookmarkRow(request.digest, request.place))


@handles(q.UpdateSearch, "team", whole_store=True, for_any_tenant=True)
async def index(call: Call, _: object) -> None:
    await call.supervisor.search.before_search(call.supervisor.owns, call.supervisor.clock())


@handles(q.Delete, "writing")
def delete(call: Call, request: q.Delete) -> Awaitable[None] | None:
    state = call.state
    if request.idle_before is not None and (state.trees or state.timers or state.now >= request.idle_before):
        raise Conflict(f"Conversation {state.id!r} is in use.")
    return _erase(call, request)


def _erase(call: Call, request: q.Delete) -> Awaitable[None] | None:
    if supervisor := call.store.supervisor:
        call.execute(q.Close())
        if compensation.agents(call.state):  # It needs what is about to be erased.
            return call.after(asyncio.sleep(PAUSE), partial(_erase, call, request))
        supervisor.let_go(call.conversation)
    call.store.blobs.erased(call.conversation)
    call.cache.erase(call.cached)
    return None if request.in_purge else _scrub(call, call.cache.committed())


async def _scrub(call: Call, erased: Awaitable[None]) -> None:
    await erased
    await call.store.eraser.scrub()


@handles(q.SettleForks, "writing", whole_store=True, for_any_tenant=True)
async def settle_forks(call: Call, _: object) -> None:
    await call.store.forks.wait()


@handles(q.EraseStrays, "writing", whole_store=True, for_any_tenant=True)
async def erase_strays(call: Call, request: q.EraseStrays) -> None:
    if not (supervisor := call.store.supervisor):  # They went when the store was claimed.
        return
    strays = call.store.blobs.strays
    whose = None if request.spares_uploads else Ownership(request.owner, call.whose.tenant)
    for id in await strays.find(whose):
        if supervisor.owns(id):
            other = call.unconfined(id)
            await other.inside(partial(_erase_stray, other))
        else:
            strays.remove(id)


def _erase_stray(call: Call) -> None:
    """A message that is still on its way has its attachments uploaded again."""
    blobs = call.store.blobs
    if call.state.exists:
        blobs.strays.remove(call.conversation)
    elif not blobs.is_target(call.conversation):
        blobs.erased(call.conversation)
        call.cache.erase(call.cached)


@handles(q.EndPurge, "writing", whole_store=True, for_any_tenant=True)
async def end_purge(call: Call, request: q.EndPurge) -> None:
    await call.store.eraser.end_purge(request.owner)
