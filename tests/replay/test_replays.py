import asyncio
import json
import random

import pytest
from helpers import until
from later_kit import at_rest
from pydantic import BaseModel

from callboard import (
    Agent,
    Attachment,
    Context,
    InvalidInput,
    NotFound,
    Person,
    Price,
    Retries,
    Team,
    TurnFailed,
    Worker,
    tool,
    workflow,
)
from callboard.testing import Answer, assign, call, faults, replay, transfer

RAN = []


def look_up(ctx: Context, order: str):
    RAN.append(order)
    ctx.data["order"] = order
    return f"{order} weighs {random.random()}"


@tool(approval=True, expires=3_600)
def refund(cents: int):
    RAN.append(cents)
    return f"refunded {cents}"


@tool(deferred=True)
def send_back(order: str):
    RAN.append(order)
    return f"RMA-{order}"


def remind(ctx: Context):
    RAN.append("remind")
    ctx.schedule("Ask again", delay=0.2)


def escalate(ctx: Context):
    RAN.append("escalate")
    ctx.handoff("staff")


def desk_of(*tools, **options):
    return Agent("desk", instructions=lambda ctx: f"Data of {ctx.owner}: {ctx.data}", tools=tools, **options)


@pytest.fixture
def again(emulator, store):
    """Replays the store to a team. No tool may run, and the store may not change."""

    def play(*agents, model=None, **options):
        RAN.clear()
        emulator.requests.clear()
        stored = [
            file.read_bytes() for file in sorted(store.parent.glob("store.db*")) if "shm" not in file.name
        ]
        report = replay(Team(*agents, model=model or emulator.model()), store=store, **options)
        assert not RAN
        assert stored == [
            file.read_bytes() for file in sorted(store.parent.glob("store.db*")) if "shm" not in file.name
        ]
        return report

    return play


def assert_same(report):
    assert not report.changed, str(report)
    for one in report.conversations:
        assert [pair.after for pair in one.turns] == [pair.before for pair in one.turns]
        assert one.usage_after.model_calls == one.usage_before.model_calls and not one.unrecorded


def contrast(report):
    (changed,) = report.changed
    return changed.difference.before, changed.difference.after


@pytest.mark.parametrize("address", ["inline", None])
async def test_an_unchanged_team_is_shown_the_same_and_nothing_is_reported(
    start, planner, again, emulator, address
):
    agents = (
        desk_of(look_up, refund, workers=["auditor"], handoffs=["billing"]),
        Agent("auditor"),
        Agent("billing"),
    )
    planner.plans = {
        "Look": [call("look_up", order="7"), assign("auditor", "a"), assign("auditor", "b")],
        "Refund": call("refund", cents=500),
        ("desk", "Bill"): transfer("billing"),
    }
    runtime = await start(*agents, address=address)
    picture = Attachment(kind="image", url="data:image/png;base64," + "AAAA" * 20_000)
    for id, decision in enumerate(
        [{"approve": True, "arguments": {"cents": 5}}, {"approve": False, "reason": "No"}]
    ):
        chat = runtime.conversation(f"c{id}", owner=f"user {id}")
        await chat.load([{"role": "user", "content": "Earlier"}, {"role": "assistant", "content": "Yes?"}])
        await chat.send("Look", data={"customer": id}, attachments=[picture])
        await chat.set_data({"tier": "gold"})
        await chat.decide((await chat.send("Refund")).approvals[0].id, **decision)
        await chat.send("Bill")

    def shown():
        return sorted(
            repr((request.agent, request.instructions, request.seen)) for request in emulator.requests
        )

    before = shown()
    await start(*agents)  # A shard on Ray would go on with its upkeep, and so change the store's file.
    assert_same(report := again(*agents))
    assert shown() == before
    assert str(report).startswith("0 of 2 conversations changed.\nModel calls: 16 -> 16.")


async def test_outside_results_notes_and_people_repeat_as_recorded(start, planner, again):
    agents = desk_of(send_back, remind, escalate, handoffs=["staff"]), Person("staff", handoffs=["desk"])
    planner.plans = {
        "Return": call("send_back", order="7"),
        "Remind": call("remind"),
        "Help": call("escalate"),
    }
    runtime = await start(*agents)
    chat = runtime.conversation()
    await chat.send("Return")
    await runtime.resolve("RMA-7", {"arrived": True})
    await chat.send("Remind")
    await at_rest(chat)
    await chat.wait(await chat.note("The parcel has left"))
    (pending,) = (await chat.send("Help")).pending
    await chat.post("Anyone there?")
    await chat.resolve(pending.id, "Here I am.", handoff="desk", by="ada")

    assert_same(report := again(*agents))
    said = [pair.after for pair in report.conversations[0].turns]
    assert said[0] == '{"arrived":true}' and said[2:] == [
        "heard Ask again",
        "heard The parcel has left",
        "re Anyone there?",
    ]


async def test_background_work_reports_back_at_its_recorded_place_and_its_cost_counts(
    start, planner, again, emulator
):
    slow_refund = tool(refund.function, approval=True, background=True)
    agents = desk_of(slow_refund, workers=[Worker("auditor", background=True)]), Agent("auditor")
    planner.plans = {
        "Go": [
            assign("auditor", "?slow"),
            call("refund", cents=5),
            assign("auditor", "?dropped"),
            assign("auditor", "?open"),
        ]
    }
    model = emulator.model(price=Price(1, 1))
    runtime = await start(*agents, model=model)
    chat = runtime.conversation()
    (approval,) = (await chat.send("Go")).approvals
    works = [one.id for one in await chat.assignments()]
    await chat.send("Meanwhile")
    await chat.decide(approval.id, approve=True)
    await chat.cancel(assignment=works[2])
    await chat.wait(works[2])
    planner.release("?slow")
    await chat.wait(works[1])
    await chat.send("Last")
    audits = (await runtime.usage(by=["agent"]))[0]
    costs = [one.usage.cost for one in await chat.assignments()]
    assert (audits.agent, audits.usage.cost) == ("auditor", pytest.approx(sum(costs)))

    planner.release("?dropped", "?open")
    (one,) = (report := again(*agents, model=model)).conversations
    assert not report.changed, str(report)
    heard = [pair.after.partition(") ")[2][:17] or pair.after for pair in one.turns[1:]]
    assert heard == ["re Meanwhile", "is done: refunded", "was cancelled: Th", "is done: did ?slo", "re Last"]
    cut_short = costs[2]  # A replay makes no call for work that was cancelled.
    assert one.usage_after.cost == one.usage_before.cost
    assert one.usage_before.cost + cut_short == pytest.approx((await chat.summary()).usage.cost)


async def test_turns_that_were_cut_short_retried_or_steered_are_no_change(start, planner, again, emulator):
    agents = (desk_of(look_up, tool(refund.function, approval=True, expires=0.3)),)
    planner.plans = {"Look": call("look_up", order="7"), "Refund": call("refund", cents=5)}
    runtime = await start(*agents, model=emulator.model(retries=Retries(attempts=1)))

    emulator.play = lambda request: faults.hang() if request.results else planner.plans["Look"]
    await runtime.conversation("cancelled").post("Look")
    await until(lambda: len(emulator.requests) == 2)
    await runtime.conversation("cancelled").cancel()
    emulator.play = lambda request: faults.server_error(503)
    for id in ("down", "retried"):
        with pytest.raises(TurnFailed):
            await runtime.conversation(id).send("Look")
    emulator.play = planner
    await runtime.conversation("retried").retry()
    for id in ("cancelled", "down"):
        await runtime.conversation(id).send("Hello")

    async def steer(request):
        emulator.play = planner
        await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(steered.post("Faster", when_busy="steer"), loop)
        )
        return planner.plans["Look"]

    emulator.play, steered, loop = steer, runtime.conversation("steered"), asyncio.get_running_loop()
    assert (await steered.send("Look")).text == "re Faster"
    await runtime.conversation("expired").send("Refund")
    await until(lambda: len(emulator.requests[-1].results))
    await at_rest(runtime.conversation("expired"))
    await (await start(desk_of(look_up, refund))).conversation("open").send("Refund")

    report = again(desk_of(look_up, refund))
    assert not report.changed, str(report)
    assert all(one.turns[-1].before == one.turns[-1].after for one in report.conversations)
    assert (
        sum(one.usage_after.model_calls - one.usage_before.model_calls for one in report.conversations) == 0
    )


async def test_a_workflow_gets_typed_results_its_clock_and_no_sleep(start, workers, again):
    def weigh(name: str, at: float) -> dict[str, float]:
        RAN.append(name)
        return {"kg": random.random()}

    def flow(pause):
        @workflow(name="flow", workers=["worker"], tools=[weigh])
        async def run(ctx, text):
            async def one(task):
                return await ctx.call(weigh, name=await ctx.assign("worker", task), at=now)

            now = await ctx.now()
            await ctx.sleep(pause)
            return str(sum(found["kg"] for found in await asyncio.gather(one("?a"), one("b"))))

        return run, Agent("worker")

    chat = (await start(*flow(0.01))).conversation()
    RAN.clear()
    await chat.post("Go")
    await until(lambda: RAN)
    workers.release("?a")
    await chat.wait()
    assert_same(again(*flow(86_400)))


async def test_a_call_that_was_not_recorded_is_reported_and_not_run(start, planner, again, emulator):
    planner.plans = {"Look": call("look_up", order="7")}
    runtime = await start(desk_of(look_up))
    for text in ("Hello", "Look", "Bye"):
        await runtime.conversation("c").send(text)
    await runtime.conversation("other").send("Hello")
    planner.plans = {"Look": call("look_up", order="8")}
    report = again(desk_of(look_up))
    assert contrast(report) == ('desk calls look_up({"order": "7"})', 'desk calls look_up({"order": "8"})')
    lines = str(report).splitlines()
    assert lines[0] == "c, turn 2 of 3: Look" and "not recorded, and not run: desk calls look_up" in lines[3]
    assert "7 weighs" in lines[5].partition("|")[0] and "cannot be made" in lines[5].partition("|")[2]


async def test_routing_approvals_and_endings_are_compared_and_wording_is_not(start, planner, again, emulator):
    planner.plans = {"Refund": call("refund", cents=5)}
    chat = (await start(desk_of(refund))).conversation()
    await chat.decide((await chat.send("Refund")).approvals[0].id, approve=True)
    assert contrast(again(desk_of(refund.function))) == (
        'desk asks for approval of refund({"cents": 5})',
        "desk answers",
    )
    reworded = again(desk_of(refund, output_guardrails=[lambda ctx, text: text.upper()]))
    assert not reworded.changed and "1 more differ only in wording" in str(reworded)
    assert (
        "the turn fails" in contrast(again(desk_of(refund, output_guardrails=[lambda ctx, text: False])))[1]
    )
    planner.plans = {("desk", "Refund"): transfer("staff")}
    assert contrast(again(desk_of(handoffs=["staff"]), Person("staff")))[1] == "desk hands off to staff"


async def test_typed_output_is_compared_in_workers_too(start, again, emulator):
    class Score(BaseModel):
        points: int

    points = {"desk": 1, "judge": 1}

    def play(request):
        return (
            assign("judge", "Go")
            if request.tools and not request.results
            else Score(points=points[request.agent])
        )

    agents = Agent("desk", workers=["judge"], output=Score), Agent("judge", output=Score)
    await (await start(*agents, play=play)).conversation().send("Go")
    points["desk"] = 2
    assert contrast(again(*agents)) == ('desk answers {"points": 1}', 'desk answers {"points": 2}')
    points["judge"] = 3
    assert contrast(again(*agents)) == ('judge returns {"points": 1}', 'judge returns {"points": 3}')


async def test_many_play_at_once_and_no_hosted_tool_that_acts_is_offered(start, again, emulator):
    runtime = await start(Agent("desk"), play=lambda _: "Hi.")
    await asyncio.gather(*(runtime.conversation().send("Hello") for _ in range(6)))
    everyone = asyncio.Barrier(5)

    async def together(request):
        await everyone.wait()
        return Answer("Hi.")

    emulator.play = together
    shop = {
        "type": "mcp",
        "server_label": "shop",
        "server_url": "https://shop.example",
        "require_approval": "never",
    }
    assert len(again(Agent("desk", tools=[shop, {"type": "web_search"}]), limit=5).conversations) == 5
    assert {request.tools for request in emulator.requests} == {("web_search",)}


async def test_what_keeps_a_replay_from_running_is_an_error_and_no_change(start, again, emulator, tmp_path):
    await (await start(Agent("desk"), play=lambda _: "Hi.")).conversation("c").send("Hello")
    with pytest.raises(NotFound, match="'d'"):
        again(Agent("desk"), conversations=["c", "d"])
    assert not emulator.requests
    (wrong := tmp_path / "export.json").write_text(json.dumps({"id": "c"}))
    with pytest.raises(InvalidInput, match="--save"):
        replay(Team(Agent("desk"), model=emulator.model()), wrong)
    emulator.play = lambda _: faults.quota()
    with pytest.raises(TurnFailed, match="quota"):
        again(Agent("desk"))
