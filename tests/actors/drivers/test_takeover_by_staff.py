"""Staff take control, write more than once and hand back, without waiting for the user."""

import asyncio
from contextlib import aclosing

import pytest
from a2a_kit import running_peer
from helpers import outline, until
from later_kit import at_rest, events_of

from callboard import (
    Agent,
    Conflict,
    ConversationClosed,
    Handoff,
    InvalidInput,
    Limits,
    NotFound,
    Person,
    Price,
    Quota,
    Remote,
    Team,
    TurnFailed,
    Worker,
    Workspace,
    filters,
    tool,
    workflow,
)
from callboard.testing import Answer, assign, call, faults, replay, save_conversations, transfer

STAFF = Person("staff", handoffs=["bot"])


async def said(chat):
    return [(entry.author, entry.text) for entry in await chat.transcript()]


async def test_staff_write_twice_and_hand_back_and_the_agent_sees_it_all(start, planner, emulator):
    runtime = await start(Agent("bot"), STAFF, play=planner)
    chat = runtime.conversation()
    await chat.send("hello")
    first = await chat.take_over("Ann here.", by="ann", id="one")
    assert (first.status, first.agent, first.text, first.usage.model_calls) == (
        "done",
        "staff",
        "Ann here.",
        0,
    )
    assert await chat.take_over("Ann here.", by="ann", id="one") == first
    with pytest.raises(Conflict, match="Choose another id"):
        await chat.take_over("Other words.", id="one")
    await chat.take_over("It is refunded.")
    assert not await events_of(chat, "pending")

    assert (await chat.take_over(handoff="bot")).agent == "bot"
    shown = " ".join(emulator.requests[-1].texts("assistant") + emulator.requests[-1].texts("user"))
    assert shown.count("Ann here.") == shown.count("It is refunded.") == 1
    assert (await said(chat))[2:4] == [("staff", "Ann here."), ("staff", "It is refunded.")]
    assert [one.by for one in await events_of(chat, "takeover")] == ["ann", None, None]
    assert "takeover" not in [event.type async for event in chat.events(view="user")]
    assert (await chat.send("thanks")).text == "re thanks"


async def test_it_cancels_the_open_turn_passes_the_filter_and_gets_the_queue(start, planner):
    ran = []
    refund = tool(lambda: ran.append("refund"), name="refund", approval=True)
    planner.plans["card 4111"] = call("refund")
    bot = Agent("bot", tools=[refund], handoffs=[Handoff("staff", filter=filters.redact("4111"))])
    chat = (await start(bot, STAFF, play=planner)).conversation()
    waiting = await chat.send("card 4111")
    await chat.post("anyone?")
    (pending,) = (await chat.take_over(by="ann")).pending
    assert (await chat.wait(waiting.id)).status == "cancelled" and not ran
    assert [one.text for one in await chat.transcript(pending=pending.id)] == ["card [redacted]", "anyone?"]
    with pytest.raises(Conflict, match="is to answer a message already"):
        await chat.take_over("Unread, that message would count as answered.")
    assert (await chat.resolve(pending.id, "Here.", handoff="bot")).agent == "bot"


async def test_it_needs_no_model_after_a_failure_and_outlives_a_restart(start, planner, emulator):
    planner.plans["hello"] = faults.quota()
    runtime = await start(Agent("bot"), STAFF, play=planner)
    chat = runtime.conversation("c")
    with pytest.raises(TurnFailed, match="quota"):
        await chat.send("hello")
    calls = len(emulator.requests)
    (pending,) = (await chat.take_over()).pending
    chat = (await start(Agent("bot"), STAFF, play=planner)).conversation("c")
    assert (await chat.resolve(pending.id, "Ann here.")).text == "Ann here."
    assert (await chat.summary()).error is None and len(emulator.requests) == calls


async def test_a_workflow_cleans_up_and_is_not_run_again(start):
    steps = []

    @workflow(
        tools=[tool(lambda: "ok", name="pay", approval=True), tool(lambda: steps.append("undo"), name="undo")]
    )
    async def bot(ctx, message):
        if message != "pay":
            return "back"
        try:
            await ctx.call("pay")
        finally:
            await ctx.call("undo")

    chat = (await start(bot, STAFF)).conversation()
    await chat.send("pay")
    assert (await chat.take_over("Ann here.")).text == "Ann here."
    assert steps == ["undo"]
    assert (await chat.send("hi")).pending


async def test_what_cannot_be_taken_over_is_refused(start, planner):
    runtime = await start(Agent("bot"), STAFF, play=planner)
    chat = runtime.conversation()
    with pytest.raises(NotFound):
        await chat.take_over()
    await chat.send("hello")
    for wrong, reason in (
        ({"person": "bot"}, "no Person 'bot'"),
        ({"handoff": "nobody"}, "cannot hand off"),
        ({"text": " "}, "not empty"),
    ):
        with pytest.raises(InvalidInput, match=reason):
            await chat.take_over(**wrong)
    await chat.close()
    with pytest.raises(ConversationClosed):
        await chat.take_over()


async def test_a_replay_takes_over_where_staff_did(start, planner, emulator, store, tmp_path):
    chat = (await start(Agent("bot"), STAFF, play=planner)).conversation()
    await chat.send("hello")
    await chat.take_over("Ann here.")
    (pending,) = (await chat.take_over()).pending
    await chat.resolve(pending.id, "Over to you.", handoff="bot")
    team, calls = Team(Agent("bot"), STAFF, model=emulator.model()), len(emulator.requests)
    saved = await asyncio.to_thread(save_conversations, team, tmp_path / "saved", store=store)
    await asyncio.to_thread(replay, team, *saved)
    before, after = emulator.requests[calls - 1], emulator.requests[-1]
    assert len(emulator.requests) == 2 * calls and outline(after) == outline(before)


async def test_the_inbox_is_watched_on_every_shard(start, planner):
    runtime = await start(Agent("bot"), STAFF, play=planner, runtime={"shards": 2})
    async with aclosing(runtime.watch_inbox()) as changes:
        assert (await anext(changes)).pending == 0
        for count in range(1, 7):
            await runtime.conversation(f"c{count}").send("hello")
            await runtime.conversation(f"c{count}").take_over()
            async with asyncio.timeout(10):  # Sooner than a shard answers by itself.
                while (await anext(changes)).pending != count:
                    pass


def seen_by(emulator, agent):
    requests = [one for one in emulator.requests if one.agent == agent]
    return " ".join(text for one in requests for role in ("user", "assistant") for text in one.texts(role))


@pytest.mark.parametrize(
    ("to_billing", "to_sales", "passed"),
    [
        (filters.redact("4111"), None, "card [redacted] of Kim"),
        (filters.redact("4111"), filters.redact("Kim"), "card [redacted] of [redacted]"),
        (filters.last(1), filters.nest(), "Ann here."),
    ],
)
async def test_without_an_edge_it_is_no_way_round_a_filter(start, emulator, to_billing, to_sales, passed):
    triage = Agent(
        "triage", handoffs=[Handoff("sales", filter=to_sales), Handoff("billing", filter=to_billing)]
    )
    staff = Person("staff", handoffs=["billing", "triage"])
    chat = (
        await start(triage, Agent("billing"), Agent("sales"), staff, play=lambda _: "Yes.")
    ).conversation()
    await chat.send("card 4111 of Kim")
    await chat.send("well?")
    await chat.take_over("Back to you.", handoff="triage")
    assert emulator.requests[-1].texts("user").count("card 4111 of Kim") == 1
    assert not any(
        text.count("redacted") or text.count("well?") > 1 for text in emulator.requests[-1].texts("user")
    )
    await chat.take_over("Ann here.", handoff="billing")
    assert passed in seen_by(emulator, "billing") and "4111" not in seen_by(emulator, "billing")


async def test_without_an_edge_it_passes_on_no_files_that_were_kept_back(start, planner):
    planner.plans["read"] = call("read_file", path="card.txt")
    triage = Agent("triage", tools=[Workspace()], handoffs=[Handoff("billing", files="none")])
    members = triage, Agent("billing", tools=[Workspace()]), Person("staff", handoffs=["billing", "triage"])
    chat = (await start(*members, play=planner)).conversation()
    await chat.send("hello")
    await chat.files.put("card.txt", "4111")
    await chat.take_over(handoff="triage")
    assert "4111" in (await chat.send("read")).text
    await chat.take_over(handoff="billing")
    assert "4111" not in (await chat.send("read")).text


@pytest.mark.parametrize("is_workers", [True, False])
async def test_it_is_refused_where_it_would_get_round_a_filter_that_it_cannot_run(start, planner, is_workers):
    redact = filters.redact("4111")

    async def begin(*handoffs, staff=("triage", "billing")):
        workers = [Worker("billing", filter=redact)] if is_workers else []
        desk = Agent("desk", handoffs=[] if is_workers else [Handoff("billing", filter=redact)])
        triage = Agent("triage", handoffs=["desk", *handoffs], workers=workers)
        runtime = await start(triage, desk, Agent("billing"), Person("staff", handoffs=staff), play=planner)
        await (chat := runtime.conversation()).send("card 4111")
        return chat

    with pytest.raises(InvalidInput, match="reaches 'billing' only through a filter"):
        await (await begin()).take_over()
    assert (await (await begin(staff=["triage", "desk"])).take_over()).pending
    chat = await begin(Handoff("staff", filter=redact, when=lambda ctx: False))
    (pending,) = (await chat.take_over()).pending
    assert (await chat.transcript(pending=pending.id))[0].text == "card [redacted]"


async def test_a_person_who_is_also_a_worker_is_no_way_round_a_filter(start, planner):
    triage = Agent("triage", handoffs=["desk"], workers=["staff"])
    desk = Agent("desk", handoffs=[Handoff("billing", filter=filters.redact("4111"))])
    runtime = await start(triage, desk, Agent("billing"), Person("staff", handoffs=["billing"]), play=planner)
    await (chat := runtime.conversation()).send("card 4111")
    with pytest.raises(InvalidInput, match="reaches 'billing' only through a filter"):
        await chat.take_over(handoff="billing")


async def test_background_work_that_ends_meanwhile_gets_round_no_filter(start, planner, emulator):
    gate = asyncio.Event()

    @tool(background=True)
    async def look_up() -> str:
        """Look up."""
        await gate.wait()
        return "card 4111"

    planner.plans["look"] = call("look_up")
    triage = Agent("triage", tools=[look_up], handoffs=[Handoff("billing", filter=filters.redact("4111"))])
    members = triage, Agent("billing", handoffs=["triage"]), Person("staff", handoffs=["billing"])
    chat = (await start(*members, play=planner)).conversation()
    await chat.send("look")
    await chat.take_over("Ann here.", handoff="billing")
    gate.set()
    await at_rest(chat)
    planner.plans["billing", "back"] = transfer("triage")
    await chat.send("back")
    assert "4111" not in seen_by(emulator, "billing") and "card" in seen_by(emulator, "triage")


async def test_a_person_without_an_edge_hears_of_background_work_through_the_filter(start, planner):
    gate = asyncio.Event()

    @tool(background=True)
    async def refund() -> str:
        await gate.wait()
        return "Refunded to 4111"

    planner.plans["refund"] = call("refund")
    triage = Agent("triage", tools=[refund], handoffs=[Handoff("billing", filter=filters.redact("4111"))])
    chat = (await start(triage, Agent("billing"), Person("staff"), play=planner)).conversation()
    await chat.send("refund")
    await chat.take_over("Ann here.")
    gate.set()
    (work,) = await chat.assignments()
    (waiting,) = (await chat.wait(work.id)).pending
    assert waiting.message.endswith("Refunded to [redacted]")


async def test_a_schedule_goes_to_the_person_and_a_fork_and_an_export_keep_the_takeover(start, planner):
    chat = (await start(Agent("bot"), STAFF, play=planner)).conversation()
    await chat.send("hello")
    await chat.take_over("Ann here.", by="ann")
    fork = await chat.fork()
    assert (await fork.take_over("In the fork.", handoff="bot")).agent == "bot"
    await chat.note("ping", every=3_600, delay=0.01)
    await until(lambda: events_of(chat, "pending"))
    (asked,) = await events_of(chat, "pending")
    assert asked.pending.message == "ping"
    await chat.resolve(asked.pending.id, "Seen.", handoff="bot")
    exported = await chat.export()
    assert [one["by"] for one in exported["events"] if one["type"] == "takeover"] == ["ann"]
    assert len(await chat.timers()) == 1 and ("staff", "In the fork.") not in await said(chat)


async def test_a_retry_after_the_hand_back_failed_says_nothing_twice(start, planner):
    chat = (await start(Agent("bot"), STAFF, play=planner)).conversation()
    await chat.send("hello")
    failures = [faults.quota()]
    planner.plans = dict.fromkeys(["hello", "Ann here."], lambda _: failures.pop() if failures else "Back.")
    with pytest.raises(TurnFailed, match="quota"):
        await chat.take_over("Ann here.", handoff="bot")
    assert (await chat.retry()).text == "Back."
    assert (await said(chat))[2:] == [("staff", "Ann here."), ("bot", "Back.")]


async def test_staff_can_write_when_the_quota_is_spent_and_no_model_runs(start, planner, emulator):
    planner.plans["paid"] = Answer("Yes.", usage={"input_tokens": 1_000_000, "output_tokens": 0})
    runtime = await start(Agent("bot"), STAFF, play=planner, model=emulator.model(price=Price(2, 0)))
    await runtime.set_quota("acme", Quota(cost=1))
    await (chat := runtime.conversation(tenant="acme")).send("paid")
    assert (await chat.take_over("Ann here.")).text == "Ann here."
    with pytest.raises(TurnFailed, match="quota"):
        await chat.take_over(handoff="bot")
    assert len(emulator.requests) == 1


async def test_a_remote_agents_task_is_cancelled_and_it_gets_control_back(start):
    async with running_peer() as peer:
        chat = (await start(Remote("far", peer.url), Person("staff", handoffs=["far"]))).conversation()
        await chat.post("dig slowly")
        await until(lambda: peer.messages)
        assert (await chat.take_over("Ann here.")).text == "Ann here."
        assert len(peer.cancelled) == 1
        (pending,) = (await chat.send("go on")).pending
        assert (await chat.resolve(pending.id, handoff="far")).text.endswith("go on")


@pytest.mark.parametrize("history", [False, True])
@pytest.mark.parametrize("filter", [None, filters.redact("4111")])
async def test_a_hand_back_starts_no_remote_task_again(start, history, filter):
    async with running_peer() as peer:
        staff = Person("staff", handoffs=[Handoff("far", filter=filter)])
        chat = (await start(Remote("far", peer.url, history=history), staff)).conversation()
        await chat.send("charge 4111")
        assert (await chat.take_over(handoff="far")).agent == "far"
        assert peer.texts == ["charge 4111"]
        assert (await chat.send("thanks")).text == "Did: thanks"


async def test_an_edge_to_a_remote_agent_keeps_nothing_from_the_person(start, planner):
    far = Remote("far", "http://127.0.0.1:9")  # It is never called.
    for edges in ({"handoffs": ["far"]}, {"workers": ["far"]}):
        members = Agent("bot", **edges), far, Person("staff", handoffs=["bot", "far"])
        await (chat := (await start(*members, play=planner)).conversation()).send("hello")
        (pending,) = (await chat.take_over()).pending
        assert [one.text for one in await chat.transcript(pending=pending.id)] == ["hello", "re hello"]


@pytest.mark.slow
async def test_on_ray_it_cancels_a_worker_and_outlives_a_restart(start, planner, emulator):
    planner.plans["card 4111"] = assign("clerk", "refund")
    clerk = Agent("clerk", tools=[tool(lambda: "refunded", name="refund", approval=True)])
    bot = Agent("bot", workers=["clerk"], handoffs=[Handoff("billing", filter=filters.redact("4111"))])
    members = bot, clerk, Agent("billing"), Person("staff", handoffs=["billing"])

    async def play(request):
        return call("refund") if request.agent == "clerk" else await planner(request)

    chat = (await start(*members, play=play, address=None)).conversation("c")
    waiting = await chat.send("card 4111")
    (pending,) = (await chat.take_over(by="ann")).pending
    chat = (await start(*members, play=play, address=None)).conversation("c")
    assert waiting.approvals and (await chat.wait(waiting.id)).status == "cancelled"
    assert (await chat.resolve(pending.id, "Ann here.", handoff="billing")).agent == "billing"
    assert "card [redacted]" in seen_by(emulator, "billing") and "4111" not in seen_by(emulator, "billing")


async def test_a_retry_after_a_broken_filter_still_takes_over(start, planner):
    failures = [RuntimeError("down")]

    def flaky(entries):
        if failures:
            raise failures.pop()
        return entries

    bot = Agent("bot", handoffs=[Handoff("staff", filter=flaky)])
    chat = (await start(bot, STAFF, play=planner)).conversation()
    await chat.send("hello")
    with pytest.raises(TurnFailed, match="down"):
        await chat.take_over("Ann here.")
    await chat.retry()
    assert (await said(chat))[2:] == [("staff", "Ann here.")]


async def test_a_hand_back_runs_a_workflow_only_for_a_new_message(start):
    ran = []

    @workflow
    async def bot(ctx, message):
        ran.append(message)
        return "Done."

    chat = (await start(bot, STAFF)).conversation()
    await chat.send("pay")
    assert (await chat.take_over("Ann here.", handoff="bot")).agent == "bot"
    await chat.resolve((await chat.take_over()).pending[0].id, handoff="bot")
    await chat.take_over("Ann again.")
    await chat.resolve((await chat.send("ship")).pending[0].id, handoff="bot")
    await chat.send("thanks")
    assert ran == ["pay", "ship", "thanks"]


async def test_the_limit_on_handoffs_does_not_stop_staff(start, planner):
    chat = (await start(Agent("bot"), STAFF, play=planner, limits=Limits(handoffs=0))).conversation()
    await chat.send("hello")
    assert (await chat.take_over("Ann here.", handoff="bot")).agent == "bot"
