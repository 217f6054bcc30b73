"""The play function: what it is told, what it may answer, and what happens when it misbehaves."""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import openai
import pytest
from pydantic import BaseModel

from callboard.team.names import tool_name
from callboard.testing import Answer, Call, Emulator, Seen, assign, call, faults, script, transfer


def speaking_as(agent):
    return {"extra_headers": {"X-Callboard-Agent": quote(agent)}}


def test_request_describes_what_was_sent(wire):
    tools = [{"type": "function", "name": "lookup", "parameters": {}}, {"type": "web_search"}]
    wire.respond("Привет", instructions="Be brief.", tools=tools, **speaking_as("счета 100%"))
    wire.chat()
    first, second = wire.emulator.requests
    assert (first.agent, first.api, first.model) == ("счета 100%", "responses", "emulated")
    assert (first.instructions, first.tools) == ("Be brief.", ("lookup", "web_search"))
    assert first.last == Seen("user", "Привет")
    assert first.body["input"] == "Привет"
    assert first.size == int(first.headers["content-length"])
    assert (second.agent, second.api, second.instructions) == (None, "chat", "")
    assert not first.aborted


def test_results_are_those_of_the_newest_calls(wire):
    def exchange(*ids):
        calls = [{"type": "function_call", "call_id": id, "name": f"f{id}", "arguments": "{}"} for id in ids]
        return calls + [{"type": "function_call_output", "call_id": id, "output": id} for id in ids]

    wire.respond(exchange("1") + exchange("2", "3"))
    wire.respond([*exchange("1"), {"role": "user", "content": "And?"}])
    ending_on_results, ending_on_user = wire.emulator.requests
    assert ending_on_results.results == (Seen("result", "2", "f2"), Seen("result", "3", "f3"))
    assert ending_on_user.results == ()
    assert ending_on_user.texts("result", "user") == ["1", "And?"]


def test_calls_carry_their_names_arguments_and_ids(wire):
    reply = [
        "On it.",
        call("greet", name="Ada"),
        transfer("счета"),
        assign("auditor", "Check it"),
        assign("clerk", order=7),
        Call("broken", '{"a": ', id="call_1"),
    ]
    message, *calls = wire.output(reply)
    assert message["content"][0]["text"] == "On it."
    assert [(each["name"], each["arguments"]) for each in calls] == [
        ("greet", '{"name": "Ada"}'),
        (tool_name("transfer_to", "счета"), "{}"),
        ("assign_to_auditor", '{"task": "Check it"}'),
        ("assign_to_clerk", '{"order": 7}'),
        ("broken", '{"a": '),
    ]
    assert calls[-1]["call_id"] == "call_1"
    assert len({each["call_id"] for each in calls}) == 5


def test_models_and_dicts_are_said_as_json(wire):
    class Verdict(BaseModel):
        paid: bool

    wire.will_say(Verdict(paid=True), {"verdict": Verdict(paid=False)})
    assert json.loads(wire.respond().output_text) == {"paid": True}
    assert json.loads(wire.chat().choices[0].message.content) == {"verdict": {"paid": False}}


def test_script_gives_each_agent_its_own_replies_in_order(wire):
    async def later(request):
        return "awaited"

    play = script(
        {"front desk": ["first", lambda request: request.last.text.upper()]}, billing=[later, "spare"]
    )
    wire.emulator.play = play
    said = [wire.respond("echo", **speaking_as(agent)).output_text for agent in ("front desk", "billing")]
    said.append(wire.respond("echo", **speaking_as("front desk")).output_text)
    assert said == ["first", "awaited", "ECHO"]
    assert play.unused == {"billing": ["spare"]}


@pytest.mark.parametrize(
    ("agent", "complaint"), [("billing", "'billing' ran out"), ("triage", "no replies for 'triage'")]
)
def test_script_says_whose_reply_is_missing(start, agent, complaint):
    wire = start(script(billing=[]))
    with pytest.raises(openai.BadRequestError):
        wire.respond(**speaking_as(agent))
    with pytest.raises(AssertionError, match=complaint):
        wire.emulator.stop()


async def failing_async(request):
    raise KeyError("no such order")


@pytest.mark.parametrize(
    ("play", "kind", "text"),
    [
        (lambda request: pytest.fail("wrong history"), pytest.fail.Exception, "wrong history"),
        (failing_async, KeyError, "no such order"),
        (lambda request: None, TypeError, "must be text"),
        (lambda request: Answer(usage={"input": 1}), ValueError, "input_tokens"),
        (lambda request: Answer("x", citations=[{"type": {1}}]), TypeError, "serializable"),
        (None, RuntimeError, "no play function"),
    ],
)
def test_failure_of_play_is_quoted_once_and_raised_at_the_end(loopback_http, play, kind, text):
    with pytest.raises(kind, match=text), Emulator(play) as emulator:
        client = openai.OpenAI(base_url=emulator.base_url, api_key="key", http_client=loopback_http)
        with pytest.raises(openai.BadRequestError) as caught:
            client.responses.create(model="emulated", input="Hello")
    assert text in caught.value.message
    assert len(emulator.requests) == 1
    assert emulator.refusals == []


def test_blocked_plays_do_not_stall_each_other(start):
    # More than asyncio's own pool would hold.
    everyone = threading.Barrier(40, timeout=30)
    wire = start(lambda request: str(everyone.wait()))
    with ThreadPoolExecutor(40) as pool:
        said = set(pool.map(lambda _: wire.chat().choices[0].message.content, range(40)))
    assert len(said) == 40


async def test_serves_a_client_on_the_callers_own_event_loop():
    async def play(request):
        await asyncio.sleep(0)
        return request.last.text

    with Emulator(play) as emulator:
        http = openai.DefaultAioHttpClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=emulator.base_url, api_key="key", http_client=http) as client:
            assert (await client.responses.create(model="emulated", input="echo")).output_text == "echo"


def test_stopping_ends_open_requests_and_restarting_keeps_the_address(wire):
    address = wire.emulator.base_url
    wire.will_say(faults.hang())
    stream = wire.respond(stream=True)
    wire.emulator.stop()
    with pytest.raises(openai.APIConnectionError):
        list(stream)
    with pytest.raises(openai.APIConnectionError):
        wire.respond()
    assert not wire.emulator.requests[0].aborted
    assert wire.emulator.start().base_url == address
    assert wire.respond().output_text == "Fine."


def test_model_points_at_the_emulator(start):
    emulator = start().emulator
    model = emulator.model("small", state="chain")
    assert (model.name, model.api, model.state) == ("small", "responses", "chain")
    assert model.base_url == f"{emulator.origin}/v1"
    assert start(vendor="mistral").emulator.model().api == "chat"


def test_misuse_is_explained(wire):
    with pytest.raises(ValueError, match="Did you mean 'mistral'"):
        Emulator(vendor="mistrel")
    with pytest.raises(RuntimeError, match="start"):
        Emulator().model()
    with pytest.raises(RuntimeError, match="already running"):
        wire.emulator.start()


@pytest.mark.slow
def test_emulator_shares_no_code_with_the_client_that_it_checks():
    program = "import sys, callboard.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    # `callboard` itself loads the view's types. The import check keeps the emulator from using even those.
    assert [name for name in loaded if name.startswith(("openai", "callboard.models."))] == [
        "callboard.models.view"
    ]
