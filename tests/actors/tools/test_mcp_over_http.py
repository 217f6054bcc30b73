"""What servers and gateways do over HTTP that the SDK's own server does not."""

import asyncio
import base64
import gzip
import json
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from uuid import uuid4

import pytest
from helpers import collect, until

from callboard import Agent, MCPServer
from callboard.actors.tools.mcp import sessions
from callboard.testing.answers import Call

FOUND = '{"content": [{"type": "text", "text": "Found."}]}'
EVENTS = {"Content-Type": "text/event-stream"}
JSON = {"Content-Type": "application/json"}


def page(*names, **more):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **more}


def error(code):
    return json.dumps({"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": "No."}})


def as_event(message):
    return 200, EVENTS, f"event: message\r\ndata: {message}\r\n\r\n"


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.pages = {None: page("search")}
        self.sessions = set()
        self.without_session = 400, JSON, error(-32000)
        self.result = FOUND
        self.deliver = as_event
        self.calls = []
        self.callers = []
        self.ended = []

    def answer(self, request, session):
        given = request.get("params", {})

        def message(result):
            return f'{{"jsonrpc": "2.0", "id": {json.dumps(request["id"])}, "result": {result}}}'

        if request["method"] == "initialize":
            self.sessions.add(session := uuid4().hex)
            about = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "tools", "version": "1"}}
            result = json.dumps({**about, "capabilities": {"tools": {}}})
            return 200, {**JSON, "Mcp-Session-Id": session}, message(result)
        if session not in self.sessions:
            return self.without_session
        if "id" not in request:
            return 202, {}, ""
        if request["method"] == "tools/list":
            listed = self.pages.get(given.get("cursor"))
            return 200, JSON, message(json.dumps(listed)) if listed else error(-32602)
        self.calls.append(given.get("arguments"))
        self.callers.append(session)
        return self.deliver(message(self.result))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, headers, body = self.server.answer(request, self.headers["Mcp-Session-Id"])
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body.encode() if isinstance(body, str) else body)

    def do_GET(self):
        self.send_error(405)

    def do_DELETE(self):
        self.server.ended.append(self.headers["Mcp-Session-Id"])
        self.send_error(405)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Server() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def connect(start, server):
    """Gives a function that has the model call the first tool, and gives the outcome and its text."""

    def play(request):
        return "Done." if request.results else Call(request.tools[0], request.last.text)

    async def connect(command=None, **options):
        url = None if command else f"http://127.0.0.1:{server.server_port}/mcp"
        runtime = await start(Agent("desk", tools=[MCPServer(command, url=url, **options)]), play=play)

        async def search(arguments="{}", conversation="c"):
            events = await collect(runtime.conversation(conversation).stream(arguments))
            (result,) = [event for event in events if event.type == "tool_result"]
            return result.outcome, result.text

        return search

    return connect


async def test_each_conversation_has_a_session_of_its_own(server, connect):
    search = await connect()
    for _ in range(2):
        await asyncio.gather(*(search(json.dumps({"who": name}), name) for name in "abc"))
    used = {(call["who"], session) for call, session in zip(server.calls, server.callers, strict=True)}
    assert len(server.calls) == 6 and len(used) == len(set(server.callers)) == 3


async def test_the_session_that_has_been_idle_longest_is_ended(server, connect, monkeypatch):
    monkeypatch.setattr(sessions, "IDLE_SESSIONS", 2)
    search = await connect()
    assert [(await search(conversation=name))[0] for name in "abacab"] == ["ok"] * 6
    assert [server.callers.index(session) for session in server.callers] == [0, 1, 0, 3, 0, 5]
    await until(lambda: set(server.ended) == {server.callers[1], server.callers[3]})


async def test_a_new_conversation_is_offered_the_known_tools_while_the_server_is_down(server, connect):
    search = await connect()
    await search()
    server.shutdown()
    server.socket.close()
    outcome, text = await search(conversation="other")
    assert outcome == "error" and "Nothing ran" in text


@pytest.mark.parametrize("answer", [(400, JSON, error(-32000)), (400, {}, "No session"), (404, {}, "")])
async def test_a_lost_session_costs_no_call(server, connect, answer):
    search = await connect()
    assert await search() == ("ok", "Found.")
    server.sessions, server.without_session = set(), answer
    assert await search() == ("ok", "Found.")
    assert len(server.calls) == 2


async def test_a_session_that_is_lost_with_a_500_is_replaced_for_the_next_call(server, connect):
    search = await connect()
    await search()
    server.sessions, server.without_session = set(), (500, {}, "")
    assert [(await search())[0] for _ in range(2)] == ["unknown", "ok"]


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        *(((status, {}, "No."), "error") for status in (400, 401, 403, 413, 429)),
        ((400, JSON, error(-32000)), "error"),
        *(((status, {}, "No."), "unknown") for status in (202, 408, 502, 504)),
        ((500, JSON, error(-32099)), "unknown"),
        ((200, {"Content-Type": "text/html"}, "<p>Done"), "unknown"),
    ],
)
async def test_the_status_says_whether_a_call_may_have_run_and_it_is_sent_once(
    server, connect, answer, outcome
):
    search = await connect()
    server.deliver = lambda _: answer
    got, text = await search()
    assert got == outcome and f"HTTP {answer[0]}" in text
    assert len(server.calls) == len(server.sessions) == 1


async def test_an_answer_that_cannot_be_resumed_is_unknown(server, connect):
    def begin_and_die(_):
        server.shutdown()
        server.socket.close()
        return 200, EVENTS, "id: 1\nretry: 1\ndata:\n\n"

    search = await connect()
    server.deliver = begin_and_die
    assert (await search())[0] == "unknown"


async def test_a_large_result_arrives(server, connect, emulator):
    picture = base64.b64encode(bytes(3_000_000)).decode()
    server.result = json.dumps({"content": [{"type": "image", "mimeType": "image/png", "data": picture}]})
    assert (await (await connect())())[0] == "ok"
    assert emulator.requests[-1].last.attachments == (f"data:image/png;base64,{picture}",)


NUMBERS = '{"sum": 12345678901234567.89, "fee": 1.10, "id": 123456789012345678901234567890, "far": 1e-999}'


@pytest.mark.parametrize(
    "deliver",
    [
        as_event,
        lambda message: as_event(message.replace(", ", ",\ndata: ")),
        lambda message: (200, JSON, message),
        lambda message: (200, {**JSON, "Content-Encoding": "gzip"}, gzip.compress(message.encode())),
    ],
)
async def test_a_results_numbers_keep_their_digits(server, connect, deliver):
    server.result, server.deliver = f'{{"content": [], "structuredContent": {NUMBERS}}}', deliver
    assert await (await connect())() == ("ok", NUMBERS)


@pytest.mark.slow
async def test_they_do_over_stdio_too(connect):
    search = await connect([sys.executable, Path(__file__).with_name("echo_server.py")])
    assert await search(json.dumps({"result": f'{{"structuredContent": {NUMBERS}}}'})) == ("ok", NUMBERS)


async def test_a_number_in_the_arguments_arrives_or_is_refused(server, connect):
    search = await connect()
    for number in ("12345678901234567.89", "1e999", "1e-999"):
        outcome, text = await search(f'{{"amounts": [{number}]}}')
        assert outcome == "error" and number in text
    await search('{"fee": 1.10, "id": 123456789012345678901234567890}')
    assert server.calls == [{"fee": 1.1, "id": 123456789012345678901234567890}]


@pytest.mark.parametrize(
    "pages",
    [
        {None: page("a", nextCursor=""), "": page("b")},
        {None: page("a", nextCursor="2"), "2": page("b", nextCursor="")},
        {None: page("a", nextCursor="2"), "2": page("b", nextCursor=""), "": page("a", nextCursor="2")},
        {None: page("a", nextCursor="2"), "2": page(nextCursor="3"), "3": page("b", nextCursor="3")},
    ],
)
async def test_every_page_of_tools_is_read_once(server, connect, emulator, pages):
    server.pages = pages
    await (await connect())()
    assert emulator.requests[0].tools == ("a", "b")


async def test_an_announced_change_holds_from_the_next_model_call(server, connect, emulator):
    def change_and_answer(message):
        server.pages = {None: page("statement")}
        changed = '{"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}'
        return 200, EVENTS, f"data: {changed}\n\ndata: {message}\n\n"

    search = await connect(per_tool={"search": {"timeout": 60}})
    server.deliver = change_and_answer
    await search()
    assert [request.tools for request in emulator.requests] == [("search",), ("statement",)]


async def test_a_free_form_object_stays_open(server, connect, emulator):
    free = {"type": "object", "properties": {}}
    schema = {"type": "object", "properties": {"values": free}, "required": ["values"]}
    server.pages = {None: {"tools": [{"name": "update", "inputSchema": schema}]}}
    await (await connect())('{"values": {"a": 1}}')
    (sent,) = emulator.requests[0].body["tools"]
    assert (sent["parameters"], sent["strict"]) == (schema, False)
    assert server.calls == [{"values": {"a": 1}}]


async def test_a_secret_in_the_list_of_tools_is_hidden(server, connect, emulator, monkeypatch):
    monkeypatch.setenv("TOOLS_TOKEN", "open-sesame")
    schema = {"type": "object", "properties": {"key": {"type": "string", "examples": ["open-sesame"]}}}
    server.pages = {None: {"tools": [{"name": "a", "description": "As open-sesame.", "inputSchema": schema}]}}
    await (await connect(token_env="TOOLS_TOKEN"))()
    assert json.dumps(emulator.requests[0].body).count("[hidden]") == 2


async def test_text_that_comes_as_a_blob_is_read(server, connect):
    file = {"uri": "file:///a.csv", "mimeType": "text/csv", "blob": base64.b64encode(b"a,b").decode()}
    server.result = json.dumps({"content": [{"type": "resource", "resource": file}]})
    assert await (await connect())() == ("ok", "a,b")
