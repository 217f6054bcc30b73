"""The commands for tenants and for whoever is on call, on a store. The manual's test has a deployment."""

import json

import pytest

from callboard import Queue, Timing
from callboard.cli import top
from callboard.testing import faults

PRICED = """
from callboard import Agent, Model, Price, Team

team = Team(Agent("desk"), name="priced", model=lambda ctx: Model("emulated", price=Price(0, 1_000_000)))
"""


@pytest.mark.slow
def test_a_quota_is_set_shown_met_and_lifted(callboard, folder, emulator):
    (folder / "priced.py").write_text(PRICED)
    emulator.play = lambda _: "hi"
    assert "0.5" in callboard("quota", "priced.py", "--tenant", "acme", "--cost", "0.5").out
    assert callboard("quota", "--tenant", "acme", "--concurrent", "3", "--per", "day").status == 0
    assert callboard("run", "priced.py", "hi", "--tenant", "acme").status == 0
    refused = callboard("run", "priced.py", "hi", "--tenant", "acme")
    assert refused.status == 1 and "has used up its quota" in refused.err
    assert callboard("run", "priced.py", "hi", "--tenant", "bolt").status == 0
    (use,) = json.loads(callboard("quota", "--json").out)
    assert use["quota"] == {"cost": 0.5, "per": "day", "concurrent": 3}
    acme, bolt = json.loads(callboard("usage", "--by", "tenant", "--json").out)
    assert (acme["tenant"], acme["known_cost"], bolt["tenant"]) == ("acme", use["spent"], "bolt")
    assert "has no quota" in callboard("quota", "--tenant", "acme", "--remove").out
    assert "Erased 2 conversations" in callboard("purge", "--tenant", "acme").out


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("quota shop.py --cost 5", "give --tenant"),
        ("quota shop.py --tenant a --cost 5 --remove", "give --tenant"),
        ("quota shop.py --tenant a --cost -5", "0 or more"),
        ("quota shop.py --tenant a --cost 5 --per year", "'day', 'week' or 'month'"),
        ("retry shop.py", "Give --failed"),
        ("retry shop.py --failed --since yesterday", "--since is a number"),
        ("show shop.py -c a --failed", "do not go with -c"),
    ],
)
def test_wrong_arguments_are_refused_before_a_store_is_made(callboard, folder, words, problem):
    finished = callboard(*words.split())
    assert finished.status and problem in finished.err
    assert not (folder / ".callboard").exists()


def test_failed_conversations_are_marked_listed_and_retried(callboard, emulator):
    emulator.play = lambda one: "hi" if one.last.text == "fine" else faults.quota()
    for id in ("a", "b", "fine"):
        callboard("run", "shop.py", id, "-c", id)
    listed = callboard("show", "--failed", "--since", "1h").out.splitlines()[1:]
    assert [(line.split()[0], "failed (quota)" in line) for line in listed] == [("b", True), ("a", True)]
    assert "There are no conversations" in callboard("show", "--error", "auth").out

    requests = len(emulator.requests)
    assert callboard("retry", "--failed", "--dry-run").out.count("would be retried") == 2
    assert len(emulator.requests) == requests
    emulator.play = lambda one: "hi" if one.last.text == "a" else faults.quota()
    finished = callboard("retry", "shop.py", "--failed", "--address", "inline", "--json")
    outcomes = {
        one["conversation"]["id"]: one["outcome"].partition(":")[0] for one in json.loads(finished.out)
    }
    assert (finished.status, outcomes) == (1, {"a": "done", "b": "failed again"})


def test_top_names_each_cause_once_with_those_who_wait_most():
    queues = [
        Queue(waits_for="limit", what="m", whom=f"tenant t{n}", count=n, seconds=10 - n) for n in range(1, 6)
    ]
    figures = {"seconds": 9, "cost": 0, "median": 0.3, "p95": 2, "buckets": ()}
    model = Timing(kind="model", agent="desk", name="m", count=30, failures=2, **figures)
    failure = model.model_copy(update={"error": "unavailable", "count": 2})
    activity = top.Activity(queues=queues, timings=[model], failures=[failure])
    assert [" ".join(line.split()) for line in top.lines_of(activity, "5m")] == [
        "WAITING LONGEST FOR WHO",
        "15 9.00s the limit of m tenant t5 (5), tenant t4 (4), tenant t3 (3), and 2 others",
        "",
        "AGENT LAST 5m NAME COUNT MEDIAN P95 FAILURES",
        "desk model m 30 0.30s 2.00s 2 unavailable",
    ]
