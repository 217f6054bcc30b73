import asyncio
from contextlib import asynccontextmanager

import pytest
from helpers import asked, collect, echo, everything, outline
from pydantic import BaseModel, Field, SecretStr

from callboard import (
    Agent,
    Attachment,
    Blocked,
    Context,
    ConversationClosed,
    Handoff,
    ModelCall,
    Retries,
    TeamError,
    ToolCall,
    TurnFailed,
    Worker,
    filters,
    tool,
)
from callboard.testing import Answer, Emulator, assign, call, faults, script, transfer


class Verdict(BaseModel):
    refund: bool
    cents: int


def streamed(events):
    text = ""
    for event in events:
        text = "" if event.type == "text_reset" else text + (event.delta or "")
    return text


# Structured output


async def test_an_invalid_answer_is_repaired_unseen_and_the_output_is_typed(start, mode, emulator):
    play = script(a=[{"refund": "perhaps"}, '```json\n{"refund": true, "cents": 5}\n```'])
    chat = (await start(Agent("a", output=Verdict), play=play, mode=mode)).conversation("c")
    events = await collect(chat.stream("judge"))
    assert events[-1].reply.output == Verdict(refund=True, cents=5)
    assert "cents: Field required" in emulator.requests[1].last.text
    assert "perhaps" not in streamed(events) + str(await chat.transcript())
    assert (await (await start(Agent("a", output=Verdict))).conversation("c").wait()).output.cents == 5


async def test_repairs_are_bounded(start, emulator):
    runtime = await start(Agent("a", output=Verdict), play=lambda request: "no json")
    with pytest.raises(TurnFailed, match="3 answers that do not fit Verdict"):
        await runtime.conversation().send("judge")
    assert len(emulator.requests) == 3


async def test_a_worker_returns_its_validated_output(start):
    play = script(a=[assign("w", "t"), echo], w=[{"refund": "yes", "cents": "5"}])
    runtime = await start(Agent("a", workers=["w"]), Agent("w", output=Verdict), play=play)
    assert (await runtime.conversation().send("go")).text == '{"refund": true, "cents": 5}'


# Data, instructions and resources


async def test_data_is_read_and_written_key_by_key_and_reaches_the_model_only_if_told(start, emulator):
    both = asyncio.Barrier(2)

    async def note(ctx: Context, key: str):
        await both.wait()
        ctx.data[key] = [ctx.data["customer"]]
        ctx.data.pop("stale", None)

    def spoil(ctx: Context):
        ctx.data["customer"] = "spoilt"
        raise ValueError

    agents = (
        Agent("a", instructions=lambda ctx: f"Known: {sorted(ctx.data)}", tools=[note, spoil], workers=["w"]),
        Agent("w", tools=[note]),
    )
    play = script(
        a=[[call("note", key="x"), assign("w", "t"), call("spoil")], "done"], w=[call("note", key="y"), "ok"]
    )
    chat = (await start(*agents, play=play)).conversation("c")
    await chat.set_data({"stale": 1})
    await chat.send("go", data={"customer": "cus_42"})
    assert emulator.requests[-1].instructions == "Known: ['customer', 'x', 'y']"
    assert not any("cus_42" in str(request.body) for request in emulator.requests)
    assert await (await start(*agents)).conversation("c").data() == {
        "customer": "cus_42",
        "x": ["cus_42"],
        "y": ["cus_42"],
    }


async def test_instructions_that_raise_fail_the_turn_by_name(start):
    def briefing(ctx):
        return ctx.data["customer"]

    chat = (
        await start(Agent("a", instructions=briefing), play=lambda request: request.instructions)
    ).conversation()
    with pytest.raises(TurnFailed, match="instructions 'briefing' of agent 'a' raised KeyError"):
        await chat.send("hi")
    assert (await chat.send("hi", data={"customer": "Ada"})).text == "Ada"


async def test_resources_are_made_once_for_a_replica_and_closed_with_it(start):
    log = []

    @asynccontextmanager
    async def pool():
        log.append("pool opened")
        yield "pool"
        log.append("pool closed")

    class Client:
        async def aclose(self):
            log.append("client closed")

    def use(ctx: Context):
        return ctx.resources["db"]

    runtime = await start(
        Agent("a", tools=[use], resources={"db": pool, "http": Client}), play=lambda r: echo(r) or call("use")
    )
    assert [(await runtime.conversation().send("go")).text for _ in "12"] == ["pool", "pool"]
    with pytest.raises(TeamError, match="resource 'db' of agent 'a' could not be made: ZeroDivisionError"):
        await start(Agent("a", resources={"db": lambda: 1 / 0}))
    assert log == ["pool opened", "client closed", "pool closed"]


# Guardrails


def no_passwords(ctx, text):
    if "password" in text:
        raise Blocked("no passwords")
    return text.replace("darn", "****")


async def test_an_input_guardrail_blocks_or_rewrites_and_what_it_blocked_stays_unseen(start, mode, emulator):
    chat = (
        await start(Agent("a", input_guardrails=[no_passwords]), play=lambda request: "ok", mode=mode)
    ).conversation()
    with pytest.raises(Blocked, match="'no_passwords' of agent 'a' blocked this: no passwords"):
        await chat.send("my password is 1")
    await chat.send("darn it")
    assert [request.texts() for request in emulator.requests] == [["**** it"]]


@pytest.mark.parametrize("filter", [None, filters.nest()], ids=["plain", "nested"])
async def test_input_guardrails_hold_for_an_agent_reached_by_a_transfer(start, emulator, filter):
    agents = (
        Agent("a", handoffs=[Handoff("b", filter=filter)], workers=["b"]),
        Agent("b", input_guardrails=[no_passwords]),
    )
    runtime = await start(
        *agents, play=script(a=["a1", assign("b", "darn task"), transfer("b"), transfer("b")], b=["w", "b1"])
    )
    chat = runtime.conversation()
    await chat.send("my password is 1")
    await chat.send("darn it")
    assert not any(
        word in everything(request) for request in asked(emulator, "b") for word in ("password", "darn")
    )
    assert asked(emulator, "b")[-1].last.text == "**** it"
    with pytest.raises(Blocked, match="agent 'b'"):
        await runtime.conversation().send("password")


async def test_an_output_guardrail_holds_text_back_and_the_server_never_brings_the_original_back(
    start, mode, emulator
):
    play = script(a=["fine", "darn this thing", "the password is 1", "last"])
    chat, events = (
        (await start(Agent("a", output_guardrails=[no_passwords]), play=play, mode=mode)).conversation(),
        [],
    )
    await chat.send("u1")
    assert [e.delta for e in await collect(chat.stream("u2")) if e.type == "text"] == ["**** this thing"]
    assert "state" not in mode or len(emulator.requests[1].body["input"]) == 1
    with pytest.raises(Blocked):
        async for event in chat.stream("u3"):
            events.append(event.type)
    assert events == ["input", "failed"]
    await chat.send("u4")
    assert emulator.requests[-1].texts() == ["u1", "fine", "u2", "**** this thing", "u3", "u4"]


@pytest.mark.parametrize(
    ("broken", "code"),
    [
        (lambda ctx, text: 1 / 0, "unavailable"),
        (lambda ctx, text: 42, "unavailable"),
        (lambda ctx, text: False, "blocked"),
    ],
    ids=range(3),
)
async def test_a_guardrail_that_raises_or_returns_nonsense_passes_nothing(start, emulator, broken, code):
    with pytest.raises(TurnFailed) as failure:
        await (
            (await start(Agent("a", input_guardrails=[broken]), play=lambda request: "ok"))
            .conversation()
            .send("hi")
        )
    assert emulator.requests == [] and failure.value.code == code


async def test_a_tool_guardrail_blocks_or_rewrites_before_anyone_is_asked(start):
    paid = []

    def cap(ctx, call):
        if call.arguments["cents"] < 0:
            raise Blocked("negative")
        return ToolCall(call.tool, {"cents": min(call.arguments["cents"], 100)})

    @tool(approval=True)
    def refund(cents: int):
        paid.append(cents)

    play = script(a=[[call("refund", cents=-1), call("refund", cents=900)], echo])
    chat = (await start(Agent("a", tools=[refund], tool_guardrails=[cap]), play=play)).conversation()
    (approval,) = (await chat.send("go")).approvals
    assert approval.arguments == {"cents": 100}
    assert "blocked this: negative" in (await chat.decide(approval.id, approve=True)).text
    assert paid == [100]


# Hooks, conditions and control from code


async def test_hooks_wrap_model_calls_tools_and_transfers(start):
    log = []

    async def watch(ctx, action, proceed):
        result = await proceed()
        log.append((ctx.agent, type(action).__name__))
        return result

    async def cache(ctx, action, proceed):
        return "cached" if isinstance(action, ToolCall) else await proceed()

    agents = Agent("a", tools=[tool(lambda: "real", name="f")], handoffs=["b"], hooks=[cache]), Agent("b")
    play = script(
        a=[call("f"), lambda r: [r.last.text, transfer("b")]], b=[lambda r: r.texts("assistant")[0]]
    )
    assert (await (await start(*agents, play=play, hooks=[watch])).conversation().send("go")).text == "cached"
    assert log == [
        ("a", "ModelCall"),
        ("a", "ToolCall"),
        ("a", "ModelCall"),
        ("a", "Transfer"),
        ("b", "ModelCall"),
    ]


async def test_a_hook_that_skips_a_model_call_fails_the_turn(start):
    async def lazy(ctx, action, proceed):
        assert action == ModelCall("emulated", "", ())

    with pytest.raises(TurnFailed, match="without a result from `await proceed"):
        await (await start(Agent("a", hooks=[lazy]))).conversation().send("go")


async def test_a_handoff_is_offered_only_while_its_condition_holds(start, emulator):
    def verify(ctx: Context):
        ctx.data["verified"] = True

    agents = (
        Agent("a", tools=[verify], handoffs=[Handoff("b", when=lambda ctx: ctx.data.get("verified"))]),
        Agent("b"),
    )
    play = script(a=[transfer("b"), call("verify"), transfer("b")], b=["in"])
    assert (await (await start(*agents, play=play)).conversation().send("go")).text == "in"
    assert [len(request.tools) for request in asked(emulator, "a")] == [1, 1, 2]
    assert "no tool named 'transfer_to_b'" in emulator.requests[1].last.text


async def test_a_tool_hands_off_through_the_edges_filter_and_closes_the_case(start, mode, emulator):
    def escalate(ctx: Context):
        ctx.handoff("b")

    def resolve(ctx: Context):
        ctx.close()

    agents = (
        Agent("a", tools=[escalate], handoffs=[Handoff("b", filter=filters.redact("pin"))]),
        Agent("b", tools=[resolve]),
    )
    chat = (
        await start(*agents, play=script(a=[call("escalate")], b=[call("resolve"), "Closed."]), mode=mode)
    ).conversation()
    assert (await chat.send("my pin")).text == "Closed."
    assert outline(asked(emulator, "b")[0]) == [("user", "my [redacted]")]
    with pytest.raises(ConversationClosed):
        await chat.send("more")


async def test_an_autonomous_agent_goes_on_until_it_hands_off_or_uses_up_its_rounds(start, mode, emulator):
    play = script(a=["a1", "a2", transfer("b")], b=["b1", "b2"])
    chat = (
        await start(Agent("a", rounds=5, handoffs=["b"]), Agent("b", rounds=2), play=play, mode=mode)
    ).conversation()
    assert (await chat.send("go")).text == "b2"
    assert [entry.text for entry in await chat.transcript()] == ["go", "a1", "a2", "b1", "b2"]
    assert all(request.last.kind == "user" for request in emulator.requests)


# Long conversations, fallbacks and usage


@pytest.mark.parametrize("known_window", [True, False], ids=["before the window fills", "upon overflow"])
@pytest.mark.slow
async def test_a_long_view_is_summarised_and_the_transcript_stays_whole(start, mode, known_window):
    def play(request):
        if "condense" in request.instructions:
            return "FACTS: " + ("order 7" if "order 7" in request.last.text else "none")
        return "answer " + "a" * 300 if request.results else call("f")

    with Emulator(play, context_window=1200) as server:
        agent = Agent("a", tools=[tool(lambda: "r" * 300, name="f")])
        model = server.model(context_window=1200 if known_window else None, **mode)
        for turn in range(14):
            runtime = await start(agent, model=model) if turn % 7 == 0 else runtime  # noqa: F821
            await runtime.conversation("c").send(
                "about order 7" if turn == 0 else f"question {turn} " + "q" * 200
            )
        assert len(await runtime.conversation("c").transcript()) == 28
    assert {refusal.rule for refusal in server.refusals} == (set() if known_window else {"context_overflow"})
    assert "FACTS: order 7" in server.requests[-1].seen[0].text
    assert server.requests[-1].texts("user")[-1].startswith("question 13")


async def test_a_message_that_no_summary_can_make_fit_fails_clearly_and_the_next_is_taken(start):
    with Emulator(lambda request: "ok", context_window=1000) as server:
        chat = (await start(Agent("a"), model=server.model())).conversation()
        with pytest.raises(TurnFailed, match="context window"):
            await chat.send("x" * 6000)
        assert (await chat.send("shorter")).text == "ok"


async def test_a_fallback_takes_over_with_the_whole_history(start, emulator):
    with Emulator(script(a=["from primary", *[faults.server_error(503)] * 2])) as primary:
        model = primary.model(
            state="chain", retries=Retries(attempts=2, first_wait=0), fallback=emulator.model(api="chat")
        )
        chat = (
            await start(Agent("a"), play=lambda request: str(request.texts()), model=model)
        ).conversation()
        await chat.send("one")
        assert (await chat.send("two")).text == "['one', 'from primary', 'two']"


async def test_usage_is_counted_by_agent_and_by_turn(start):
    usage = {"input_tokens": 100, "cached_tokens": 60, "output_tokens": 30, "reasoning_tokens": 20}
    play = script(
        a=[Answer(calls=[transfer("b")], usage=usage)],
        b=[Answer("one", usage=usage), Answer("two", usage=usage)],
    )
    chat = (await start(Agent("a", handoffs=["b"]), Agent("b"), play=play)).conversation()
    first, second = await chat.send("1"), await chat.send("2")
    expected = {"model_calls": 1, "estimated_calls": 0, "cost": None, **usage}
    assert first.usage_by_agent["a"].model_dump() == second.usage.model_dump() == expected
    assert (first.usage.cached_tokens, (await chat.summary()).usage.reasoning_tokens) == (120, 60)


def test_rounds_are_refused_beside_a_structured_answer():
    with pytest.raises(TeamError, match="both `output` and `rounds`"):
        Agent("a", output=Verdict, rounds=3)


class Card(BaseModel):
    pin: SecretStr
    currency: str = Field("USD", validation_alias="currencyCode")


@pytest.mark.parametrize(
    ("change", "expected"),
    [({"cents": 100}, "1234 EUR 100 hush"), ({"card": {"pin": "**********"}}, "cannot change 'card'")],
)
async def test_a_guardrails_rewrite_alters_nothing_else(start, change, expected):
    hush = SecretStr("hush")

    def pay(card: Card, cents: int, word: SecretStr = hush):
        return f"{card.pin.get_secret_value()} {card.currency} {cents} {word.get_secret_value()}"

    agent = Agent("a", tools=[pay], tool_guardrails=[lambda ctx, c: ToolCall(c.tool, c.arguments | change)])
    play = script(a=[call("pay", card={"pin": "1234", "currencyCode": "EUR"}, cents=500), echo])
    assert expected in (await (await start(agent, play=play)).conversation().send("hi")).text


@pytest.mark.parametrize("edge", ["handoff", "assignment"])
@pytest.mark.parametrize(("mask", "expected"), [("0", {"refund": True, "cents": 0}), ("****", None)])
async def test_a_rewritten_typed_input_reaches_tools_if_it_is_still_json(start, edge, mask, expected):
    got = []

    def peek(ctx: Context):
        got.append(ctx.input)

    edges, name = {
        "handoff": ({"handoffs": [Handoff("b", input=Verdict)]}, "transfer_to_b"),
        "assignment": ({"workers": [Worker("b", input=Verdict)]}, "assign_to_b"),
    }[edge]
    receiver = Agent("b", tools=[peek], input_guardrails=[lambda ctx, text: text.replace("4242", mask)])
    play = script(a=[call(name, refund=True, cents=4242), "ok"], b=[call("peek"), "ok"])
    await (await start(Agent("a", **edges), receiver, play=play)).conversation().send("hi")
    assert got == [expected]


async def test_the_summariser_is_told_which_files_were_attached(start, emulator):
    def play(request):
        return "y" * 300

    chat = (await start(Agent("a"), model=emulator.model(context_window=400), play=play)).conversation()
    files = [
        Attachment(kind="file", file_id="file-abc", filename="contract.pdf"),
        Attachment(kind="image", url="data:image/png;base64,iVBORw0KGgo="),
    ]
    await chat.send("read this", attachments=files)
    for _ in range(5):
        await chat.send("more")
    summarised = next(everything(one) for one in emulator.requests if "condense" in (one.instructions or ""))
    assert "read this [attached file: contract.pdf, file-abc] [attached image: unnamed]" in summarised


@pytest.mark.parametrize("change", [{"cents": 1}, {"patch": {"email": "x@y", "phone": None}}])
async def test_a_guardrails_rewrite_sets_no_field_that_the_model_left_out(start, change):
    class Patch(BaseModel):
        email: str | None = None
        phone: str | None = None

    def update(patch: Patch, cents: int):
        return ",".join(patch.model_fields_set)

    guards = [lambda ctx, c: ToolCall(c.tool, c.arguments | change)]
    play = script(a=[call("update", patch={"email": "a@b"}, cents=5), echo])
    chat = (await start(Agent("a", tools=[update], tool_guardrails=guards), play=play)).conversation()
    assert (await chat.send("hi")).text.endswith(" ran. email")
