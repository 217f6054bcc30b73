"""What real models do: invented names, wrapped answers, arguments encoded twice, silence."""

import json
import re
from typing import Annotated, Any

import pytest
from helpers import collect, outline
from pydantic import BaseModel, Field

from callboard import Agent, Blocked, Handoff, Limits, Retries, TeamError, TurnFailed, filters
from callboard.testing import Answer, Call, Emulator, call, faults, script, transfer


class Verdict(BaseModel):
    cents: int


def lookup() -> str:
    return "Paid: 42"


def streamed(events):
    """What a reader is left with."""
    text = ""
    for event in events:
        text = "" if event.type == "text_reset" else text + (event.delta or "")
    return text


@pytest.mark.parametrize("name", ["multi_tool_use.parallel", "look up", "查找", "x" * 200])
async def test_an_invented_tool_name_is_an_error_for_the_model_and_no_more(start, mode, emulator, name):
    play = script(a=[call(name), "Sorry.", "Still here."])
    chat = (await start(Agent("a", tools=[lookup]), play=play, mode=mode)).conversation()
    assert [(await chat.send(text)).text for text in ("one", "two")] == ["Sorry.", "Still here."]
    assert f"no tool named {name!r}" in emulator.requests[-1].texts("result")[0]
    assert not emulator.refusals


@pytest.mark.parametrize(
    "thought",
    ['<think>Is it {"cents": 1}?</think>\n\n', "\n<thought>a</thought> <think></think>", "[THINK]a[/THINK]"],
)
async def test_reasoning_in_the_text_is_never_shown(start, mode, thought):
    play = script(a=[Answer(f'{thought}{{"cents": 42}}', chunk_delay=0.001)])
    chat = (await start(Agent("a", output=Verdict), play=play, mode=mode)).conversation()
    events = await collect(chat.stream("Decide."))
    assert "".join(event.delta or "" for event in events) == '{"cents": 42}'
    assert events[-1].reply.output == Verdict(cents=42)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("The template opened the tag.\n</think>\n\nPaid.", "Paid."),
        ("Write <think> and\n</think>\n around it.", "Write <think> and\n</think>\n around it."),
        ("<thin ice>", "<thin ice>"),
        ("<", "<"),
    ],
)
async def test_only_reasoning_is_taken_out(start, written, shown):
    chat = (await start(Agent("a"), play=script(a=["<think>It never ends", written]))).conversation()
    events = await collect(chat.stream("Hi"))
    assert streamed(events) == events[-1].reply.text == shown


@pytest.mark.parametrize("api", ["responses", "messages"])
@pytest.mark.parametrize("guardrails", [[], [lambda ctx, text: text.replace("42", "43")]])
async def test_a_typed_answer_is_the_last_message(start, api, guardrails):
    answer = Answer('{"cents": 42}', commentary='{"cents": 1}', hosted=["web_search_call"])
    agent = Agent("a", output=Verdict, output_guardrails=guardrails)
    chat = (await start(agent, play=script(a=[answer]), mode={"api": api})).conversation()
    reply = await chat.send("Decide.")
    assert reply.output == Verdict.model_validate_json(reply.text) == Verdict(cents=42 + len(guardrails))


async def test_commentary_alone_is_no_typed_answer(start):
    play = script(a=[Answer(commentary='{"cents": 1}'), Verdict(cents=42)])
    chat = (await start(Agent("a", output=Verdict), play=play)).conversation()
    assert (await chat.send("Decide.")).output == Verdict(cents=42)


@pytest.mark.parametrize("filter", [None, filters.redact("moment")])
async def test_phases_cross_a_handoff(start, emulator, filter):
    aside = Answer("One moment.", phase="commentary", calls=[transfer("b")])
    play = script(a=[Answer("Hello.", phase="final_answer"), aside], b=["Refunded."])
    chat = (
        await start(Agent("a", handoffs=[Handoff("b", filter=filter)]), Agent("b"), play=play)
    ).conversation()
    await chat.send("Hi")
    await chat.send("Refund me")
    sent = emulator.requests[-1].body["input"]
    assert [item["phase"] for item in sent if item["role"] == "assistant"] == ["final_answer", "commentary"]


class Line(BaseModel):
    tags: list[str]
    note: str = ""


async def test_arguments_that_are_encoded_twice_are_decoded_where_text_has_no_place(start):
    given = []

    def file(lines: list[Line] | None, either: list[str] | str, free: Any, counts: dict[str, list[int]]):
        given.append((lines, either, free, counts))

    line = json.dumps({"tags": '["gift"]', "note": '{"a": 1}'})
    arguments = {"lines": json.dumps([line]), "either": '["x"]', "free": "[1]", "counts": {"a": " [1]"}}
    calls = [Call("file", json.dumps(arguments)), Call("file", json.dumps(json.dumps(arguments)))]
    calls.append(Call("assign_to_w", json.dumps('{"task": "[Urgent] Check"}')))
    play = script(a=[calls, lambda request: request.last.text], w=[lambda request: request.last.text])
    chat = (await start(Agent("a", tools=[file], workers=["w"]), Agent("w"), play=play)).conversation()
    assert (await chat.send("Go")).text.endswith("[Urgent] Check")
    assert given == [([Line(tags=["gift"], note='{"a": 1}')], '["x"]', "[1]", {"a": [1]})] * 2


async def test_a_model_that_is_silent_after_a_tool_is_asked_for_its_answer(start, mode, emulator):
    play = script(a=[call("lookup"), faults.empty(), "It is paid.", "Bye."])
    chat = (await start(Agent("a", tools=[lookup]), play=play, mode=mode)).conversation()
    assert (await chat.send("Paid?")).text == "It is paid."
    assert "empty" in emulator.requests[-1].last.text
    await chat.send("Thanks")
    assert [kind for kind, _ in outline(emulator.requests[-1])] == [
        "user",
        "call",
        "result",
        "assistant",
        "user",
    ]


@pytest.mark.parametrize("tool", ["lookup", "missing"])
async def test_lasting_silence_ends_the_turn_well_only_if_the_tool_worked(start, mode, emulator, tool):
    play = script(a=[call(tool), *[faults.empty()] * 5, "Bye."])
    chat = (await start(Agent("a", tools=[lookup]), play=play, mode=mode)).conversation()
    if tool == "lookup":
        reply = await chat.send("Paid?")
        assert (reply.status, reply.text) == ("done", "")
    else:
        with pytest.raises(TurnFailed, match="empty"):
            await chat.send("Paid?")
    await chat.send("Thanks")
    assert [kind for kind, _ in outline(emulator.requests[-1])] == ["user", "call", "result", "user"]


def clerk(request):
    """Looks the order up if it can, and otherwise guesses. Writes JSON only if it knows the schema."""
    if "lookup" in request.tools and not request.texts("result"):
        return call("lookup")
    return Verdict(cents=42 * bool(request.texts("result"))) if "cents" in str(request.body) else "It is 42."


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize("vendor", ["vllm", "ollama", "llama.cpp", "groq", "gemini", "deepseek", "openai"])
async def test_an_output_type_leaves_room_for_tools(start, vendor, is_named):
    with Emulator(clerk, vendor=vendor) as server:
        model = server.model(vendor=vendor if is_named else None)
        chat = (await start(Agent("a", tools=[lookup], output=Verdict), model=model)).conversation()
        assert (await chat.send("What did it cost?")).output == Verdict(cents=42)
    assert not (is_named and server.refusals)


@pytest.mark.parametrize(
    ("vendor", "taken_for"), [("groq", "openai"), ("gemini", "openai"), ("deepseek", None)]
)
async def test_a_complaint_about_the_schema_is_learnt_from(start, vendor, taken_for):
    with Emulator(clerk, vendor=vendor) as server:
        agent = Agent("a", tools=[lookup] if taken_for else [], output=Verdict)
        runtime = await start(agent, model=server.model(vendor=taken_for))
        for _ in range(2):
            assert (await runtime.conversation().send("What did it cost?")).output
    assert len(server.refusals) == 1


async def test_the_last_try_at_a_typed_answer_is_enforced_in_place_of_the_tools(start):
    def chatty(request):
        return (
            clerk(request) if "response_format" in request.body or request.last.text == "Go" else "It is 42."
        )

    with Emulator(chatty, vendor="vllm") as server:
        agent = Agent("a", tools=[lookup], output=Verdict)
        chat = (await start(agent, model=server.model(api="chat", vendor="vllm"))).conversation()
        assert (await chat.send("Go")).output == Verdict(cents=42)
    assert ["tools" in request.body for request in server.requests] == [True, True, True, False]


@pytest.mark.parametrize(
    ("pattern", "strict"), [(r"^(?!admin)\w+$", False), (r"(?<=a)b", False), (r"^(?:a|b)$", True)]
)
async def test_a_pattern_with_lookaround_is_sent_without_strictness(start, emulator, pattern, strict):
    def rename(name: Annotated[str, Field(pattern=re.compile(pattern))]):
        pass

    await (await start(Agent("a", tools=[rename]), play=lambda request: "Hello.")).conversation().send("Hi")
    (tool,) = emulator.requests[0].body["tools"]
    assert (tool["strict"], tool["parameters"]["properties"]["name"]["pattern"]) == (strict, pattern)


@pytest.mark.parametrize(
    ("reply", "code", "retryable"),
    [
        (faults.server_error(503), "unavailable", True),
        (faults.rate_limit(), "rate_limit", True),
        (faults.quota(), "quota", False),
        (faults.HttpError(401, "Wrong key."), "auth", False),
        (faults.HttpError(400, "Unknown parameter."), "rejected", False),
        (faults.refusal(), "refused", False),
        (faults.content_filter(), "refused", False),
        (faults.context_overflow(), "overflow", False),
        (faults.incomplete(), "incomplete", False),
        (faults.empty(), "bad_answer", True),
        ("No JSON.", "bad_answer", True),
        (call("lookup"), "limit", False),
        ("blocked", "blocked", False),
    ],
)
@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_a_failure_has_a_code_for_programs(start, emulator, api, reply, code, retryable):
    def guard(ctx, text):
        if text == "blocked":
            raise Blocked("No.")

    agent = Agent("a", tools=[lookup], output=Verdict, output_guardrails=[guard])
    model = emulator.model(api=api, retries=Retries(attempts=1))
    runtime = await start(agent, play=lambda request: reply, model=model, limits=Limits(model_calls=3))
    chat = runtime.conversation()
    with pytest.raises(TurnFailed) as caught:
        await chat.send("Hi", id="first")
    failure, ending = caught.value, (await collect(chat.events()))[-1]
    assert (failure.code, failure.retryable, failure.turn) == (code, retryable, "first")
    assert failure.usage == ending.usage and failure.usage.model_calls == len(emulator.requests)
    assert ending.error.code == code and (await runtime.conversations())[0].error == ending.error
    emulator.play = lambda request: Verdict(cents=1)
    await chat.send("Again")
    assert (await chat.summary()).error is None


MCP = {"type": "mcp", "server_label": "docs", "server_url": "https://example.com/mcp"}
EXEMPT = {"require_approval": {"never": {"tool_names": ["read"]}}}


@pytest.mark.parametrize(
    "tool",
    [
        *(
            {"type": kind}
            for kind in ("computer", "computer_use_preview", "local_shell", "shell", "apply_patch")
        ),
        *({"type": kind} for kind in ("custom", "bash_20250124", "text_editor_20250728", "memory_20250818")),
        {"type": "shell", "environment": {"type": "local"}},
        {"type": "tool_search", "execution": "client"},
        MCP,
        MCP | EXEMPT,
        MCP | EXEMPT | {"allowed_tools": ["read", "write"]},
    ],
)
def test_a_hosted_tool_that_waits_for_its_client_is_refused(tool):
    with pytest.raises(TeamError, match=f"wait for Callboard to answer.*{tool['type']}"):
        Agent("a", tools=[tool])


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "shell", "environment": {"type": "container_auto"}},
        {"type": "code_execution_20250825", "name": "code_execution"},
        MCP | {"require_approval": "never"},
        MCP | EXEMPT | {"allowed_tools": ["read"]},
    ],
)
def test_a_hosted_tool_that_the_provider_runs_is_accepted(tool):
    assert Agent("a", tools=[tool]).hosted_tools == (tool,)
