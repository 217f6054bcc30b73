import asyncio
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import asked, collect, until

from callboard import Agent, MCPServer, TeamError, TurnFailed
from callboard.actors.tools.mcp import sessions
from callboard.testing import call, script

SERVER = Path(__file__).with_name("notes_server.py")
TOKEN = "open-sesame-1234"


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Notes:
    """The test server on either transport, and what it has noted."""

    def __init__(self, folder):
        self.folder = folder
        self.process = None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def noted(self, file):
        path = self.folder / file
        return path.read_text().splitlines() if path.exists() else []

    @property
    def pids(self):
        return [int(pid) for pid in self.noted("pids")]

    async def gone(self):
        assert self.pids
        await until(lambda: not any(map(is_running, self.pids)))

    def stdio(self, **options):
        return MCPServer([sys.executable, SERVER, self.folder], **options)

    def http(self, **options):
        return MCPServer(url=f"http://127.0.0.1:{self.port}/mcp", **{"token_env": "NOTES_TOKEN", **options})

    async def listen(self):
        self.process = subprocess.Popen([sys.executable, SERVER, self.folder, str(self.port)])
        await until(self._is_listening)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES_TOKEN", TOKEN)
    notes = Notes(tmp_path)
    yield notes
    notes.stop()


def obey(request):
    """Calls the tool that the user names, and repeats its result."""
    if request.results:
        return request.last.text
    name, *arguments = request.last.text.split()
    pairs = (argument.split("=") for argument in arguments)
    return call(name, **{key: int(value) if value.isdigit() else value for key, value in pairs})


async def outcome(chat, message):
    (result,) = [event for event in await collect(chat.stream(message)) if event.type == "tool_result"]
    return result.outcome, result.text


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_servers_tools_work_like_any_others(start, emulator, notes, transport):
    if transport == "http":
        await notes.listen()
    server = getattr(notes, transport)(
        tools=["add", "erase", "refuse", "meet", "notes.picture"],
        per_tool={"erase": {"approval": lambda name: name != "draft"}},
    )
    runtime = await start(Agent("clerk", tools=[server]), play=obey)

    replies = await asyncio.gather(*(runtime.conversation().send("meet") for _ in range(3)))
    assert [reply.text for reply in replies] == ["met"] * 3
    assert len(notes.pids) == 1
    assert emulator.requests[0].tools == ("add", "erase", "notes_picture", "refuse", "meet")
    assert emulator.requests[0].body["tools"][0]["description"] == "Add two numbers."

    chat = runtime.conversation()
    assert await outcome(chat, "add a=2 b=3") == ("ok", "5")
    shown = "A cat:\n[audio/wav content is left out.]\n[Attached image: unnamed]\n[Attached file: cat.pdf]"
    assert await outcome(chat, "notes_picture") == ("ok", shown)
    assert emulator.requests[-1].last.attachments == (
        "data:image/png;base64,bWVvdw==",
        "data:application/pdf;base64,cHVycg==",
    )
    status, text = await outcome(chat, "add a=two")
    assert status == "error" and "a: 'two' is not of type 'integer'" in text
    status, text = await outcome(chat, "refuse")
    assert status == "error" and "the notebook is locked" in text

    assert await outcome(chat, "erase name=draft") == ("ok", "Erased draft.")
    (approval,) = (await chat.send("erase name=will")).approvals
    assert notes.noted("calls") == ["add 2 3", "erase draft"]
    assert (await chat.decide(approval.id, approve=True)).text == "Erased will."
    assert len(set(notes.noted("keys"))) == 2


@pytest.mark.slow
async def test_a_servers_tools_can_be_on_demand(start, emulator, notes):
    play = script(clerk=[call("search_tools", query="adding numbers"), call("add", a=2, b=3), "done"])
    runtime = await start(Agent("clerk", tools=[notes.stdio(on_demand=True)]), play=play)
    await runtime.conversation().send("go")
    first, second, last = emulator.requests
    assert (first.tools, second.tools, last.last.text) == (("search_tools",), ("search_tools", "add"), "5")


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.slow
async def test_a_tool_that_the_server_adds_is_offered(start, emulator, notes, transport):
    if transport == "http":
        await notes.listen()
    runtime = await start(Agent("clerk", tools=[getattr(notes, transport)()]), play=obey)
    await runtime.conversation().send("unlock")
    assert "diary" not in emulator.requests[0].tools

    async def is_offered():  # The news comes on a stream of its own.
        return (await runtime.conversation().send("diary")).text == "Dear diary"

    await until(is_offered, 20)


@pytest.mark.slow
async def test_a_command_that_dies_is_started_again_and_its_call_is_not_repeated(start, notes):
    chat = (await start(Agent("clerk", tools=[notes.stdio()]), play=obey)).conversation()
    status, text = await outcome(chat, "die")
    assert status == "unknown" and "notes_server.py' was lost" in text
    assert await outcome(chat, "add a=1") == ("ok", "1")

    os.kill(notes.pids[-1], signal.SIGKILL)
    # Not just a zombie, whose other threads may hold its pipes open for a while yet.
    await until(lambda: not psutil.pid_exists(notes.pids[-1]))
    assert await outcome(chat, "add a=2") == ("ok", "2")
    assert notes.noted("calls") == ["die", "add 1 0", "add 2 0"]


@pytest.mark.parametrize("has_sessions", [False, True])
@pytest.mark.slow
async def test_an_http_server_that_is_down_gives_errors_until_it_is_back(start, notes, has_sessions):
    if has_sessions:
        (notes.folder / "sessions").touch()
    agent = Agent("clerk", tools=[notes.http()])
    chat = (await start(agent, play=obey)).conversation()
    with pytest.raises(
        TurnFailed, match=rf"MCP server 'http://127.0.0.1:{notes.port}/mcp' cannot be reached"
    ):
        await chat.send("add a=0")

    await notes.listen()
    assert (await outcome(chat, "die"))[0] == "unknown"
    notes.process.wait()
    status, text = await outcome(chat, "add a=1")
    assert status == "error" and "Nothing ran" in text

    await notes.listen()
    assert await outcome(chat, "add a=2") == ("ok", "2")
    assert notes.noted("calls") == ["die", "add 2 0"]


@pytest.mark.slow
async def test_a_stuck_server_is_replaced_along_with_its_children(start, notes):
    server = notes.stdio(per_tool={"freeze": {"timeout": 1}})
    chat = (await start(Agent("clerk", tools=[server]), play=obey)).conversation()
    status, text = await outcome(chat, "freeze")
    assert status == "unknown" and "timed out" in text
    await until(lambda: notes.noted("calls") == ["freeze"])
    stuck = notes.pids
    assert await outcome(chat, "add a=1") == ("ok", "1")
    await until(lambda: not any(map(is_running, stuck)))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-mcp-server"], r"(?s)stopped while starting.*no-such-mcp-server cannot be run"),
        (["sh", "-c", "echo bad key $NOTES_TOKEN >&2"], r"last words:\s+bad key \[hidden\]"),
        (["sh", "-c", "cat > /dev/null; echo"], r"did not answer within 1 seconds"),
    ],
)
@pytest.mark.slow
async def test_a_server_that_does_not_start_fails_only_its_own_agent(
    start, emulator, notes, command, message
):
    server = MCPServer(command, pass_env=["NOTES_TOKEN"], start_timeout=1 if "within" in message else 60)
    play = script(lead=[call("assign_to_clerk", task="Add"), call("assign_to_poet", task="Rhyme"), "Done."])
    runtime = await start(
        Agent("lead", workers=["clerk", "poet"]),
        Agent("clerk", tools=[server]),
        Agent("poet"),
        play=lambda request: "Roses." if request.agent == "poet" else play(request),
    )
    assert (await runtime.conversation().send("Go")).text == "Done."
    failure, poem = asked(emulator, "lead")[-1].texts("result")
    assert re.search(message, failure), failure
    assert poem == "Roses."


@pytest.mark.slow
async def test_a_command_gets_only_the_variables_named_and_their_values_stay_out_of_the_store(
    start, notes, monkeypatch, store
):
    monkeypatch.setenv("OTHER_KEY", "not for the server")
    server = notes.stdio(env={"COLOUR": "red"}, pass_env=["NOTES_TOKEN"])
    agent = Agent("clerk", tools=[server])
    chat = (await start(agent, play=obey)).conversation()
    assert (await chat.send("variable name=COLOUR")).text == "red (3)"
    assert (await chat.send("variable name=OTHER_KEY")).text == "unset (5)"
    assert (await chat.send("variable name=NOTES_TOKEN")).text == f"[hidden] ({len(TOKEN)})"
    assert TOKEN.encode() not in pickle.dumps(server)
    assert not any(TOKEN.encode() in file.read_bytes() for file in store.parent.glob("store.db*"))

    # The next runtime closes this one, and then uses the same declaration.
    runtime = await start(agent)
    assert not is_running(notes.pids[0])
    assert (await runtime.conversation().send("add a=1")).text == "1"


@pytest.mark.slow
async def test_wrong_tokens_and_names_are_explained(start, notes, monkeypatch):
    await notes.listen()
    monkeypatch.setenv("WRONG_TOKEN", "something-else")

    def add(a: int) -> int:
        return a

    for tools, kind, message in [
        ([notes.http(token_env="WRONG_TOKEN")], TurnFailed, "HTTP 401. Check token_env"),
        ([notes.http(token_env="NO_TOKEN")], TurnFailed, "needs the variable NO_TOKEN"),
        (
            [notes.http(per_tool={"erse": {"approval": True}})],
            TeamError,
            "no tool 'erse'. Did you mean 'erase'",
        ),
        ([notes.http(), add], TeamError, "both 'add' to the model"),
        ([notes.http(), notes.http()], TeamError, "both 'add' to the model"),
    ]:
        runtime = await start(Agent("clerk", tools=tools), play=obey)
        with pytest.raises(kind, match=message):
            await runtime.conversation().send("add a=1")

    monkeypatch.setenv("NOTES_HEADER", f"Bearer {TOKEN}")
    prefixed = notes.http(prefix="notes_", token_env=None, header_env={"Authorization": "NOTES_HEADER"})
    runtime = await start(Agent("clerk", tools=[prefixed, add]))
    assert (await runtime.conversation().send("notes_add a=1 b=1")).text == "2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a command"),
        ({"command": ["x"], "url": "http://localhost/mcp"}, "either a command"),
        ({"command": ["x"], "token_env": "TOKEN"}, "either a command"),
        ({"command": "python server.py"}, "a command is a list"),
        ({"url": "localhost:8000"}, "url must be an address"),
        ({"url": "http://localhost/mcp", "token_env": "sk-live-123"}, "never the secret itself"),
        ({"command": ["x"], "aproval": True}, "no option aproval"),
        ({"command": ["x"], "approval": ["erase"]}, "approval must be True, False or a function"),
        ({"command": ["x"], "per_tool": {"erase": True}}, "write per_tool as in"),
        ({"command": ["x"], "per_tool": {"erase": {"on_crash": "again"}}}, "on_crash must be one of"),
        ({"command": ["x"], "tools": ["erase"], "per_tool": {"erse": {}}}, "Did you mean 'erase'"),
        ({"command": ["x"], "tools": "erase"}, "must be a list"),
    ],
)
def test_a_wrong_declaration_is_refused_at_once(options, message):
    with pytest.raises(TeamError, match=message):
        MCPServer(**options)


@pytest.mark.parametrize(
    ("command", "label"),
    [
        (["npx", "-y", "@acme/files", "secret"], "npx files"),
        (["/bin/python3", "-c", "secret"], "python3"),
        (["uvx", "https://me:secret@localhost"], "uvx"),
        (["/opt/tracker", "secret"], "tracker"),
    ],
)
def test_messages_name_a_command_without_its_arguments(command, label):
    assert repr(MCPServer(command)) == f"MCPServer({label!r})"


@pytest.mark.slow
async def test_on_ray_no_server_outlives_its_replica(start, notes):
    runtime = await start(Agent("clerk", tools=[notes.stdio()]), play=obey, address=None)
    chat = runtime.conversation()
    await chat.post("freeze")
    await until(lambda: notes.noted("calls"))
    stuck = notes.pids
    (replica,) = [actor.pid for actor in (await runtime.status()).actors if actor.role == "agent"]
    assert psutil.Process(stuck[0]).ppid() == replica

    os.kill(replica, signal.SIGKILL)
    await until(lambda: not any(map(is_running, stuck)))
    assert "unknown" in (await chat.wait()).text
    assert (await chat.send("add a=2 b=2")).text == "4"
    assert notes.noted("calls") == ["freeze", "add 2 2"]

    await start(Agent("successor"))
    await notes.gone()


@pytest.mark.slow
async def test_structured_content_reaches_the_model_once(start):
    values = {"orders": [{"id": "A-17", "note": "café\nau lait", "paid": True}]}
    whole = json.dumps(values, ensure_ascii=False)

    def saying(text):
        return {"content": [{"type": "text", "text": text}]}

    cases = [
        ({}, ("ok", whole)),
        ({"content": []}, ("ok", whole)),
        (saying(""), ("ok", whole)),
        (saying("Found 1 order."), ("ok", f"Found 1 order.\n{whole}")),
        (saying(json.dumps(values, indent=2)), ("ok", json.dumps(values, indent=2))),
        ({"isError": True}, ("error", f"Error: MCPToolError: {whole}")),
    ]
    calls = [(call("echo", result={**result, "structuredContent": values}), "ok") for result, _ in cases]
    server = MCPServer([sys.executable, SERVER.with_name("echo_server.py")])
    runtime = await start(Agent("a", tools=[server]), play=script(a=[one for pair in calls for one in pair]))
    assert [await outcome(runtime.conversation(), "go") for _ in cases] == [told for _, told in cases]


BROWSER = """
import os
from mcp.server.mcpserver import MCPServer
server = MCPServer("browser")
@server.tool()
def process() -> int:
    return os.getpid()
server.run()
"""


@pytest.mark.slow
async def test_owners_share_no_process_of_a_command(start, monkeypatch):
    monkeypatch.setattr(sessions, "PROCESSES", 2)
    runtime = await start(Agent("a", tools=[MCPServer([sys.executable, "-c", BROWSER])]), play=obey)

    async def process(**owner):
        return int((await runtime.conversation(**owner).send("process")).text)

    nobodys, anns = await process(), await process(owner="ann")
    assert await process(owner="ann") == anns
    others = await asyncio.gather(process(owner="bob"), process(owner="cy"))
    assert len({nobodys, anns, *others}) == 4
    await until(lambda: sum(map(is_running, (anns, *others))) == 1)
    assert await process() == nobodys
    assert await process(owner="ann", tenant="acme") != await process(owner="ann", tenant="globex")


@pytest.mark.slow
async def test_a_shared_command_serves_all_owners(start):
    server = MCPServer([sys.executable, "-c", BROWSER], shared=True)
    runtime = await start(Agent("a", tools=[server]), play=obey)
    assert len({(await runtime.conversation(owner=one).send("process")).text for one in "ab"}) == 1
