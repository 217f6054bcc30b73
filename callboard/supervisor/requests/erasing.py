"""The requests that erase conversations."""

import asyncio
from collections.abc import Awaitable
from functools import partial

from callboard.messages import requests as q
from callboard.messages.errors import Conflict
from callboard.supervisor.requests.changes import PAUSE
from callboard.supervisor.requests.table import Call, handles
from callboard.supervisor.routing import compensation


@handles(q.Delete, "writing")
def delete(call: Call, request: q.Delete) -> Awaitable[None] | None:
    state = call.state
    if request.idle_before is not None and (state.trees or state.timers or state.now >= request.idle_before):
        raise Conflict(f"Conversation {state.id!r} is in use.")
    return _erase(call, request)


def _erase(call: Call, request: q.Delete) -> Awaitable[None] | None:
    if supervisor := call.store.supervisor:
        supervisor.execute(call.cached, q.Close())
        if compensation.agents(call.state):  # It needs what is about to be erased.
            return call.after(asyncio.sleep(PAUSE), partial(_erase, call, request))
        supervisor.let_go(call.conversation)
    call.store.blobs.forget(call.conversation)
    call.cache.erase(call.cached)
    return None if request.in_purge else _scrub(call, call.cache.committed())


async def _scrub(call: Call, erased: Awaitable[None]) -> None:
    await erased
    await call.store.eraser.scrub()


@handles(q.EndPurge, "writing", whole_store=True)
async def end_purge(call: Call, request: q.EndPurge) -> None:
    await call.store.eraser.end_purge(request.owner)
