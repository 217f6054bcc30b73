import asyncio
import json

import pytest
from helpers import collect, until
from pydantic import BaseModel

from callboard import (
    Agent,
    BlockingRuntime,
    Busy,
    CallboardError,
    ClusterError,
    Conflict,
    Conversation,
    ConversationClosed,
    Handoff,
    InvalidInput,
    NotFound,
    Runtime,
    Team,
    TurnFailed,
    filters,
    tool,
)
from callboard.messages.requests import Cancel, GetData, GetSummary
from callboard.runtime.caller import Caller
from callboard.testing import Answer, assign, call, faults, script, transfer


def parrot(request):
    return (
        faults.hang("Let me think about it", after=2)
        if request.last.text == "hang"
        else f"re: {request.last.text}"
    )


@pytest.fixture
async def runtime(start):
    return await start(Agent("a"), play=parrot)


@pytest.fixture
def chat(runtime):
    return runtime.conversation("c")


async def texts(chat):
    return [entry.text for entry in await chat.transcript()]


async def test_turns_are_taken_one_at_a_time_in_order_of_arrival(chat):
    await asyncio.gather(*(chat.send(str(n)) for n in range(5)))
    assert await texts(chat) == [text for n in range(5) for text in (str(n), f"re: {n}")]


async def test_a_busy_conversation_rejects_or_is_interrupted_as_asked(chat, emulator):
    hanging = await chat.post("hang")
    await until(lambda: emulator.requests)
    with pytest.raises(Busy, match="middle of a turn"):
        await chat.send("no", when_busy="reject")
    assert (await chat.send("now", when_busy="interrupt")).text == "re: now"
    assert (await chat.wait(hanging)).status == "cancelled"
    assert await texts(chat) == ["hang", "now", "re: now"]


async def test_a_full_queue_refuses_and_a_queued_message_can_be_cancelled(chat):
    turns = [await chat.post("hang") for _ in range(33)]
    with pytest.raises(Busy, match="32 messages"):
        await chat.post("one too many")
    await chat.cancel(turns[5])
    assert (await chat.wait(turns[5])).status == "cancelled"
    await chat.post("now there is room")


async def test_a_repeated_id_gives_the_same_reply_and_starts_nothing(chat, emulator):
    first, twin = await asyncio.gather(chat.send("hi", id="m"), chat.send("hi", id="m"))
    await chat.send("later")
    replayed = await collect(chat.stream("hi", id="m"))
    assert first == twin == replayed[-1].reply
    assert [event.delta for event in replayed if event.type == "text"] == ["re: hi"]
    assert len(emulator.requests) == 2


async def test_cancel_reaches_the_whole_tree_and_keeps_what_had_finished(start, emulator, mode):
    running = asyncio.Event()

    async def pay():
        running.set()
        await asyncio.Future()

    play = script(
        a=[[assign("quick", "t"), assign("slow", "t"), call("pay")], lambda r: json.dumps(r.texts("result"))],
        quick=["finished"],
        slow=[assign("deep", "t")],
        deep=[faults.hang("Let me think", after=1)],
    )
    agents = (
        Agent("a", tools=[pay], workers=["quick", "slow"]),
        Agent("quick"),
        Agent("slow", workers=["deep"]),
        Agent("deep"),
    )
    chat, events = (await start(*agents, play=play, mode=mode)).conversation(), []
    async for event in chat.stream("go"):
        events.append((event.type, event.agent, event.outcome))
        if (
            {("text", "deep", None), ("return", "quick", "done")} <= set(events)
            and event.agent != "a"
            and running.is_set()
        ):
            running.clear()
            await chat.cancel()
    assert event.reply.status == "cancelled"
    assert {
        ("text_reset", "deep", None),
        ("return", "deep", "cancelled"),
        ("tool_result", "a", "unknown"),
    } <= set(events)
    await until(lambda: any(request.aborted for request in emulator.requests))
    finished, cancelled, unknown = json.loads((await chat.send("well?")).text)
    assert (finished, "cancelled" in cancelled, "unknown" in unknown) == ("finished", True, True)


async def test_cancelling_right_after_a_handoff_loses_no_history(start, emulator):
    chat = (
        await start(
            Agent("a", handoffs=["b"]), Agent("b"), play=script(a=[transfer("b")], b=[faults.hang(), "ok"])
        )
    ).conversation()
    await chat.post("one")
    await until(lambda: len(emulator.requests) == 2)
    await chat.cancel()
    await chat.send("two")
    assert (emulator.requests[-1].agent, emulator.requests[-1].texts()) == ("b", ["one", "two"])


async def test_a_closed_conversation_refuses_input_but_can_be_read_and_forked(chat):
    await chat.send("one", id="first")
    running, queued = await chat.post("hang"), await chat.post("never")
    await chat.close()
    assert (await chat.wait(running)).status == "cancelled"
    for refused in (chat.wait(queued), chat.send("more"), chat.set_data({"a": 1})):
        with pytest.raises(ConversationClosed):
            await refused
    assert (await chat.send("one", id="first")).text == "re: one"
    assert (await (await chat.fork()).send("again")).text == "re: again"


async def test_a_team_closes_a_case_by_its_own_condition(start):
    runtime = await start(Agent("a"), play=parrot, close_when=lambda ctx: "bye" in ctx.transcript[-1].text)
    chat = runtime.conversation()
    await chat.send("hello")
    assert (await chat.send("bye")).status == "done"
    with pytest.raises(ConversationClosed):
        await chat.send("wait")


async def test_a_reader_that_reconnects_gets_the_rest_and_the_text_so_far(chat):
    stored = [event for event in await collect(chat.stream("one")) if event.seq]
    assert await collect(chat.events()) == stored
    async for event in chat.stream("hang"):
        if event.type == "text":
            break
    rest = []
    async for event in chat.events(after=stored[-1].seq):
        rest.append(event)
        if event.type == "text":
            await chat.cancel()
    assert rest[1].delta.startswith("Let")
    assert [event.type for event in rest if event.type != "text"] == ["input", "text_reset", "done"]


@pytest.mark.slow
async def test_a_reader_that_stops_reading_neither_stalls_the_turn_nor_collects_its_events(start):
    noop = tool(lambda: "ok", name="noop")
    play = script(a=[*[[call("noop")] * 120] * 12, "done"])
    chat = (await start(Agent("a", tools=[noop]), play=play, mode={"state": "chain"})).conversation()
    stream = chat.stream("go")
    first = await anext(stream)
    assert (await chat.wait()).text == "done"
    following = stream.ag_frame.f_locals["events"]
    assert len(following.ag_frame.f_locals["pending"].events) < 2_300
    seqs = [event.seq for event in [first, *await collect(stream)] if event.seq]
    assert seqs == list(range(1, 2 * 12 * 120 + 4))


async def test_a_fork_goes_its_own_way_from_any_finished_turn(chat, runtime):
    await asyncio.gather(chat.send("one", id="first"), chat.send("two"))
    early, late = await chat.fork("early", after="first"), await chat.fork()
    await early.send("other")
    await chat.delete()
    assert await texts(early) == ["one", "re: one", "other", "re: other"]
    assert await texts(late) == ["one", "re: one", "two", "re: two"]
    with pytest.raises(Conflict, match="already exists"):
        await late.fork("early")
    with pytest.raises(NotFound, match="no finished turn 'nope'"):
        await late.fork(after="nope")


async def test_conversations_are_listed_newest_first_and_exported_as_json(runtime):
    for id in "xyz":
        await runtime.conversation(id).send(f"about {id}", data={"customer": 7})
    await runtime.conversation("y").close()
    await runtime.conversation("never used").transcript()
    listed = await runtime.conversations()
    assert [(one.id, one.status) for one in listed] == [("y", "closed"), ("z", "idle"), ("x", "idle")]
    assert await runtime.conversations(before=listed[0].updated_at, limit=1) == listed[1:2]
    assert await runtime.conversations(status="closed") == listed[:1]
    exported = json.loads(json.dumps(await runtime.conversation("x").export()))
    assert (exported["title"], exported["data"], exported["usage"]["model_calls"]) == (
        "about x",
        {"customer": 7},
        1,
    )
    assert [entry["text"] for entry in exported["transcript"]] == ["about x", "re: about x"]
    with pytest.raises(NotFound):
        await runtime.conversation("never used").export()


async def test_deletion_leaves_no_trace_in_the_file_or_its_log(runtime, chat, store):
    def traces():
        return sum(file.read_bytes().count(b"private words") for file in store.parent.iterdir())

    await runtime.conversation("neighbour").send("kept")
    await chat.send("private words " * 1000)
    running = asyncio.create_task(chat.send("hang"))
    await until(lambda: runtime.conversations(status="running"))
    assert traces()
    await chat.delete()
    assert traces() == 0
    assert (await running).status == "cancelled"
    assert [one.id for one in await runtime.conversations()] == ["neighbour"]
    await chat.send("anew")
    assert await texts(chat) == ["anew", "re: anew"]


@pytest.mark.parametrize("queued", [False, True])
async def test_a_sender_that_was_cut_off_does_not_bring_a_deleted_conversation_back(runtime, chat, queued):
    if queued:
        await chat.post("hang")
    shards = [shard.handle for shard in runtime._open.manager.shards]
    cut_off = Caller(shards, runtime._open.manager.check_shard)
    sending = asyncio.create_task(Conversation(chat.id, cut_off, runtime.chart, None).send("hang"))
    await until(lambda: cut_off._pending and cut_off._links[0].is_up)
    await cut_off.ask(chat.id, GetSummary())  # Answered in order, so the message is stored.
    await cut_off._links[0].close()
    await chat.delete()
    await cut_off.relink(shards)
    await cut_off.ask(chat.id, GetData())
    assert await runtime.conversations() == []
    with pytest.raises(NotFound):
        await sending
    await cut_off.close()


async def test_the_first_agent_takes_over_from_one_that_is_gone_and_gets_only_what_that_one_had(
    start, emulator
):
    old = Agent("a", handoffs=[Handoff("b", filter=filters.redact("secret"))]), Agent("b")
    await (
        (await start(*old, play=script(a=[transfer("b")], b=["from b"], new=["from new"])))
        .conversation("c")
        .send("a secret")
    )
    reply = await (await start(Agent("new"))).conversation("c").send("anyone?")
    assert (reply.agent, emulator.requests[-1].texts()) == ("new", ["a [redacted]", "from b", "anyone?"])


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ("👩‍👩‍👧 é", "👩‍👩‍👧 é"),
        ("nul\0byte", "nul\0byte"),
        ("lone \ud83d", "lone \ufffd"),
        ("\ud83d\ude00", "😀"),
    ],
    ids=range(4),
)
async def test_any_text_makes_the_round_trip(chat, sent, kept):
    assert (await chat.send(sent)).text == f"re: {kept}"


@pytest.mark.parametrize(
    ("complaint", "message", "options"),
    [
        ("limit is 1,000,000", "x" * 1_000_001, {}),
        ("is empty", " \n", {}),
        ("must be text, not dict", {"role": "user"}, {}),
        ("turn id must be text", "hi", {"id": 7}),
        ("when_busy must be", "hi", {"when_busy": "drop"}),
        ("No such file", "hi", {"attachments": ["nowhere.png"]}),
        (r"data\['db'\] cannot be stored", "hi", {"data": {"db": object()}}),
        ("limit is 256,000", "hi", {"data": {"big": "x" * 256_000}}),
    ],
    ids=range(8),
)
async def test_bad_input_is_refused_and_changes_nothing(runtime, chat, complaint, message, options):
    with pytest.raises(InvalidInput, match=complaint):
        await chat.send(message, **options)
    assert await runtime.conversations() == []


async def test_no_caller_is_left_waiting_when_the_runtime_closes(emulator, store):
    emulator.play = parrot
    runtime = Runtime(Team(Agent("a"), model=emulator.model()), address="inline", store=store)
    with pytest.raises(CallboardError, match="not open"):
        runtime.conversation()
    async with runtime:
        waiting = asyncio.create_task(runtime.conversation().send("hang"))
        await until(lambda: emulator.requests)
    with pytest.raises(ClusterError, match="was closed"):
        await waiting


def test_the_blocking_client_takes_several_turns(emulator, store):
    gated = tool(lambda: "ran", name="gated", approval=True)
    emulator.play = script(a=[Answer("one two three"), call("gated"), "done", call("gated")])
    team = Team(Agent("a", tools=[gated]), model=emulator.model())
    with BlockingRuntime(team, address="inline", store=store) as runtime:
        chat = runtime.conversation()
        assert "".join(event.delta or "" for event in chat.stream("hi")) == "one two three"
        assert chat.decide(chat.send("go").approvals[0].id, approve=True).text == "done"
        assert len(chat.fork().transcript()) == 4
    with pytest.raises(TurnFailed, match="'gated' needs an approval"):
        team.run("go", address="inline", store=store)


async def test_a_failure_is_logged_only_if_nobody_waits_for_it(start, caplog):
    runtime = await start(Agent("clerk"), play=lambda request: faults.HttpError(400, "no more today"))
    with pytest.raises(TurnFailed):
        await runtime.conversation("heard").send("Hello")
    await runtime.conversation("unheard").post("Hello")
    await until(lambda: caplog.messages)
    (warning,) = caplog.messages
    assert "'unheard' failed" in warning and "no more today" in warning


async def test_the_first_agent_takes_over_when_a_waiting_worker_and_its_assigner_are_both_gone(start):
    old = Agent("a", workers=["b"]), Agent("b", tools=[tool(lambda: "paid", name="pay", approval=True)])
    play = script(a=[assign("b", "t")], b=[call("pay")], solo=["here"])
    (approval,) = (await (await start(*old, play=play)).conversation("c").send("go")).approvals
    chat = (await start(Agent("solo"))).conversation("c")
    assert (await asyncio.wait_for(chat.decide(approval.id, approve=True), 60)).text == "here"


async def test_a_waiting_handoff_that_has_gained_an_input_goes_back_to_the_model(start):
    class Ticket(BaseModel):
        why: str

    tools = [tool(lambda: "paid", name="pay", approval=True)]
    play = script(a=[[call("pay"), transfer("b")], lambda request: request.last.text])
    runtime = await start(Agent("a", tools=tools, handoffs=["b"]), Agent("b"), play=play)
    (approval,) = (await runtime.conversation("c").send("go")).approvals
    runtime = await start(Agent("a", tools=tools, handoffs=[Handoff("b", input=Ticket)]), Agent("b"))
    reply = await runtime.conversation("c").decide(approval.id, approve=True)
    assert (reply.agent, reply.text) == ("a", "Error: invalid arguments: why: Field required")


async def test_a_repeated_cancel_frame_does_not_end_a_later_turn(runtime, chat):
    await chat.send("one")
    before, frame = await chat.summary(), Cancel(id="sent twice")
    await runtime._open.caller.ask(chat.id, frame)
    assert await chat.summary() == before
    await chat.post("hang")
    await runtime._open.caller.ask(chat.id, frame)
    assert (await chat.summary()).status == "running"


async def test_a_bug_in_the_callers_link_is_logged_and_leaves_nobody_waiting(runtime, chat, caplog):
    await chat.send("one")
    (link,) = runtime._open.caller._links
    on_frame = link._on_frame

    def once(*_):
        link._on_frame = on_frame
        raise KeyError("oops")

    link._on_frame = once
    with pytest.raises(CallboardError, match=r"a bug in Callboard.*oops"):
        await chat.summary()
    assert "KeyError: 'oops'" in caplog.text
    assert (await chat.send("two")).text == "re: two"
