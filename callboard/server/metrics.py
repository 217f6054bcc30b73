"""Prometheus metrics: this server's requests, and the team's state at the moment of the scrape."""

from collections import Counter as Tally
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from callboard.cluster.lifecycle.status import Status
from callboard.messages.usage import Spending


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

    def render(self, status: Status, approvals: int, pending: int, spending: Iterable[Spending]) -> bytes:
        of_the_team = generate_latest(_Snapshot(status, approvals, pending)) + generate_latest(
            _Totals(spending)
        )
        return generate_latest(self._registry) + of_the_team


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
