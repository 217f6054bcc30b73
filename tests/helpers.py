import asyncio
import inspect
import os

import pytest

from callboard.models.rendering import OPENING


def missing(what):
    """An outside program is not there: a skip on a user's machine, a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def slow(*values):
    """Parameters that are left to CI."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


async def until(condition, seconds=60):
    """Gives the condition's first true value. The time limit only ends a test that would hang."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := (await value if inspect.isawaitable(value) else value):
                return value
            await asyncio.sleep(0.02)


async def collect(events):
    return [event async for event in events]


def echo(request):
    """Plays a model that repeats the results that it was given."""
    return " | ".join(result.text for result in request.results)


def asked(emulator, agent):
    """The requests that one agent made."""
    return [request for request in emulator.requests if request.agent == agent]


def outline(request):
    """What the model saw, as (kind, text) pairs. A call is given by its name, and reasoning is left out.

    So is the opening that the Messages API gets where the user does not speak first.
    """
    seen = [one for one in request.seen if one.kind != "reasoning" and one.text != OPENING]
    return [(one.kind, one.name if one.kind == "call" else one.text) for one in seen]


def everything(request):
    return "\n".join(f"{seen.name or ''} {seen.text}" for seen in request.seen)


async def restart_supervisors(runtime):
    for shard in runtime._open.manager.shards:
        incarnation, old = shard.incarnation, shard.handle._actor
        shard.handle.restart()
        await old.stop(0)
        old._wake.set()  # Ends its heartbeat, as a death would.
        await until(
            lambda shard=shard, incarnation=incarnation: (
                shard.state == "serving" and shard.incarnation != incarnation
            )
        )
