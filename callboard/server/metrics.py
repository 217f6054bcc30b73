"""Prometheus metrics: this server's requests, and the team's state at the moment of the scrape."""

from collections import Counter as Tally
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from callboard.cluster.lifecycle.status import Status
from callboard.messages.timings import BOUNDS, Timing
from callboard.messages.usage import Spending

_TIMED = {
    "turn": "A turn, without its waits for people and timers.",
    "first_token": "From a model's request to its first text.",
    "model": "A model call, without its waits.",
    "tool": "A tool's run.",
    "waiting": "A model call's waits for a quota, the model's limits, or its next try.",
}


class Metrics:
    def __init__(self) -> None:
        # Not the global registry, which belongs to the app that mounts this one.
        self._registry = CollectorRegistry()
        self._requests = Counter(
            "callboard_http_requests", "Requests answered.", ["route", "status"], registry=self._registry
        )
        self._seconds = Histogram(
            "callboard_http_first_byte_seconds",
            "Time until an answer began.",
            ["route"],
            buckets=(0.005, 0.025, 0.1, 0.5, 2, 10, 60),
            registry=self._registry,
        )

    def count(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def render(
        self,
        status: Status,
        approvals: int,
        pending: int,
        spending: Iterable[Spending],
        timings: Sequence[Timing],
    ) -> bytes:
        """`timings` are the totals, by agent and error."""
        parts: tuple[Any, ...] = (
            self._registry,
            _Snapshot(status, approvals, pending),
            _Totals(spending),
            _Timings(timings),
        )
        return b"".join(map(generate_latest, parts))


class _Timings:
    """From the store too. The labels are the team's members and the fixed codes of failures."""

    def __init__(self, timings: Sequence[Timing]) -> None:
        self._timings = timings

    def collect(self) -> Iterable[Metric]:
        for kind, about in _TIMED.items():
            own = [one for one in self._timings if one.kind == kind]
            histogram = HistogramMetricFamily(f"callboard_{kind}_seconds", about, labels=["agent"])
            for agent in dict.fromkeys(one.agent or "" for one in own):
                parts = [one for one in own if one.agent == agent]
                counts = accumulate(map(sum, zip(*(one.buckets for one in parts), strict=True)))
                buckets = list(zip([*map(str, map(float, BOUNDS)), "+Inf"], counts, strict=True))
                histogram.add_metric([agent], buckets, sum(one.seconds for one in parts))
            yield histogram
            if kind in ("turn", "model", "tool"):
                failures = CounterMetricFamily(
                    f"callboard_{kind}_failures", "Failures.", labels=["agent", "code"]
                )
                for one in own:
                    if one.error:
                        failures.add_metric([one.agent or "", one.error], one.count)
                yield failures


class _Totals:
    """From the store, so every server of a deployment reports the same, and a restart resets nothing."""

    def __init__(self, spending: Iterable[Spending]) -> None:
        self._spending = spending

    def collect(self) -> Iterable[Metric]:
        labels = ["agent", "model"]
        calls = CounterMetricFamily("callboard_model_calls", "Model calls.", labels=labels)
        unpriced = CounterMetricFamily(
            "callboard_unpriced_calls", "Calls with no known price.", labels=labels
        )
        cost = CounterMetricFamily("callboard_cost_dollars", "What the other calls cost.", labels=labels)
        tokens = CounterMetricFamily("callboard_tokens", "Tokens.", labels=[*labels, "kind"])
        for row in self._spending:
            names = [row.agent or "", row.model or ""]
            calls.add_metric(names, row.usage.model_calls)
            unpriced.add_metric(names, row.unpriced_calls)
            cost.add_metric(names, row.known_cost)
            for kind in ("input", "cached", "output", "reasoning"):
                tokens.add_metric([*names, kind], getattr(row.usage, f"{kind}_tokens"))
        yield from (calls, unpriced, cost, tokens)


class _Snapshot:
    def __init__(self, status: Status, approvals: int, pending: int) -> None:
        self._status = status
        self._approvals = approvals
        self._pending = pending

    def collect(self) -> Iterable[Metric]:
        yield GaugeMetricFamily("callboard_turns_running", "Turns under way.", self._status.running)
        yield GaugeMetricFamily("callboard_queued", "Messages, jobs and calls waiting.", self._status.queued)
        yield GaugeMetricFamily("callboard_approvals_pending", "Undecided approvals.", self._approvals)
        yield GaugeMetricFamily("callboard_calls_pending", "Calls that wait for an answer.", self._pending)
        actors = GaugeMetricFamily("callboard_actors", "Actors.", labels=["role", "name", "state"])
        for kind, number in Tally((one.role, one.name, one.state) for one in self._status.actors).items():
            actors.add_metric(kind, number)
        labels = ["role", "name", "replica"]
        restarts = CounterMetricFamily("callboard_actor_restarts", "Restarts.", labels=labels)
        sessions = GaugeMetricFamily("callboard_actor_sessions", "Sessions in memory.", labels=labels)
        for one in self._status.actors:
            restarts.add_metric([one.role, one.name, str(one.replica)], one.restarts)
            sessions.add_metric([one.role, one.name, str(one.replica)], one.sessions)
        yield from (actors, restarts, sessions)
