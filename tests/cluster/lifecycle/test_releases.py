"""Releases side by side, on inline actors. test_releasing.py has the same on Ray."""

import asyncio
from dataclasses import replace

import pytest
from helpers import echo, until

from callboard import (
    Agent,
    Conflict,
    LimitReached,
    Limits,
    Price,
    Runtime,
    Team,
    TeamError,
    Worker,
    tool,
    workflow,
)
from callboard.cluster.inline import InlineHost
from callboard.messages.releases import new_release
from callboard.testing import assign, call, faults, transfer


class Desk:
    """A runtime to which releases are added. Each one's agents say which it is."""

    def __init__(self, start, emulator, store):
        self._start, self._emulator, self._store = start, emulator, store
        self.is_held, self.holding = True, 0

    def agents(self, name, **options):
        async def hold() -> str:
            self.holding += 1
            await until(lambda: not self.is_held)
            return f"held by {name}"

        tools = [hold, tool(lambda: f"paid by {name}", name="pay", approval=True)]
        later = Worker(f"clerk-{name}", background=True)
        desk = Agent("desk", instructions=name, tools=tools, handoffs=["billing"], workers=[later], **options)
        return (
            desk,
            Agent("billing", instructions=name),
            Agent(f"clerk-{name}", instructions=name, tools=[hold]),
        )

    @staticmethod
    def play(request):
        if request.agent.startswith("clerk"):
            return echo(request) or call("hold")
        if request.agent == "billing" or request.last.text.startswith(("hi", "[Note")):
            return request.instructions
        if request.results:
            return (
                transfer("billing") if request.agent == "desk" and "held" in echo(request) else echo(request)
            )
        if request.last.text == "fail":
            return faults.quota()
        return (
            assign(f"clerk-{request.instructions}", "hold")
            if request.last.text == "later"
            else call("pay" if request.last.text == "pay" else "hold")
        )

    async def open(self, *agents):
        self.runtime = await self._start(Agent("none"), play=self.play, runtime={"shards": 2})
        self.manager = self.runtime._open.manager
        await self.deploy("v1", *agents)
        await self.settles_on("v1")

    async def add(self, name, *agents, traffic=None, limits=None):
        model = self._emulator.model(price=Price(1, 1))
        team = Team(*(agents or self.agents(name)), name="none", model=model, limits=limits)
        plan = await Runtime(team, store=self._store, shards=2)._plan(InlineHost())
        self.manager.releases.add(replace(plan, release=(id := new_release(name))), InlineHost(), traffic)
        return id

    async def deploy(self, *args, **options):
        id = await self.add(*args, **options)
        await until(lambda: self.manager.releases.has_outcome(id))

    async def settles_on(self, *names):
        async def is_settled():
            return {one.release for one in (await self.runtime.status()).actors if one.role == "agent"} == {
                *names
            }

        await until(is_settled)

    async def say(self, text="hi", id=None):
        reply = await self.runtime.conversation(id).send(text)
        return reply.text, reply.release


@pytest.fixture
def desk(start, emulator, store):
    return Desk(start, emulator, store)


async def test_an_open_turn_finishes_in_its_release_while_new_ones_go_to_the_next(desk, emulator):
    await desk.open()
    slow = asyncio.create_task(desk.say("hold", "slow"))
    await until(lambda: desk.holding)
    queued = await desk.runtime.conversation("slow").post("hi")
    await desk.deploy("v2")
    assert await desk.say() == ("v2", "v2")

    async def kept():
        return [(one.name, one.state, one.kept_by) for one in (await desk.runtime.status()).releases]

    assert await kept() == [("v2", "current", ()), ("v1", "retiring", ("slow",))]
    desk.is_held = False
    assert await slow == ("v1", "v1")  # The handoff after the deploy went to that release's billing.
    assert (await desk.runtime.conversation("slow").wait(queued)).text == "v2"
    await desk.settles_on("v2")
    assert await kept() == [("v2", "current", ())]
    spent = await desk.runtime.usage(by=["release"])
    assert [(one.release, one.usage.model_calls) for one in spent] == [("v1", 3), ("v2", 2)]


async def test_background_work_keeps_a_member_that_the_next_release_lacks(desk):
    await desk.open()
    await desk.say("later", "case")
    await until(lambda: desk.holding)
    await desk.deploy("v2")
    assert await desk.say("hi", "case") == ("v2", "v2")
    desk.is_held = False
    chat = desk.runtime.conversation("case")
    (work,) = await chat.assignments()
    assert (await chat.wait(work.id)).release == "v2"
    assert (await chat.assignments())[0].result == "held by v1"
    await desk.settles_on("v2")


async def test_parked_work_stays_while_its_release_lives_and_does_not_keep_it_alive(desk):
    await desk.open()
    first, second = (desk.runtime.conversation(id) for id in "ab")
    approvals = [(await chat.send("pay")).approvals[0].id for chat in (first, second)]
    slow = asyncio.create_task(desk.say("hold"))
    await until(lambda: desk.holding)
    await desk.deploy("v2")
    assert (await first.decide(approvals[0], approve=True)).text == "paid by v1"
    desk.is_held = False
    await slow
    await desk.settles_on("v2")
    reply = await second.decide(approvals[1], approve=True)
    assert (reply.text, reply.release) == ("paid by v2", "v2")


async def test_a_workflow_that_sleeps_goes_on_under_the_newest_and_cleans_up_in_its_own(desk):
    cleaned = []

    def flow(name):
        hold = desk.agents(name)[0].tools[0]
        undo = tool(lambda: cleaned.append(name), name="undo")

        @workflow(tools=[hold, undo])
        async def flow(ctx, text: str) -> str:
            try:
                await (ctx.sleep(86_400) if text == "sleep" else ctx.call(hold))
            finally:
                await ctx.call(undo)
            return name

        return flow

    await desk.open(flow("v1"))
    sleeping, working = (desk.runtime.conversation(id) for id in "ab")
    await sleeping.post("sleep")
    await working.post("work")
    await until(lambda: desk.holding)
    await desk.deploy("v2", flow("v2"))
    await working.cancel()
    await desk.settles_on("v2")
    await sleeping.cancel()
    assert cleaned == ["v1", "v2"]


async def test_a_short_pause_does_not_move_a_turn(desk):
    def flow(name):
        @workflow
        async def flow(ctx, text: str) -> str:
            await ctx.sleep(3)
            return name

        return flow

    await desk.open(flow("v1"))
    chat = desk.runtime.conversation()
    await chat.post("go")
    await desk.deploy("v2", flow("v2"))
    assert (await chat.wait()).text == "v1"


async def test_a_turn_keeps_the_limits_of_its_release(desk):
    await desk.open()
    slow = asyncio.create_task(desk.say("hold"))
    await until(lambda: desk.holding)
    await desk.deploy("v2", limits=Limits(handoffs=0))
    desk.is_held = False
    assert await slow == ("v1", "v1")
    with pytest.raises(LimitReached):
        await desk.say("hold")


async def test_a_trial_takes_its_share_keeps_it_and_is_set_beside_the_current_release(desk):
    async def on_trial():
        replies = await asyncio.gather(*(desk.say("hi", f"c{number}") for number in range(60)))
        assert all(text == release for text, release in replies)
        return {number for number, (_, release) in enumerate(replies) if release == "v2"}

    await desk.open()
    await desk.deploy("v2", traffic=25)
    share = await on_trial()
    assert 5 < len(share) < 25 and await on_trial() == share
    with pytest.raises(Exception, match="quota"):
        await desk.say("fail", f"c{min(share)}")
    current, trial = (await desk.runtime.status()).releases
    assert (current.traffic, current.turns, current.failures) == (75, 120 - 2 * len(share), 0)
    assert (trial.state, trial.turns, trial.failures) == ("trial", 2 * len(share) + 1, 1)
    assert 0 < trial.cost < current.cost and 0 < trial.median <= trial.p95

    await desk.deploy("v2", traffic=60)
    assert await on_trial() > share
    assert {one.reply.release async for one in desk.runtime.map(["hi"] * 10, name="rows")} == {"v1"}
    assert desk.manager.releases.withdraw("rollback")
    await desk.settles_on("v1")
    assert await on_trial() == set()
    with pytest.raises(Conflict, match="No release is on trial"):
        desk.manager.releases.promote("promotion")
    await desk.deploy("v2", traffic=0)
    desk.manager.releases.promote("promotion")
    await desk.settles_on("v2")
    assert len(await on_trial()) == 60


async def test_a_release_that_cannot_start_takes_no_turn(desk):
    async def slow_to_fail():
        await until(lambda: not desk.is_held)
        raise OSError("no database")

    await desk.open()
    healthy, _, clerk = desk.agents("v2")
    broken = Agent("billing", resources={"pool": slow_to_fail})
    deploying = asyncio.create_task(desk.deploy("v2", healthy, broken, clerk))
    await desk.settles_on("v1", "v2")
    assert await desk.say() == ("v1", "v1")
    desk.is_held = False
    with pytest.raises(TeamError, match=r"no database.*The earlier release goes on serving"):
        await deploying
    await desk.settles_on("v1")
    assert await desk.say() == ("v1", "v1")


async def test_a_release_takes_over_the_replicas_that_the_load_has_added(desk):
    await desk.open(*desk.agents("v1", replicas=(0, 4)))
    await desk.runtime.scale("desk", 3)
    await desk.deploy("v2", *desk.agents("v2", replicas=(0, 2)))
    actors = (await desk.runtime.status()).actors
    assert [one.state for one in actors if (one.name, one.release) == ("desk", "v2")] == ["serving"] * 2
