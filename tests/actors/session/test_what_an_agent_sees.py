import sqlite3

import pytest
from helpers import asked, collect, everything, outline
from openai import AsyncOpenAI
from pydantic import BaseModel

from callboard import (
    Agent,
    Conflict,
    Context,
    Entry,
    Handoff,
    InvalidInput,
    TurnFailed,
    Worker,
    filters,
    tool,
)
from callboard.testing import Answer, Emulator, assign, call, faults, script, transfer

CARD = filters.redact(r"\d{16}")
NUMBER = "4242424242424242"


class Ticket(BaseModel):
    topic: str
    card: int = 0


def refund(order: str):
    return f"refunded {order}"


async def test_what_a_filter_kept_never_comes_back_and_cannot_be_passed_on(start, mode, emulator):
    agents = (
        Agent("a", handoffs=[Handoff("b", filter=CARD)]),
        Agent("b", handoffs=["c"], workers=["w"]),
        Agent("c"),
        Agent("w"),
    )
    play = script(a=[transfer("b")], b=["b1", assign("w", "t"), transfer("c")], w=["w1"], c=["c1"])
    await (await start(*agents, play=play, mode=mode)).conversation("x").send(f"My card is {NUMBER}")
    chat = (await start(*agents, mode=mode)).conversation("x")
    await chat.send("more")
    assert [request.seen[0].text for request in emulator.requests[1:]] == ["My card is [redacted]"] * 5
    assert NUMBER in (await chat.transcript())[0].text


async def test_an_agent_skips_what_it_holds_in_another_form(start, mode, emulator):
    agents = Agent("a", handoffs=[Handoff("b", filter=[CARD, filters.nest()])]), Agent("b", handoffs=["a"])
    chat = (
        await start(*agents, play=script(a=["a1", transfer("b"), "a2"], b=["b1", transfer("a")]), mode=mode)
    ).conversation()
    for text in (NUMBER, f"again {NUMBER}", "three"):
        await chat.send(text)
    assert emulator.requests[-1].texts("user", "assistant") == [
        NUMBER,
        "a1",
        f"again {NUMBER}",
        "b1",
        "three",
    ]
    assert NUMBER not in everything(asked(emulator, "b")[-1])


async def test_a_filter_replaces_the_transcript_but_billing_never_forgets_that_it_refunded(
    start, mode, emulator
):
    agents = (
        Agent("billing", tools=[refund], handoffs=["b"]),
        Agent("b", handoffs=[Handoff("billing", filter=filters.last(1))]),
    )
    play = script(
        billing=[call("refund", order="7"), "Refunded.", transfer("b"), "again"],
        b=["b1", transfer("billing")],
    )
    chat = (await start(*agents, play=play, mode=mode)).conversation()
    for text in ("one", "two", "three"):
        await chat.send(text)
    assert [text for _, text in outline(emulator.requests[-1])] == [
        "refund",
        "refunded 7",
        "transfer_to_b",
        "Transferred to b.",
        "three",
    ]


async def test_redact_covers_the_task_and_the_input(start, mode, emulator):
    edges = {"handoffs": [Handoff("b", filter=CARD, input=Ticket)], "workers": [Worker("w", filter=CARD)]}
    play = script(
        a=[assign("w", f"check {NUMBER}"), transfer("b", topic=f"card {NUMBER}", card=int(NUMBER))],
        w=["ok"],
        b=["done"],
    )
    await (
        (await start(Agent("a", **edges), Agent("b"), Agent("w"), play=play, mode=mode))
        .conversation()
        .send("hello")
    )
    assert "check [redacted]" in asked(emulator, "w")[0].last.text
    assert '{"topic": "card [redacted]", "card": "[redacted]"}' in asked(emulator, "b")[0].last.text


async def test_typed_input_is_checked_and_reaches_the_receiver_alone(start, emulator):
    def peek(ctx: Context):
        return {"input": ctx.input, "transcript": [entry.text for entry in ctx.transcript]}

    edges = {
        "handoffs": [Handoff("b", input=Ticket)],
        "workers": [Worker("w", input=Ticket, filter=filters.nothing())],
    }
    play = script(
        a=[assign("w", topic="audit"), transfer("b", card="x"), transfer("b", topic="bill")],
        w=[call("peek"), "ok"],
        b=[call("peek"), transfer("c")],
        c=["done"],
    )
    agents = (
        Agent("a", **edges),
        Agent("w", tools=[peek]),
        Agent("b", tools=[peek], handoffs=["c"]),
        Agent("c"),
    )
    await (await start(*agents, play=play)).conversation().send("hello")
    assert "topic: Field required" in asked(emulator, "a")[-1].last.text
    assert asked(emulator, "w")[-1].last.text == '{"input":{"topic":"audit","card":0},"transcript":[]}'
    assert asked(emulator, "b")[-1].last.text == '{"input":{"topic":"bill","card":0},"transcript":["hello"]}'
    assert outline(asked(emulator, "c")[0]) == [("user", "hello")]


async def test_a_shared_result_travels_as_a_note_that_filters_see_and_users_do_not(start, mode, emulator):
    roles = []

    async def watch(entries):
        roles.extend(entry.role for entry in entries)
        return entries

    agents = (
        Agent(
            "a",
            tools=[tool(refund, share=True)],
            handoffs=[Handoff("b", filter=[watch, filters.redact("7")])],
        ),
        Agent("b", handoffs=["a"]),
    )
    play = script(a=[call("refund", order="7"), transfer("b"), "done"], b=[transfer("a")])
    chat = (await start(*agents, play=play, mode=mode)).conversation()
    await chat.send("hello")
    assert roles == ["user", "note"]
    assert "refunded [redacted]" in asked(emulator, "b")[0].texts("user")[1]
    assert everything(emulator.requests[-1]).count("refunded") == 1
    assert [entry.text for entry in await chat.transcript()] == ["hello", "done"]


async def test_a_workers_share_is_its_alone_and_waits_for_a_sibling_call(start, emulator):
    agents = Agent("a", tools=[refund], workers=[Worker("w", share=["refund"]), "v"]), Agent("w"), Agent("v")
    play = script(
        a=[[assign("w", "t"), call("refund", order="7")], assign("v", "t"), "done"], w=["w1"], v=["v1"]
    )
    await (await start(*agents, play=play)).conversation().send("hello")
    assert "refunded 7" in everything(asked(emulator, "w")[0])
    assert "refunded 7" not in everything(asked(emulator, "v")[0])
    assert "w1" not in everything(asked(emulator, "v")[0])


@pytest.mark.parametrize("state", ["local", "chain", "conversation"])
async def test_hosted_tools_pass_through_and_only_their_citations_cross(start, emulator, state):
    cited = {
        "type": "container_file_citation",
        "container_id": "cntr_1",
        "file_id": "cfile_9",
        "filename": "plot.png",
        "start_index": 0,
        "end_index": 4,
    }
    play = script(
        a=[
            Answer("Here is the plot.", hosted=["code_interpreter_call"], reasoning="hm", citations=[cited]),
            transfer("b"),
        ],
        b=["ok"],
    )
    hosted = {"type": "code_interpreter", "container": {"type": "auto"}}
    chat = (
        await start(Agent("a", tools=[hosted], handoffs=["b"]), Agent("b"), play=play, mode={"state": state})
    ).conversation()
    await chat.send("plot it")
    await chat.send("mail it")
    assert hosted in emulator.requests[0].body["tools"]
    assert "hosted" in [seen.kind for seen in emulator.requests[1].seen]
    assert [seen.kind for seen in emulator.requests[2].seen] == ["user", "assistant", "user"]
    assert "cfile_9" in emulator.requests[2].seen[1].text
    assert (await chat.transcript())[1].citations[0].file_id == "cfile_9"
    assert emulator.refusals == []


def explodes(entries):
    raise KeyError("boom")


def returns_none(entries):
    return None


def returns_text(entries):
    return [entry.text for entry in entries]


def forges_a_role(entries):
    return [entries[0].model_copy(update={"role": "system"})]


@pytest.mark.parametrize("broken", [explodes, returns_none, returns_text, forges_a_role])
@pytest.mark.parametrize(
    "first", [transfer("b"), assign("b", "t"), assign("w", "t")], ids=["handoff", "worker", "nested"]
)
async def test_a_broken_filter_fails_the_turn_by_name_and_lets_nothing_through(
    start, emulator, broken, first
):
    guarded = Worker("b", filter=broken)
    agents = (
        Agent("a", handoffs=[Handoff("b", filter=broken)], workers=[guarded, "w"]),
        Agent("w", workers=[guarded]),
        Agent("b"),
    )
    chat = (await start(*agents, play=script(a=[first, "still here"], w=[assign("b", "t")]))).conversation()
    with pytest.raises(TurnFailed, match=f"The filter {broken.__name__} on the edge"):
        await chat.send("secret")
    assert (await chat.send("next")).text == "still here"
    assert not asked(emulator, "b")
    assert emulator.refusals == []


async def test_a_filter_runs_once_for_a_transfer(start):
    runs = []

    def counted(entries):
        runs.append(len(entries))
        return [Entry(role="user", text="summary")]

    agents = Agent("a", handoffs=[Handoff("b", filter=counted)]), Agent("b")
    await (
        (await start(*agents, play=script(a=[transfer("b")], b=["1", lambda r: str(r.texts())])))
        .conversation("c")
        .send("one")
    )
    assert (await (await start(*agents)).conversation("c").send("two")).text == "['summary', '1', 'two']"
    assert runs == [1]


async def test_a_delivery_shows_what_was_sent_withheld_and_cleaned(start):
    agents = Agent("a", tools=[refund], handoffs=[Handoff("b", filter=[filters.last(1), CARD])]), Agent("b")
    chat = (
        await start(*agents, play=script(a=[call("refund", order="7"), "a1", transfer("b")], b=["ok"]))
    ).conversation()
    await chat.send("one")
    (handoff,) = [event for event in await collect(chat.stream(NUMBER)) if event.type == "handoff"]
    delivery = await chat.delivery(handoff.envelope)
    assert [entry.text for entry in delivery.entries] == ["[redacted]"]
    assert [entry.text for entry in delivery.withheld] == ["one", "a1", NUMBER]
    assert (delivery.filter, delivery.cleaned.tool_calls) == ("last(1), redact(…)", 2)


@pytest.mark.parametrize("state", ["chain", "conversation"])
async def test_expired_server_history_costs_one_rebuild(start, emulator, state):
    chat = (await start(Agent("a"), play=lambda request: "ok", mode={"state": state})).conversation()
    await chat.send("one")
    emulator.forget()
    await chat.send("two")
    await chat.send("three")
    assert len(emulator.refusals) == 1
    assert emulator.requests[-1].texts() == ["one", "ok", "two", "ok", "three"]
    assert len(emulator.requests[-1].body["input"]) == 1


@pytest.mark.parametrize("state", ["chain", "conversation"])
async def test_a_fork_does_not_use_the_originals_cursor(start, emulator, state):
    chat = (await start(Agent("a"), play=lambda request: "ok", mode={"state": state})).conversation()
    await chat.send("one")
    fork = await chat.fork()
    await fork.send("forked")
    assert len(emulator.requests[-1].body["input"]) == 3
    await chat.send("two")
    assert emulator.requests[-1].texts() == ["one", "ok", "two"]


async def test_a_broken_stream_withdraws_its_text(start, mode):
    play = script(a=[faults.drop("This will never be finished", after=2), "Second try"])
    events = await collect((await start(Agent("a"), play=play, mode=mode)).conversation().stream("hello"))
    reset = [event.type for event in events].index("text_reset")
    assert events[reset - 1].type == "text"
    assert "".join(event.delta for event in events[reset:] if event.type == "text") == "Second try"


@pytest.mark.slow
async def test_bytes_sent_stay_flat_over_200_turns_in_chain_mode_and_the_journal_grows_linearly(
    start, emulator, store
):

    def play(request):
        if request.last.text.startswith("turn"):
            return (
                transfer("b" if request.agent == "a" else "a")
                if request.last.text.endswith(request.agent)
                else "An answer."
            )
        return "unexpected"

    chat = (
        await start(
            Agent("a", handoffs=["b"]), Agent("b", handoffs=["a"]), play=play, mode={"state": "chain"}
        )
    ).conversation()
    sent, stored = [], []
    reader = sqlite3.connect(store)
    for turn in range(200):
        await chat.send(f"turn {turn:03} {'ab'[turn % 2]}")
        sent.append(sum(request.size for request in emulator.requests[-2:]))
        stored.append(reader.execute("SELECT sum(length(data)) FROM records").fetchone()[0])
    reader.close()
    assert len(emulator.requests[-1].texts("user")) == 200
    assert max(sent[2:]) <= 1.05 * min(sent[2:])
    assert stored[199] - stored[179] <= 1.1 * (stored[29] - stored[9])


HISTORY = [
    {"role": "system", "content": "Old instructions"},
    {"role": "user", "content": "Where is order 7?"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "c", "content": "internal"},
    {"role": "assistant", "content": "On its way."},
]


async def test_a_conversation_starts_from_a_list_of_messages(start, mode, emulator):
    chat = (
        await start(
            Agent("a", handoffs=["b"]), Agent("b"), play=script(a=[transfer("b")], b=["ok"]), mode=mode
        )
    ).conversation()
    await chat.load(HISTORY)
    await chat.send("When?")
    assert [request.texts() for request in emulator.requests] == [
        ["Where is order 7?", "On its way.", "When?"]
    ] * 2
    assert len(await chat.transcript()) == 4
    with pytest.raises(Conflict, match="has begun"):
        await chat.load(HISTORY)
    with pytest.raises(InvalidInput, match="exactly one"):
        await chat.load()


@pytest.mark.parametrize("source", ["conversation_id", "previous_response_id"])
async def test_a_conversation_starts_from_server_history_and_never_writes_to_it(
    start, emulator: Emulator, source
):

    emulator.play = lambda request: "ok"
    texts = [f"old {n}" for n in range(120)]
    async with AsyncOpenAI(base_url=emulator.base_url, api_key="any") as client:
        held = (
            {"conversation": (await client.conversations.create()).id} if source == "conversation_id" else {}
        )
        response = await client.responses.create(
            model="m", input=[{"role": "user", "content": t} for t in texts], **held
        )
    id = held.get("conversation", response.id)
    chat = (await start(Agent("a"), mode={"state": "conversation" if held else "chain"})).conversation()
    await chat.load(**{source: id})
    await chat.send("new")
    assert emulator.requests[-1].texts() == [*texts, "ok", "new"]
    assert id not in str(emulator.requests[-1].body)
