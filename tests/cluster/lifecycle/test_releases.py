"""Releases side by side, on inline actors. test_releasing.py has the same on Ray."""

import asyncio
from typing import Annotated

import pytest
from helpers import collect, echo, until
from pydantic import AfterValidator, create_model
from release_kit import Desk

from callboard import (
    Agent,
    Blocked,
    Conflict,
    Context,
    Handoff,
    InvalidInput,
    LimitReached,
    Limits,
    Person,
    Supervision,
    Team,
    TeamError,
    TurnFailed,
    filters,
    tool,
    workflow,
)
from callboard.cluster.lifecycle.managed_actor import ManagedActor
from callboard.testing import call, replay, transfer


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


@pytest.mark.slow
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


@pytest.mark.slow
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
    assert current.since == trial.since and trial.since % 60 == 0  # Where the figures really begin.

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


async def serving(desk, release):
    actors = (await desk.runtime.status()).actors
    return sum((one.name, one.release, one.state) == ("desk", release, "serving") for one in actors)


@pytest.mark.parametrize(("declared", "scaled"), [(1, 3), (3, 1), ((1, 2), 3)])
@pytest.mark.slow
async def test_a_scaled_number_lasts_until_a_release_declares_another(desk, declared, scaled):
    await desk.open(Agent("desk", replicas=declared))
    await desk.runtime.scale("desk", scaled)
    for name, replicas, expected in [("v2", declared, scaled), ("v3", declared, scaled), ("v4", 2, 2)]:
        await desk.deploy(name, Agent("desk", replicas=replicas))
        assert await serving(desk, name) == expected


@pytest.mark.parametrize(("before", "meanwhile"), [(1, 3), (3, 2)])
@pytest.mark.slow
async def test_scaling_reaches_a_release_that_is_still_starting(desk, before, meanwhile):
    await desk.open(Agent("desk"))
    await desk.runtime.scale("desk", before)
    id = await desk.add("v2", Agent("desk", resources={"weights": lambda: until(lambda: not desk.is_held)}))
    await until(lambda: any(one.release == id for one in desk.manager.pool.replicas))
    await desk.runtime.scale("desk", meanwhile)
    desk.is_held = False
    await desk.settles_on("v2")
    assert await serving(desk, "v2") == meanwhile


async def test_a_release_that_scales_to_zero_shows_that_it_can_start(desk):
    def no_database():
        raise OSError("no database")

    await desk.open(Agent("desk", replicas=(0, 2)), Agent("billing"))
    await desk.runtime.scale("desk", 0)
    with pytest.raises(TeamError, match="no database"):
        await desk.deploy("v2", Agent("desk", replicas=(0, 2), resources={"pool": no_database}))


@pytest.mark.slow
async def test_replicas_that_start_slowly_are_not_taken_for_idle(desk):
    starts = []

    async def slow():
        starts.append(None)
        await until(lambda: not desk.is_held)

    await desk.open(*desk.agents("v1", replicas=(0, 4)))
    await desk.runtime.scale("desk", 1)
    agents = desk.agents("v2", replicas=(0, 4), resources={"weights": slow})
    deploying = asyncio.create_task(desk.deploy("v2", *agents, supervision=Supervision(shrink_after=0.01)))
    await until(lambda: starts)
    await asyncio.sleep(2.5)  # The load is looked at twice.
    desk.is_held = False
    await deploying
    assert len(starts) == 1


async def test_a_release_that_has_ended_to_make_room_gets_its_replicas_back_at_a_rollback(desk, monkeypatch):
    stopping, may_stop = asyncio.Event(), asyncio.Event()

    async def stop_late(actor, grace, stop=ManagedActor.stop):
        if actor.release.startswith("v1"):
            stopping.set()
            await may_stop.wait()
        await stop(actor, grace)

    await desk.open(Agent("desk", replicas=2))
    monkeypatch.setattr(ManagedActor, "stop", stop_late)
    await desk.add("v2", Agent("desk", resources={"weights": lambda: until(lambda: not desk.is_held)}))
    releases = desk.manager.releases
    releases._change(is_awaited=True)  # As when no node has room for both.
    await stopping.wait()
    releases.withdraw("rollback")
    desk.is_held = False
    await until(lambda: not releases.rollout.dropped)
    await asyncio.wait([releases._task], timeout=1)
    may_stop.set()

    async def serving():
        return [
            (one.release, one.state) for one in (await desk.runtime.status()).actors if one.role == "agent"
        ]

    async def is_whole():
        return await serving() == [("v1", "serving")] * 2

    await until(is_whole, 20)


async def test_a_note_passes_the_filter_to_a_person_whom_the_next_release_lacks(desk, emulator):
    def remind(ctx: Context) -> str:
        return ctx.schedule("Card 4111.", every=0.2)

    edge = Handoff("staff", filter=filters.redact("4111"))
    agents = Agent("desk", tools=[remind, desk.agents("v1")[0].tools[0]], handoffs=[edge]), Person("staff")
    await desk.open(*agents)
    slow = asyncio.create_task(desk.runtime.conversation().send("hold"))
    await until(lambda: desk.holding)
    may_hand_off = []

    async def play(request):
        if request.last.text != "go":
            return await until(
                lambda: may_hand_off and ("ok" if "held" in echo(request) else transfer("staff"))
            )
        return call("remind")

    emulator.play = play
    chat = desk.runtime.conversation()
    await chat.post("go")
    await desk.deploy("v2", Agent("desk"))
    may_hand_off.append(True)

    async def notes():
        return [one.text for one in await collect(chat.events()) if one.type == "note"]

    assert "4111" not in (await until(notes))[0]
    desk.is_held = False
    await slow


async def test_a_team_that_is_taken_down_does_not_go_on_with_a_deploy(desk):
    await desk.open()
    await desk.runtime.conversation().post("hold")
    await until(lambda: desk.holding)
    await desk.add("v2")
    retiring = asyncio.create_task(desk.manager.retire(60))
    await asyncio.wait([desk.manager.releases._task], timeout=3)
    staying = [actor for actor in desk.manager.pool.replicas if not actor.draining]
    desk.is_held = False
    await retiring
    assert (staying, desk.manager.plan.release[:2]) == ([], "v1")


async def test_a_result_from_outside_is_checked_by_the_release_that_will_take_it(desk):
    def agent(name, wanted):
        def check(amount):
            if amount != wanted:
                raise ValueError("wrong amount")
            return amount

        result = create_model("Paid", amount=Annotated[int, AfterValidator(check)])
        pay = tool(lambda: None, name="pay", deferred=True, result=result)
        return Agent("desk", instructions=name, tools=[desk.agents(name)[0].tools[0], pay], replicas=(0, 1))

    await desk.open(agent("v1", 5))
    first, second = [(await desk.runtime.conversation().send("pay")).pending[0].id for _ in range(2)]
    holding = desk.runtime.conversation()
    await holding.post("hold")
    await until(lambda: desk.holding)
    await desk.deploy("v2", agent("v2", 7))
    with pytest.raises(InvalidInput, match="does not fit"):
        await desk.runtime.resolve(first, {"amount": 7})
    assert (await desk.runtime.resolve(first, {"amount": 5})).release == "v1"
    await holding.cancel()
    await desk.settles_on("v2")
    with pytest.raises(InvalidInput, match="does not fit"):
        await desk.runtime.resolve(second, {"amount": 5})
    assert (await desk.runtime.resolve(second, {"amount": 7})).release == "v2"


async def test_a_retry_and_a_fork_go_to_the_newest_and_the_record_keeps_each_turns_release(
    desk, emulator, store
):
    await desk.open()
    chat = desk.runtime.conversation("c")
    await chat.send("hi")
    with pytest.raises(TurnFailed):
        await chat.send("fail")
    await desk.deploy("v2")
    emulator.play = lambda request: request.instructions
    assert [(await one.retry()).text for one in (await chat.fork(), chat)] == ["v2", "v2"]
    endings = [one for one in (await chat.export())["events"] if one["type"] in ("done", "failed")]
    assert [one.get("reply", one)["release"] for one in endings] == ["v1", "v1", "v2"]
    team = Team(*desk.agents("v2"), name="none", model=emulator.model())
    report = await asyncio.to_thread(replay, team, store=store, conversations=["c"])
    assert (len(report.conversations), report.changed) == (1, ())


@pytest.mark.parametrize("end", ["cancel", "purge"])
async def test_a_cancel_or_a_purge_of_its_last_turn_lets_a_release_end(desk, end):
    await desk.open()
    await (chat := desk.runtime.conversation(owner="ann")).post("hold")
    await until(lambda: desk.holding)
    await desk.deploy("v2")
    await (chat.cancel() if end == "cancel" else desk.runtime.purge(owner="ann"))
    await desk.settles_on("v2")
    assert await desk.say(id=chat.id) == ("v2", "v2")


async def test_a_call_that_is_approved_after_its_release_has_ended_meets_the_new_guardrail(desk):
    def refuse(ctx, call):
        raise Blocked("No longer.")

    await desk.open()
    (approval,) = (await (chat := desk.runtime.conversation()).send("pay")).approvals
    await desk.deploy("v2", *desk.agents("v2", tool_guardrails=[refuse]))
    await desk.settles_on("v2")
    assert "No longer." in (await chat.decide(approval.id, approve=True)).text


@pytest.mark.slow
async def test_a_batch_goes_on_through_a_deploy(desk):
    await desk.open()
    rows = asyncio.create_task(collect(desk.runtime.map(["hold", "hold", "hi"], name="rows", concurrency=2)))
    await until(lambda: desk.holding == 2)
    await desk.deploy("v2")
    desk.is_held = False
    assert sorted(one.reply.release for one in await rows) == ["v1", "v1", "v2"]
    await desk.settles_on("v2")
