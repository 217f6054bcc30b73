"""Reading timings, and setting the releases of a trial side by side."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, get_args

from callboard.cluster.lifecycle.status import ReleaseStatus, Status
from callboard.messages import requests as q
from callboard.messages.errors import CallboardError, InvalidInput
from callboard.messages.timings import KEPT_SECONDS, Timing, TimingGroup
from callboard.runtime.asking import Asker
from callboard.runtime.reading.listing import Moment, seconds_of

_PATIENCE = 2
"""Seconds. Whoever asks how a team is doing must not wait for a shard that is down."""


def timings_query(since: Moment | None, by: Iterable[Any], minutes: int | None) -> q.GetTimings:
    groups: list[Any] = list(by) if isinstance(by, Iterable) and not isinstance(by, str) else [by]
    for group in groups:
        if group not in get_args(TimingGroup):
            raise InvalidInput(
                f"Timings can be grouped by {', '.join(get_args(TimingGroup))}, not {group!r:.80}."
            )
    if minutes is not None and not (type(minutes) is int and 0 < minutes <= KEPT_SECONDS // 60):
        raise InvalidInput(f"minutes is a whole number from 1 to {KEPT_SECONDS // 60}, not {minutes!r:.80}.")
    start = None if since is None else min(seconds_of("since", since), 2.0**40)
    return q.GetTimings(since=start, by=tuple(dict.fromkeys(groups)), minutes=minutes)


async def read_timings(caller: Asker, wanted: q.GetTimings) -> list[Timing]:
    with suppress(TimeoutError):
        await asyncio.wait_for(caller.ask_every_shard(q.StoreTimings()), _PATIENCE)
    return await caller.ask("", wanted)


async def with_trial_figures(caller: Asker, status: Status) -> Status:
    if not (since := next(filter(None, (one.since for one in status.releases)), None)):
        return status
    try:
        found = await asyncio.wait_for(
            read_timings(caller, q.GetTimings(since=since, by=("release",))), 2 * _PATIENCE
        )
    except (TimeoutError, CallboardError):  # The actors' problems say why.
        return status
    return status.model_copy(update={"releases": tuple(_with_figures(one, found) for one in status.releases)})


def _with_figures(release: ReleaseStatus, timings: list[Timing]) -> ReleaseStatus:
    own = {one.kind: one for one in timings if release.since and one.release == release.name}
    figures: dict[str, Any] = {"cost": own["model"].cost} if "model" in own else {}
    if turns := own.get("turn"):
        figures |= {
            "turns": turns.count,
            "failures": turns.failures,
            "median": turns.median,
            "p95": turns.p95,
        }
    return release.model_copy(update=figures)
