import json
import os
import subprocess
import sys

import pytest

from callboard import Agent
from callboard.testing import Answer, call, faults, script

PROGRAM = """
import sys
from opentelemetry.sdk.trace import TracerProvider
from callboard import Agent, Model, Price, Team

def lookup(order: str):
    return "paid"

team = Team(Agent("a", tools=[lookup]), model=Model("m", base_url=sys.argv[1], price=Price(1e6, 0)))
with TracerProvider().get_tracer("app").start_as_current_span("request") as span:
    team.run("question", address="inline")
    ids = span.get_span_context()
    print(f"0x{ids.trace_id:032x} 0x{ids.span_id:016x}", file=sys.stderr)
"""


@pytest.mark.slow
def test_a_turn_hangs_under_the_callers_span_and_holds_content_when_asked(emulator, tmp_path):
    emulator.play = script(a=[call("lookup", order="7"), "answer"])
    settings = {
        "OTEL_TRACES_EXPORTER": "console",
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true",
    }
    ran = subprocess.run(
        [sys.executable, "-c", PROGRAM, emulator.base_url],
        env=os.environ | settings,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    trace, parent = ran.stderr.split()
    spans = {span["name"]: span for span in json.loads("[" + ran.stdout.replace("\n}\n{", "},{") + "]")}
    assert {span["context"]["trace_id"] for span in spans.values()} == {trace}
    assert spans["invoke_workflow a"]["parent_id"] == parent
    assert spans["execute_tool lookup"]["attributes"]["gen_ai.tool.call.result"] == "paid"
    chat = spans["chat m"]["attributes"]
    for priced in (chat, spans["invoke_workflow a"]["attributes"]):
        assert priced["callboard.cost"] == priced["gen_ai.usage.input_tokens"] > 0
    assert [message["role"] for message in json.loads(chat["gen_ai.input.messages"])] == [
        "user",
        "assistant",
        "tool",
    ]
    assert json.loads(chat["gen_ai.output.messages"])[0]["parts"] == [{"type": "text", "content": "answer"}]


async def test_a_wrong_setting_turns_tracing_off_and_not_the_team(start, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "100")
    runtime = await start(Agent("a"), play=lambda request: "ok")
    assert (await runtime.conversation().send("hi")).text == "ok"
    assert "an OTEL_* setting is wrong" in caplog.text


FALLBACK = """
import sys
from callboard import Agent, Model, Retries, Team

spare = Model("m", base_url=sys.argv[1], api="chat", vendor="mistral")
once = Retries(attempts=1)
model = Model("m", base_url=sys.argv[1], api="chat", vendor="xai", fallback=spare, retries=once)
for _ in range(2):
    Team(Agent("a"), model=model).run("Hi", address="inline")
"""


@pytest.mark.slow
def test_a_span_names_the_provider_that_answered_as_the_conventions_do(emulator, tmp_path):
    written = Answer("Hi.", usage={"input_tokens": 9, "cache_write_tokens": 5})
    emulator.play = script(a=[written, faults.server_error(503), "Hi."])
    command, env = [sys.executable, "-c", FALLBACK, emulator.base_url], {"OTEL_TRACES_EXPORTER": "console"}
    out = subprocess.check_output(command, env=os.environ | env, cwd=tmp_path, text=True)
    spans = json.loads("[" + out.replace("\n}\n{", "},{") + "]")
    calls = [span["attributes"] for span in spans if span["name"] == "chat m"]
    assert [one["gen_ai.provider.name"] for one in calls] == ["x_ai", "mistral_ai"]
    assert [one["gen_ai.usage.cache_creation.input_tokens"] for one in calls] == [5, 0]


WORKFLOW = """
import sys
from callboard import Agent, Model, Retries, Team, Worker, workflow

def publish(text: str):
    return "published"

@workflow(workers=[Worker("writer", retries=1)], tools=[publish])
async def report(ctx, topic):
    return await ctx.call(publish, text=await ctx.assign("writer", topic))

model = Model("m", base_url=sys.argv[1], retries=Retries(attempts=1))
Team(report, Agent("writer"), model=model).run("news", address="inline")
"""


@pytest.mark.slow
def test_a_workflow_its_tool_and_its_retried_worker_are_one_tree(emulator, tmp_path):
    emulator.play = script(writer=[faults.server_error(503), "A draft."])
    command, env = [sys.executable, "-c", WORKFLOW, emulator.base_url], {"OTEL_TRACES_EXPORTER": "console"}
    out = subprocess.check_output(command, env=os.environ | env, cwd=tmp_path, text=True)
    spans = json.loads("[" + out.replace("\n}\n{", "},{") + "]")
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    assert {span["name"]: names.get(span["parent_id"]) for span in spans} == {
        "invoke_workflow report": None,
        "invoke_agent report": "invoke_workflow report",
        "execute_tool publish": "invoke_agent report",
        "invoke_agent writer": "invoke_agent report",
        "chat m": "invoke_agent writer",
        "retry writer": "invoke_agent writer",
    }
    attributes = {span["name"]: span["attributes"] for span in spans}
    assert attributes["invoke_agent writer"]["callboard.attempts"] == 2
    assert attributes["retry writer"]["error.type"] == "unavailable"
