"""Conversations with a side-effecting tool, on real Ray, while actors are killed at random.

    python -m benchmarks.chaos [--conversations 1000] [--kills 50] [--shards 1] [--seed 0] [--deploys 0]

The conversations come in waves, and in the midst of each an actor gets SIGKILL. Every agent has one
replica, so nothing can stand in for the victim. A fifth of them go through a workflow, and a fifth
begin background work, a timer and a deferred call, whose result a reader of `runtime.events` brings.
In another fifth a worker with large results is corrected, asks a question and is sent back. In each
wave a schedule also fires four times under a quota, and adds to a file each time.

With `--deploys`, the team is a deployment whose release changes so many times, and the waves go on until it
has. The victims then include replicas that start or retire, and the controller.
A conversation that starts just after the kill measures the time to progress: until the victim's first
step for it is in the journal.
"""

import argparse
import asyncio
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field, fields
from itertools import count
from pathlib import Path

from benchmarks import chaos_dialogue, chaos_releases, chaos_schedules
from callboard import (
    Agent,
    CallboardError,
    Conflict,
    Context,
    Event,
    Quota,
    Runtime,
    Supervision,
    Team,
    ToolFailed,
    Worker,
    WorkflowContext,
    tool,
    workflow,
)
from callboard.cluster.on_ray.host import RayHost
from callboard.messages.peers import shard_of
from callboard.testing import Answer, Emulator, Request, assign, call, transfer

_LOST_AFTER_SECONDS = 120
_FIRST_STEP = {
    "supervisor": "input",
    "triage": "handoff",
    "billing": "tool_call",
    "checkout": "assignment",
    "cases": "tool_call",
    "lead": "assignment",
    "coder": "tool_call",
}
_ROUTES = {"checkout": "checkout", "cases": "cases", "lead": "lead", "coder": "lead", "counter": "counter"}
"""The first word of a message that reaches each of these."""
_STEPS_OF_A_TURN = 16
_NOTES = ("call to charge", "The timer is due", "is done: delivered", "assignment to billing")


@dataclass
class Report:
    conversations: int = 0
    turns_lost: int = 0
    effects_repeated: int = 0
    results_invented: int = 0
    notes_lost_or_repeated: int = 0
    """Background outcomes, timers and outside results that the model did not see exactly once."""
    messages_lost_or_repeated: int = 0
    """Tasks, corrections, answers and follow-ups that a worker did not see exactly once."""
    large_results_lost: int = 0
    firings_lost_or_repeated: int = 0
    turns_that_mixed_releases: int = 0
    outcomes_unknown: int = 0
    """Calls that a kill interrupted and that were reported so, as `on_crash="report"` asks."""
    calls_retried: int = 0
    recoveries: list[tuple[str, float]] = field(default_factory=list)
    """Each victim, and the seconds from its kill to progress."""

    @property
    def passed(self) -> bool:
        return not (
            self.turns_lost
            or self.effects_repeated
            or self.results_invented
            or self.notes_lost_or_repeated
            or self.messages_lost_or_repeated
            or self.large_results_lost
            or self.firings_lost_or_repeated
            or self.turns_that_mixed_releases
        )


def build_team(emulator: Emulator, ledger: Path, release: str | None = None) -> Team:
    async def pay(ctx: Context, key: str) -> str:
        await asyncio.sleep(0.05)
        with ledger.open("a") as file:
            file.write(f"{ctx.conversation_id} {key}\n")
        await asyncio.sleep(0.05)
        return "charged"

    async def charge(ctx: Context) -> str:
        """A service without idempotency keys: every run is an effect."""
        return await pay(ctx, os.urandom(8).hex())

    @tool(on_crash="retry")
    async def charge_by_key(ctx: Context) -> str:
        """A service with them: every new key is an effect."""
        return await pay(ctx, ctx.key)

    @workflow(workers=["billing"], tools=[charge])
    async def checkout(ctx: WorkflowContext, message: str) -> str:
        quotes = [ctx.assign("billing", f"quote {number}") for number in range(3)]
        # A replay that took the quotes in another order would not match its record.
        cheapest, *_ = [await quote for quote in asyncio.as_completed(quotes)]
        racers = [
            asyncio.create_task(one) for one in (ctx.assign("billing", f"confirm {cheapest}"), ctx.sleep(600))
        ]
        for loser in (await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED))[1]:
            loser.cancel()
        with suppress(ToolFailed):
            await ctx.call(charge)
        return "checked out"

    @tool(on_crash="retry")
    def remind(ctx: Context) -> str:
        return ctx.schedule("The timer is due.", delay=0.2)

    @tool(deferred=True, background=True, on_crash="retry")
    def ship(ctx: Context) -> str:
        return ctx.key

    return Team(
        Agent("triage", handoffs=["billing", "checkout", "cases", "lead", "counter"]),
        Agent(
            "cases",
            tools=[tool(charge, background=True), remind, ship],
            workers=[Worker("billing", background=True)],
        ),
        checkout,
        Agent("billing", tools=[charge, charge_by_key]),
        *chaos_dialogue.agents(emulator, tool(charge)),
        chaos_schedules.agent(),
        name="chaos",
        model=emulator.model(),
        hooks=[chaos_releases.noting(release, ledger.with_name("releases"))] if release else [],
    )


def play(request: Request) -> Answer:
    if request.agent == "counter":
        return chaos_schedules.play(request)
    if request.agent in ("lead", "coder"):
        return (chaos_dialogue.play_lead if request.agent == "lead" else chaos_dialogue.play_coder)(request)
    if request.agent == "cases" and len(request.texts("call")) == 0:
        return Answer(
            calls=[call("charge"), call("remind"), call("ship"), assign("billing", "audit")], delay=0.05
        )
    if request.agent == "cases":  # Says what it has been shown, for the audit.
        return Answer(
            " ".join(text.split("\n")[1] for text in request.texts("user")[1:]) or "On it.", delay=0.02
        )
    if request.results:
        return Answer(request.results[0].text, chunk_delay=0.01)
    wanted = request.texts("user")[0].split()[0]
    if request.agent == "triage":
        step = transfer(_ROUTES.get(wanted, "billing"))
    elif wanted in ("checkout", "cases"):
        return Answer(request.last.text[-7:], delay=random.uniform(0.02, 0.08))
    else:
        step = call(wanted)
    return Answer(calls=[step], delay=0.05)


class Storm:
    def __init__(self, runtime: Runtime, shards: int, seed: int) -> None:
        self.turns: dict[str, list[Event]] = {}
        self.recoveries: list[tuple[str, float]] = []
        self.told: set[str] = set()
        self.never_parked: set[str] = set()
        self.firings_lost_or_repeated = 0
        self._runtime = runtime
        self._shards = shards
        self._random = random.Random(seed)
        self._ids = (f"case-{number}" for number in count())
        self._steps = 0

    async def wave(self, size: int) -> None:
        await self._runtime.ready()
        status = await self._runtime.status()
        victims = [(one.name, one.replica, one.pid) for one in status.actors if one.pid]
        name, replica, pid = self._random.choice(
            victims + [("controller", 0, status.keeper_pid)] * bool(status.keeper_pid)
        )
        assert pid
        counting = asyncio.create_task(
            chaos_schedules.firings_lost_or_repeated(self._runtime, f"count-{next(self._ids)}")
        )
        moment = self._steps + self._random.randrange((size - 1) * _STEPS_OF_A_TURN)
        turns = [asyncio.create_task(self._converse(next(self._ids), n * 0.02)) for n in range(size - 1)]
        while self._steps < moment and not all(turn.done() for turn in turns):
            await asyncio.sleep(0.002)

        with suppress(ProcessLookupError):  # Its release has just ended.
            os.kill(pid, signal.SIGKILL)
        killed = time.time()
        shard = replica if name == "supervisor" else 0
        probe = next(id for id in self._ids if shard_of(id, self._shards) == shard)
        await asyncio.gather(
            self._converse(probe, 0, _ROUTES.get(name, "charge") if name in _FIRST_STEP else "charge"),
            *turns,
        )
        self.firings_lost_or_repeated += await counting
        own = (event for event in self.turns[probe] if name in ("supervisor", event.agent))
        steps = (event.at for event in own if event.type == _FIRST_STEP.get(name))
        self.recoveries.append((name, (next(steps, None) or float("inf")) - killed))

    async def _converse(self, id: str, delay: float, wanted: str | None = None) -> None:
        events = self.turns[id] = []
        wanted = wanted or self._random.choice(["charge", "charge_by_key", "checkout", "cases", "lead"])
        self.never_parked.update([id] if wanted.startswith("charge") else [])
        tell_at = self._random.randrange(5, 45)
        await asyncio.sleep(delay)
        with suppress(CallboardError, TimeoutError):  # The audit finds the turn without an ending.
            async with asyncio.timeout(_LOST_AFTER_SECONDS):
                chat = self._runtime.conversation(id)
                await chat.post(f"{wanted} please")
                async with aclosing(chat.events(follow=True)) as followed:
                    async for event in followed:
                        if event.seq:
                            events.append(event)
                            self._steps += 1
                        if wanted == "lead" and event.seq == tell_at:
                            with suppress(Conflict):  # The worker has just ended.
                                await chat.tell("coder-1", chaos_dialogue.TELL)
                                self.told.add(id)
                        if event.type in ("done", "failed") and _notes_in(events) >= _notes_owed(events):
                            break

    async def bring_results(self) -> None:
        """Twice each, as a webhook may."""
        async for event in self._runtime.events():
            for _ in range(2) if event.pending and event.pending.reference else ():
                await self._runtime.resolve(event.pending.reference, "delivered", wait=False)


def _notes_in(events: list[Event]) -> int:
    return sum(event.type == "note" for event in events)


def _notes_owed(events: list[Event]) -> int:
    to_the_coder = sum(event.type == "assignment" and event.target == "coder" for event in events)
    return to_the_coder or len(_NOTES) * any(event.target == "cases" for event in events)


def audit(turns: dict[str, list[Event]], ledger: str, told: set[str]) -> Report:
    keys = defaultdict(list)
    for conversation, key in map(str.split, ledger.splitlines()):
        keys[conversation].append(key)
    report = Report(conversations=len(turns))
    for id, events in turns.items():
        reply = events[-1].reply if events else None
        outcomes = [
            event.outcome for event in events if event.type == "tool_result" and "charge" in event.tool
        ]
        if any(event.target == "lead" for event in events):
            report.messages_lost_or_repeated += chaos_dialogue.messages_lost_or_repeated(
                events, was_told=id in told
            )
            report.large_results_lost += chaos_dialogue.results_lost(events)
        elif _notes_owed(events):
            report.notes_lost_or_repeated += sum(not reply or reply.text.count(note) != 1 for note in _NOTES)
        is_whole = [event.seq for event in events] == list(range(1, len(events) + 1))
        report.turns_lost += not (reply and reply.status == "done" and is_whole and len(outcomes) == 1)
        report.effects_repeated += max(len(set(keys[id])) - 1, 0)
        tasks = [(event.tool, event.text) for event in events if event.type == "assignment"]
        report.effects_repeated += len(tasks) - len(set(tasks))
        report.results_invented += "ok" in outcomes and not keys[id]
        report.outcomes_unknown += "unknown" in outcomes
        report.calls_retried += len(keys[id]) > len(set(keys[id]))
    return report


async def run(
    folder: Path, *, conversations: int, kills: int, shards: int = 1, seed: int = 0, deploys: int = 0
) -> Report:
    ledger, noted = folder / "ledger", folder / "releases"
    ledger.touch()
    noted.touch()
    # A long run kills an actor more often than the default bound allows, which would leave it down.
    policy = Supervision(restarts=Supervision().restarts + kills + 100 * deploys)

    def launcher(release: str | None) -> Runtime:
        team = build_team(emulator, ledger, release)
        return Runtime(team, store=folder / "store.db", shards=shards, supervision=policy)

    async with AsyncExitStack() as exits:
        emulator = exits.enter_context(Emulator(play))
        if deploys:
            await RayHost(None).open()
            await launcher("v1").deploy(release="v1")
            exits.push_async_callback(Runtime.down, "chaos")
        runtime = await exits.enter_async_context(Runtime.attach("chaos") if deploys else launcher(None))
        await runtime.set_quota("counted", Quota(concurrent=2))
        storm = Storm(runtime, shards, seed)
        webhook = asyncio.create_task(storm.bring_results())
        releasing = asyncio.create_task(chaos_releases.Releaser(runtime, launcher, seed).run(deploys))
        for wave in count():
            if wave >= kills and releasing.done():
                break
            await storm.wave(len(range(wave % kills, conversations, kills)))
            emulator.requests.clear()
        webhook.cancel()
        await releasing
    report = audit(storm.turns, ledger.read_text(), storm.told)
    report.recoveries, report.firings_lost_or_repeated = storm.recoveries, storm.firings_lost_or_repeated
    report.turns_that_mixed_releases = chaos_releases.turns_mixed(noted.read_text(), storm.never_parked)
    return report


def show(report: Report) -> None:
    print(f"{report.conversations:,} conversations, {len(report.recoveries)} actors killed")
    for name in (one.name for one in fields(report)[1:-1]):
        print(f"  {name.replace('_', ' '):<28}{getattr(report, name):>5}")
    print("Seconds from a kill to progress (the aim is a median under 3):")
    for victim in (*_FIRST_STEP, "all"):
        timed = (one for one in report.recoveries if one[0] in _FIRST_STEP)
        if times := [seconds for name, seconds in timed if victim in (name, "all")]:
            median, worst = statistics.median(times), max(times)
            print(f"  {victim:<12}{len(times):>3} kills   median {median:5.2f}   worst {worst:5.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in (
        ("conversations", 1_000),
        ("kills", 50),
        ("shards", 1),
        ("seed", 0),
        ("deploys", 0),
    ):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if not 0 < 2 * options.kills <= options.conversations:
        parser.error("there must be a kill, and at least two conversations for each")
    logging.getLogger("callboard").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        report = asyncio.run(run(Path(folder), **vars(options)))
    show(report)
    sys.exit(0 if report.passed else 1)


if __name__ == "__main__":
    main()
