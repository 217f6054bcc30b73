"""All that the console's overview shows, in one answer."""

import asyncio
import math
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict

from callboard.cluster.lifecycle.status import ReleaseStatus
from callboard.messages.quotas import Quota
from callboard.messages.timings import KEPT_SECONDS, Queue, Timing
from callboard.messages.usage import Spending
from callboard.runtime.runtime import Runtime
from callboard.server.context import context_of

router = APIRouter()

_STEPS = 60
_DAYS = 30
_PATIENCE = 3
"""Seconds. The overview is wanted most when a shard is down."""


class _Documented(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class TenantUse(_Documented):
    tenant: str
    quota: Quota | None
    spent: float
    """In its quota's present period, or without one, in this month."""


class Activity(_Documented):
    since: float
    step: int
    """Seconds."""
    steps: list[Timing]
    """Over time. A step in which nothing ended is left out."""
    totals: list[Timing]
    parts: list[Timing]
    """By agent, and by model or tool."""
    failures: list[Timing]
    """Of turns, by error."""
    by_release: list[Timing]
    releases: list[ReleaseStatus]
    queues: list[Queue] | None
    """What waits now. Null if a supervisor does not answer."""


class Overview(_Documented):
    activity: Activity | None
    """Null for staff who are confined to a tenant, since the actors serve all tenants."""
    waiting: dict[str, int]
    """As `/waiting` gives it."""
    days: list[Spending]
    """The last 30."""
    tenants: list[TenantUse]


@router.get("/overview")
async def get_overview(
    request: Request,
    minutes: Annotated[int, Query(ge=1, le=KEPT_SECONDS // 60, description="How far back it goes.")] = 60,
) -> Overview:
    """Turns, failures, latency and cost over time, what waits, the releases, and tenants against quotas."""
    runtime, today = context_of(request).runtime, datetime.now(UTC).date()
    spending = await runtime.usage(by=("tenant",), since=today.replace(day=1))
    tenants = {
        one.tenant: TenantUse(tenant=one.tenant, quota=None, spent=one.known_cost)
        for one in spending
        if one.tenant
    }
    for use in await runtime.quotas():
        tenants[use.tenant] = TenantUse(tenant=use.tenant, quota=use.quota, spent=use.spent)
    return Overview(
        activity=None if runtime.tenant else await _activity(runtime, minutes),
        waiting=(await runtime.waiting())._asdict(),
        days=await runtime.usage(by=("day",), since=today - timedelta(_DAYS - 1)),
        tenants=list(tenants.values()),
    )


async def _activity(runtime: Runtime, minutes: int) -> Activity:
    each = math.ceil(minutes / _STEPS)
    since = (time.time() // (60 * each) + 1 - math.ceil(minutes / each)) * 60 * each
    (steps, totals, parts, errors, by_release), status, queues = await asyncio.gather(
        asyncio.gather(
            runtime.timings(since=since, by=(), minutes=each),
            runtime.timings(since=since, by=()),
            runtime.timings(since=since, by=("agent", "name")),
            runtime.timings(since=since, by=("error",)),
            runtime.timings(since=since, by=("release",)),
        ),
        runtime.status(),
        _queues(runtime),
    )
    return Activity(
        since=since,
        step=60 * each,
        steps=[one for one in steps if one.kind in ("turn", "model")],
        totals=totals,
        parts=parts,
        failures=[one for one in errors if one.kind == "turn" and one.error],
        by_release=[one for one in by_release if one.release],
        releases=list(status.releases),
        queues=queues,
    )


async def _queues(runtime: Runtime) -> list[Queue] | None:
    with suppress(TimeoutError):
        return await asyncio.wait_for(runtime.queues(), _PATIENCE)
    return None
