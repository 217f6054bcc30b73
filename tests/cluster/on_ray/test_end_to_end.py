"""One team on real Ray, shared by these tests because each actor takes seconds to start."""

import json
import logging
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
from helpers import asked, everything, outline
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pydantic import BaseModel

from callboard import (
    Agent,
    Blocked,
    BlockingRuntime,
    Context,
    Handoff,
    LimitReached,
    Limits,
    Team,
    Worker,
    filters,
    tool,
)
from callboard.testing import Emulator, assign, call, faults, script, transfer

KEY = f"sk-{os.urandom(16).hex()}"  # Not a literal: other tests ship this file to Ray as code.
GUARD = threading.Lock()  # A tool from an imported module may use what cannot be pickled.


class Finding(BaseModel):
    pid: int


@tool
def classify():
    with GUARD:
        return f"triage-private {os.getpid()}"


def invoice(ctx: Context):
    print("looking at the invoice")
    ctx.data["seen"] = ctx.resources["ledger"]
    return f"billing-private {os.getpid()}"


def audit():
    return f"auditor-private {os.getpid()}"


def broken():
    raise ValueError("the ledger is locked")


@tool(approval=True)
def refund(cents: int):
    return f"refunded {cents}"


def polite(ctx, text):
    return "rude" not in text


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        batch = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        for source in batch.resource_spans:
            pid = next(one.value.int_value for one in source.resource.attributes if one.key == "process.pid")
            self.server.spans += [(pid, span) for scope in source.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    collector = ThreadingHTTPServer(("127.0.0.1", 0), Collector)
    collector.spans = []
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    with (
        Emulator(reasoning=True, api_key=KEY) as first,
        Emulator() as second,
        pytest.MonkeyPatch.context() as env,
    ):
        env.setenv("DESK_KEY", KEY)
        env.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}")
        env.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
        team = Team(
            Agent(
                "triage", tools=[classify], handoffs=[Handoff("billing", filter=filters.redact(r"\d{16}"))]
            ),
            Agent(
                "billing",
                model=first.model(state="conversation", api_key_env="DESK_KEY"),
                tools=[invoice, broken, refund],
                handoffs=["triage"],
                workers=[Worker("auditor")],
                resources={"ledger": lambda: "the ledger"},
                input_guardrails=[polite],
            ),
            Agent("auditor", model=second.model(api="chat"), tools=[audit], output=Finding),
            model=first.model(state="chain", api_key_env="DESK_KEY"),
            limits=Limits(handoffs=4),
        )
        store = tmp_path_factory.mktemp("desk") / "desk.db"
        with BlockingRuntime(team, store=store) as runtime:
            yield SimpleNamespace(
                runtime=runtime, first=first, second=second, spans=collector.spans, store=store
            )
    collector.shutdown()
    collector.server_close()
    assert first.refusals == second.refusals == []


def eventually(condition):
    for _ in range(600):
        if value := condition():
            return value
        threading.Event().wait(0.1)
    raise AssertionError("it never happened")


@pytest.fixture(scope="module")
def turn(desk):
    """triage → billing → two parallel workers → billing."""
    both = threading.Barrier(2)

    def auditor(request):
        if request.results:
            return {"pid": int(request.last.text.split()[-1])}
        both.wait(60)
        return call("audit")

    desk.second.play = auditor
    desk.first.play = script(
        triage=[call("classify"), transfer("billing")],
        billing=[call("invoice"), [assign("auditor", "first"), assign("auditor", "second")], "Charged once."],
    )
    chat = desk.runtime.conversation("main")
    events = list(chat.stream("Was 4242424242424242 charged twice?"))
    return SimpleNamespace(chat=chat, events=events, requests=desk.first.requests + desk.second.requests)


def test_each_agent_is_a_process_of_its_own(desk, turn):
    pids = {actor.name: actor.pid for actor in desk.runtime.status().actors}
    assert len({os.getpid(), *pids.values()}) == 5
    results = {event.agent: event.text for event in turn.events if event.type == "tool_result"}
    assert results == {name: f"{name}-private {pids[name]}" for name in ("triage", "billing", "auditor")}


def test_a_question_goes_through_a_handoff_and_two_workers_and_back(turn):
    transfers = [(e.type, e.agent, e.target) for e in turn.events if e.target]
    assert transfers == [
        ("handoff", "triage", "billing"),
        *[("assignment", "billing", "auditor")] * 2,
        *[("return", "auditor", "billing")] * 2,
    ]
    reply = turn.events[-1].reply
    assert (reply.agent, reply.text, reply.usage.model_calls) == ("billing", "Charged once.", 9)
    assert {event.agent for event in turn.events if event.type == "text"} == {"auditor", "billing"}
    assert all(json.loads(event.text)["pid"] for event in turn.events if event.type == "return")
    assert turn.chat.data() == {"seen": "the ledger"}


def test_no_agent_saw_anothers_tool_traffic_or_what_the_filter_kept(turn):
    own = {"triage": {"classify"}, "billing": {"invoice", "assign_to_auditor"}, "auditor": {"audit"}}
    assert len(turn.requests) == 9
    for request in turn.requests:
        assert {seen.name for seen in request.seen if seen.name} <= own[request.agent]
        assert not any(f"{other}-private" in everything(request) for other in own if other != request.agent)
        assert (
            request.seen[0].text
            == f"Was {'4242424242424242' if request.agent == 'triage' else '[redacted]'} charged twice?"
        )


def test_a_turn_is_one_tree_of_spans_from_four_processes_without_content(desk, turn):
    def spans():
        found = [
            (pid, span)
            for pid, span in desk.spans
            if any(a.value.string_value == "main" for a in span.attributes)
        ]
        return found if len(found) == 1 + 4 + 9 + 4 else None

    found = eventually(spans)
    names = {span.span_id: span.name for _, span in found}
    assert len({span.trace_id for _, span in found}) == 1
    assert len({pid for pid, _ in found}) == 4
    assert {
        (names[span.parent_span_id] if span.parent_span_id else None, span.name) for _, span in found
    } == {
        (None, "invoke_workflow triage"),
        ("invoke_workflow triage", "invoke_agent triage"),
        ("invoke_workflow triage", "invoke_agent billing"),
        ("invoke_agent billing", "invoke_agent auditor"),
        *((f"invoke_agent {agent}", "chat emulated") for agent in ("triage", "billing", "auditor")),
        ("invoke_agent triage", "execute_tool classify"),
        ("invoke_agent billing", "execute_tool invoice"),
        ("invoke_agent auditor", "execute_tool audit"),
    }
    assert not any(word in str(found) for word in ("charged", "private", KEY))


def test_ray_listens_on_loopback_only_and_the_key_is_written_nowhere(desk, turn):

    family = psutil.Process().children(recursive=True)
    sockets = [one for process in [psutil.Process(), *family] for one in process.net_connections()]
    ends = {end.ip for one in sockets for end in (one.laddr, one.raddr) if end}
    assert ends
    assert ends <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in family)
    session = Path(ray._private.worker.global_worker.node.get_session_dir_path())
    assert session.parent.parent.stat().st_mode & 0o077 == 0
    files = [file for folder in (session, desk.store.parent) for file in folder.rglob("*") if file.is_file()]
    assert [file for file in files if KEY.encode() in file.read_bytes()] == []
    assert desk.store.stat().st_mode & 0o077 == 0


def test_ray_refuses_a_client_without_its_token(desk):

    address = ray.get_runtime_context().gcs_address
    program = f"import ray; ray._raylet.GcsClient(address={address!r}).internal_kv_keys(b'', None)"
    tried = subprocess.run(
        [sys.executable, "-c", program],
        env={**os.environ, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "wrong"},
        capture_output=True,
        text=True,
    )
    assert "AuthenticationError" in tried.stderr


def test_logs_and_prints_reach_the_callers_terminal(desk, caplog, capsys):
    desk.first.play = script(
        triage=[transfer("billing")], billing=[call("invoice"), call("broken"), lambda r: r.last.text]
    )
    assert desk.runtime.conversation().send("go").text == "Error: ValueError: the ledger is locked"
    record = eventually(lambda: next((one for one in caplog.records if "'broken'" in one.getMessage()), None))
    assert (record.name, record.levelno) == ("callboard", logging.ERROR)
    assert 'raise ValueError("the ledger is locked")' in record.getMessage()
    assert capsys.readouterr().out == "looking at the invoice\n"


def test_control_comes_back_with_only_a_delta_and_every_call_answered(desk):
    desk.first.play = script(
        triage=[[transfer("billing"), transfer("billing"), call("nope")], "t1"],
        billing=["b1", transfer("triage")],
    )
    chat = desk.runtime.conversation()
    chat.send("u1")
    assert chat.send("u2").agent == "triage"
    request = asked(desk.first, "triage")[-1]
    assert [kind for kind, _ in outline(request)] == [
        "user",
        *["call"] * 3,
        *["result"] * 3,
        "assistant",
        "user",
    ]
    assert len(request.body["input"]) == 5


def test_approvals_queues_limits_guardrails_and_cancel(desk):
    loop = {
        "triage": [transfer("billing")] * 3,
        "billing": [call("refund", cents=5), "paid", faults.hang(), *[transfer("triage")] * 3],
    }
    desk.first.play = script(loop)
    chat = desk.runtime.conversation()
    (approval,) = chat.send("refund me").approvals
    queued = chat.send("hang")
    assert queued.status == "waiting"
    assert chat.decide(approval.id, approve=True) == chat.decide(approval.id, approve=True)
    hanging = eventually(lambda: (request := desk.first.requests[-1]).last.text == "hang" and request)
    chat.cancel()
    assert chat.wait(queued.id).status == "cancelled"
    eventually(lambda: hanging.aborted)
    with pytest.raises(Blocked):
        chat.send("rude")
    with pytest.raises(LimitReached, match="handoffs=4"):
        chat.send("loop")


def test_rays_helper_for_runtime_environments_starts_when_user_code_first_needs_it(desk):
    @ray.remote(num_cpus=0, runtime_env={"env_vars": {"FLAVOUR": "mint"}})
    def flavour():
        return os.environ["FLAVOUR"]

    assert ray.get(flavour.remote(), timeout=60) == "mint"
