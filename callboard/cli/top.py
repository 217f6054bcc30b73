"""`callboard top`: why is it slow now?"""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Annotated

import typer
from rich.text import Text

from callboard.cli.cluster import ClusterOption, NameArgument, WatchOption, show
from callboard.cli.options import JsonOption, seconds_in
from callboard.cli.text import aligned, counted, duration, one_line
from callboard.messages.timings import Queue, Timing
from callboard.messages.values import Value
from callboard.runtime.blocking import BlockingRuntime

_QUEUES = 15
_CAUSES = {
    "limit": "the limit of {}",
    "rate_limit": "a pause after 429 from {}",
    "quota": "{}",
    "replica": "a replica of {}",
    "turn": "an earlier turn, with {}",
    "scheduler": "room beside live turns ({})",
    "model": "the model of {}",
    "tool": "the tool {}",
}
_KINDS = ("turn", "waiting", "first_token", "model", "tool")


class Activity(Value):
    queues: list[Queue]
    timings: list[Timing]
    failures: list[Timing]
    """Those of the timings that have an error, by that."""


def top(
    name: NameArgument,
    since: Annotated[str, typer.Option(metavar="AGE", help="How far back the latencies go.")] = "5m",
    address: ClusterOption = None,
    watch: WatchOption = False,
    json: JsonOption = False,
) -> None:
    """Show what waits in a deployed team, for what and for whom, with recent latencies and failures."""
    span = timedelta(seconds=min(seconds_in("--since", since), 1e9))
    with BlockingRuntime.attach(name, address=address) as runtime:
        show(
            lambda: activity_of(runtime, span),
            lambda one: Text("\n".join(lines_of(one, since))),
            watch=watch,
            json=json,
        )


def activity_of(runtime: BlockingRuntime, span: timedelta) -> Activity:
    failures = [one for one in runtime.timings(since=span, by=("agent", "name", "error")) if one.error]
    return Activity(queues=runtime.queues(), timings=runtime.timings(since=span), failures=failures)


def lines_of(activity: Activity, since: str) -> Iterator[str]:
    yield from _queue_lines(activity.queues)
    yield ""
    if not activity.timings:
        yield f"Nothing has ended in the last {one_line(since)}."
        return
    rows = [("AGENT", f"LAST {one_line(since)}", "NAME", "COUNT", "MEDIAN", "P95", "FAILURES")]
    for one in sorted(activity.timings, key=lambda one: (one.agent or "", _KINDS.index(one.kind))):
        own = (f for f in activity.failures if (f.kind, f.agent, f.name) == (one.kind, one.agent, one.name))
        failures = ", ".join(f"{failure.count:,} {failure.error}" for failure in own)
        figures = (f"{one.count:,}", duration(one.median), duration(one.p95), failures or "-")
        rows.append(
            (one_line(one.agent or ""), one.kind.replace("_", " "), one_line(one.name or "-"), *figures)
        )
    yield from aligned(rows)


def _queue_lines(queues: Sequence[Queue]) -> Iterator[str]:
    """One line for each thing that is waited for, with those who have the most waiting."""
    causes: dict[str, list[Queue]] = {}
    for one in queues:
        causes.setdefault(one_line(_CAUSES[one.waits_for].format(one.what)), []).append(one)
    rows = [("WAITING", "LONGEST", "FOR", "WHO")]
    for cause, parts in list(causes.items())[:_QUEUES]:
        most = sorted((one for one in parts if one.whom), key=lambda one: -one.count)
        who = [f"{one_line(one.whom, 50)} ({one.count:,})" for one in most[:3]]
        who += [f"and {counted(len(most) - 3, 'other')}"] if len(most) > 3 else []
        rows.append(
            (f"{sum(one.count for one in parts):,}", duration(parts[0].seconds), cause, ", ".join(who))
        )
    yield from aligned(rows) if causes else ["Nothing waits."]
    if len(causes) > _QUEUES:
        yield f"And {len(causes) - _QUEUES:,} shorter waits. --json has them all."
