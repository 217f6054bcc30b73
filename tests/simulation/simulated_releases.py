"""A seeded run in which releases come and go, while tenants spend a quota and schedules fire.

The actor manager is a process of its own here, as in a deployment, and may die at any state of a rollout.
"""

import asyncio
import json
import random
import re
from collections import Counter, defaultdict
from contextlib import suppress

from simulated_desk import FAULTS, World
from simulated_loop import Process
from simulated_promises import Committed, check_form
from simulated_tools import current
from simulated_world import Host

import callboard as cb
from callboard.cluster.lifecycle.manager import ActorManager
from callboard.cluster.lifecycle.plan import Plan, agent_plans
from callboard.journal import records as r
from callboard.messages.ownership import Ownership
from callboard.messages.requests import GetSpending, ReloadQuota, SetQuota
from callboard.models.view import Completion, FunctionCall, Output, Result
from callboard.runtime.caller import Caller
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State
from callboard.team.team import chart_of

FEATURES = {
    "deploy",
    "firing",
    "manager killed in a rollout",
    "parked work moved",
    "promotion",
    "quota spent",
    "rollback",
    "trial",
    "turn across a deploy",
}
_TENANTS = {"a": "acme", "b": "acme", "c": "bolt"}
_DOLLAR_A_CALL = cb.Model("simulated", price=cb.Price(0, 1_000_000), settings={"max_output_tokens": 1})
_NAMES = ("v0", "v1", "v2", "v3")


def _team_of(release):
    """Each has a worker that the others lack."""

    async def work(ctx: cb.Context, label: str):
        current.world.ran_under[label].add(release)
        await asyncio.sleep(current.world.random.choice([0, 0.3, 2, 4]))
        return label

    tools, own = (
        [cb.tool(work, on_crash="retry"), cb.tool(work, name="pay", approval=True)],
        f"clerk-{release}",
    )
    workers = [cb.Worker(own), cb.Worker("back", background=True)]
    return cb.Team(
        cb.Agent("front", instructions=release, tools=tools, handoffs=["back"], workers=workers),
        cb.Agent("back", instructions=release, tools=tools, handoffs=["front"], replicas=(0, 2)),
        cb.Agent(own, instructions=release, tools=tools[:1]),
        model=_DOLLAR_A_CALL,
    )


_TEAMS = {release: _team_of(release) for release in _NAMES}


class NamingHost(Host):
    """An actor outlives its manager, and the next finds it by its name."""

    def __init__(self, world, handles):
        self.world, self.handles, self.named = world, handles, {}

    def spawn(self, name, kind, placement, **_):
        if name not in self.named or self.named[name].is_gone:
            self.named[name] = super().spawn(name, kind, placement)
        return self.named[name]


class PaidModel:
    def __init__(self, world):
        self.world, self.responses_with_calls = world, 14

    async def complete(self, model, prompt, listener):
        dice, calls = self.world.random, ()
        label = f"{dice.getrandbits(48):012x}"
        self.world.ran_under[label].add(prompt.instructions[:2])
        with self.world.noting_errors():
            check_form(prompt.view)
        if self.responses_with_calls and dice.random() < (
            0.4 if isinstance(prompt.view[-1], Result) else 0.8
        ):
            self.responses_with_calls -= 1
            name = dice.choice([one.name for one in prompt.tools if "background" not in one.name])
            key = {"assign": "task", "transfer": None}.get(name.split("_")[0], "label")
            calls = (
                FunctionCall(id=label, name=name, arguments=json.dumps({key: f"{label}-0"} if key else {})),
            )
        await self.world.moment(boundary=True, slow=0.5)
        listener.text(text := f"says {label}")
        usage = cb.Usage(model_calls=1, output_tokens=1, cost=1)
        return Completion(Output(text=text, calls=calls), usage, model.name)

    async def close(self):
        pass


class ReleasesWorld(World):
    ids = tuple(_TENANTS)

    def __init__(self, seed, path):
        dice = random.Random(f"releases {seed}")
        kinds = [fault for fault in FAULTS if fault != "program"]
        faults = {dice.randint(1, 250): dice.choice(kinds) for _ in range(dice.randint(0, 4))}
        super().__init__(seed, path, noise=dice.choice([0, 0, 0.005, 0.02]), faults=faults)
        self.model = PaidModel(self)
        self.quota = cb.Quota(cost=dice.choice([3, 10, 20, 1_000]), concurrent=dice.choice([None, 1, 2]))
        self.ran_under = defaultdict(set)
        """By the label of a response or a tool's call: the releases whose code was at work on it."""
        self.seen, self.plans, self.hosts, self.checkpoint = Counter(), {}, {}, None
        self.commits = 0

    def _team(self):
        return _TEAMS["v0"]

    def on_commit(self, writes):
        self.commits += 1

    def _strike(self, fault):
        self.seen["faults"] += 1
        super()._strike(fault)

    # The operator

    def _plan(self, release):
        team, host = _TEAMS[release], NamingHost(self, self.host.handles)
        agents = agent_plans(team, host.ship)
        policy = cb.Supervision(frozen_after=2, shrink_after=3)
        self.plans[release] = Plan(chart_of(team), agents, self.store, self.shards, policy, None, release)
        self.hosts[release] = host
        return self.plans[release], host

    def _new_manager(self, release):
        def save(checkpoint):
            self.checkpoint = checkpoint

        self.controller = Process("controller")
        self.manager = ActorManager(self.hosts[release], self.plans[release], save, self.shard_host)

    def _in_controller(self, work, *args):
        return self.controller.context.copy().run(work, *args)

    async def _restart_manager(self):
        self.controller.kill()
        await self.moment(slow=0.5)
        rollout = (checkpoint := self.checkpoint).rollout
        self.seen["manager killed in a rollout"] |= len(rollout.running) > 1
        self._new_manager(rollout.current)
        for release in rollout.running:
            self.manager.pool.plans[release] = self.plans[release]
            self.manager.pool.hosts[release] = self.hosts[release]
        self._in_controller(self.manager.resume, checkpoint)

    async def _operate(self):
        dice = self.random
        for release in _NAMES[1:]:
            await asyncio.sleep(dice.uniform(0, 2))
            traffic = dice.choice([None, None, 50, 100])
            self._in_controller(self.manager.releases.add, *self._plan(release), traffic)
            for _ in range(3):
                await asyncio.sleep(dice.choice([0, 0.02, 0.2, 0.6, 1.5]))
                releases, chance = self.manager.releases, dice.random()
                self.seen["trial"] |= bool(releases.rollout.trial)
                if chance < 0.25:
                    await self._restart_manager()
                elif chance < 0.4:
                    self.seen["rollback"] |= self._in_controller(releases.withdraw, "rollback")
                elif chance < 0.7 and releases.rollout.trial and not releases.rollout.starting:
                    self._in_controller(releases.promote, "promotion")
                    self.seen["promotion"] = 1
        while self.manager.releases.rollout.starting:
            await asyncio.sleep(0.2)
        self._in_controller(self.manager.releases.withdraw, "rollback")

    async def _program(self):
        self.shard_host = NamingHost(self, self.host.handles)
        self._plan("v0")
        self._new_manager("v0")
        shards = await self.controller.start(self.manager.start())
        caller = Caller(shards, lambda shard: self.manager.check_shard(shard))
        await caller.ask("", SetQuota(tenant="acme", quota=self.quota))
        await caller.ask_every_shard(ReloadQuota(tenant="acme"))
        chats = [
            cb.Conversation(id, caller, chart_of(self.team), None, Ownership(tenant=tenant))
            for id, tenant in _TENANTS.items()
        ]
        await asyncio.gather(self._operate(), *map(self._talk, chats))
        while len((rollout := self.manager.releases.rollout).running) > 1:
            await asyncio.sleep(0.5)
        # One working release is left, and no process of another.
        self.model.responses_with_calls = 0
        assert (await chats[-1].send("last")).release == rollout.current
        self.seen["deploy"] = rollout.current != "v0"
        for release, host in self.hosts.items():
            alive = [name for name, handle in host.named.items() if not handle.is_gone]
            assert bool(alive) == (release == rollout.current), f"{release} has {alive}"

    # The users

    async def _talk(self, chat):
        await chat.post("one", id="one")
        await chat.note("Report.", id="report", every=self.random.choice([0.7, 2, 7]))
        for turn in ("two", "three"):
            await self._attend(chat, self.random.uniform(0, 4))
            await chat.post(turn, id=turn)
        await self._attend(chat, self.random.uniform(0, 4))
        await chat.cancel("report")
        while (summary := await chat.summary()).status != "idle" or summary.background:
            await self._attend(chat, 0.5)

    async def _attend(self, chat, seconds):
        await asyncio.sleep(seconds)
        for approval in (await chat.summary()).approvals:
            with suppress(cb.Conflict):  # It has lapsed.
                await chat.decide(approval.id, approve=True, wait=False)

    # What must hold

    def check(self):
        assert not self.errors, self.errors
        for id, event in self.events("failed"):
            assert _TENANTS[id] == "acme" and "used up its quota" in event.text, event.text
        for _, event in self.events("return"):
            is_excused = "used up its quota" in event.text or "no longer in the team" in event.text
            assert event.outcome != "failed" or is_excused, event.text
        journal = self.store.open(read_only=True)
        try:
            for id in self.ids:
                rows = list(journal.read(id))
                self._check_turns(id, rows)
                self._check_releases(id, [record for row in rows for record in row])
                self._check_firings(id, [record for row in rows for record in row])
            self._check_quota(journal)
        finally:
            journal.close()

    def _check_turns(self, id, rows):
        committed = Committed(id, self.team.limits)
        for row in rows:
            committed.add(row)
        assert not committed.open and {"one", "two", "three"} <= committed.ended

    def _check_releases(self, id, records):
        """All that a job tree does is done by its release. It gets another only while it is parked."""
        state, was_parked = State(id), set()
        for record in records:
            if isinstance(record, r.Released) and record.tree:
                assert record.tree in was_parked, "an active turn has changed its release"
                self.seen["parked work moved"] = 1
            elif isinstance(record, r.Saved):
                release = state.tree_of(state.open_job(record.job)).release
                self.seen["turn across a deploy"] |= release != state.release
                for report in record.progress.reports:
                    for label in _labels_in(state, report):
                        assert release in self.ran_under[label], "a turn has mixed releases"
            elif isinstance(record, r.Clock):  # Each command begins with one, unless no time has passed.
                was_parked = {tree.id for tree in state.trees if not tree.is_active}
            apply(state, record)
            was_parked |= {tree.id for tree in state.trees if not tree.is_active}

    def _check_firings(self, id, records):
        """Each is of a later round than the last, and starts one turn unless the cancel takes it along."""
        fired = [record for record in records if isinstance(record, r.Fired)]
        dues, turns = [one.next_due for one in fired], [one.turn for one in fired if one.turn]
        assert dues == sorted(set(dues)), "a round has fired twice"
        withdrawn = [one.turn for one in records if isinstance(one, r.Withdrawn)]
        notes = [one for one in self.states[id].events if one.type == "note" and one.text == "Report."]
        assert [one.turn for one in notes] == [turn for turn in turns if turn not in withdrawn]
        assert len({one.entry.id for one in notes}) == len(notes)
        assert withdrawn in (["report"], [*turns[-1:], "report"])
        self.seen["firing"] |= bool(notes)

    def _check_quota(self, journal):
        (spent,) = journal.spending(GetSpending(tenant="acme"))
        assert spent.known_cost < self.quota.cost + 1, f"{spent.known_cost} against {self.quota}"
        # A call that a fault cut off may count in the quota and not be in the journal.
        slack = 1 + 2 * (self.seen["faults"] + bool(self.noise))
        self.seen["quota spent"] = bool(self.events("failed"))
        assert not self.events("failed") or spent.known_cost > self.quota.cost - slack

    def tally(self):
        """How much happened, and a 1 for each of the `FEATURES` that took part."""
        return Counter(filter(self.seen.get, FEATURES), commits=self.commits, faults=self.seen["faults"])


def _labels_in(state, report):
    """Of a model's response, or of a tool's result."""
    text = state.entries[report.entry].text if getattr(report, "entry", None) in state.entries else ""
    return re.findall(r"^says (\w{12})$", text) + re.findall(r"^\w{12}-0$", getattr(report, "text", ""))
