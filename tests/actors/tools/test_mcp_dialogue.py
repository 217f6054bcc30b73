"""An MCP server's progress and questions, and headers that differ for each customer."""

import asyncio
import json
import logging
import socket

import pytest
import uvicorn
from helpers import echo, everything, until
from mcp import types
from mcp.server.lowlevel import Server

from callboard import Agent, Context, InvalidInput, MCPServer, Team, TeamError, TurnFailed, workflow
from callboard.actors.tools.mcp import pool
from callboard.actors.tools.mcp.connection import MCPConnection
from callboard.testing import call, replay

SEAT = {"type": "object", "properties": {"seat": {"type": "string", "pattern": "^Z"}}, "required": ["seat"]}


def form(message, schema=SEAT):
    return types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=schema))


class Airline:
    def __init__(self):
        self.url, self.calls, self.rounds, self.state = "", [], [], "round {}"
        self.seen_progress = asyncio.Event()

    async def list(self, ctx, params):
        names = ("book", "whoami", "search")
        return types.ListToolsResult(
            tools=[types.Tool(name=one, input_schema={"type": "object"}) for one in names]
        )

    async def call(self, ctx, params):
        token = ctx.request.headers.get("authorization")
        self.calls.append((params, token, ctx.request.client.port))
        text = f"You are {token}"
        if params.name == "search":
            await ctx.session.report_progress(1, 2)
            await ctx.session.report_progress(2, 2, "Nearly there")
            await self.seen_progress.wait()
        elif params.name == "book":
            assert ctx.session.client_capabilities.elicitation.form is not None
            number = int((params.request_state or "0").split()[-1])
            if number < len(self.rounds):
                state = self.state.format(number + 1)
                return types.InputRequiredResult(input_requests=self.rounds[number], request_state=state)
            text = json.dumps({key: [one.action, one.content] for key, one in params.input_responses.items()})
        return types.CallToolResult(content=[types.TextContent(text=text)])


@pytest.fixture
async def airline():
    made = Airline()
    app = Server("airline", on_list_tools=made.list, on_call_tool=made.call).streamable_http_app()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        made.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=0))
        serving = asyncio.create_task(server._serve([listener]))  # `serve` would take over the signals.
        await until(lambda: server.started)
        yield made
        server.should_exit = True
        await serving


def play(request):
    return echo(request) if request.results else call(request.last.text)


@pytest.fixture
def clerk(start, airline):
    async def begin(address="inline", mode=None, **options):
        agent = Agent("clerk", tools=[MCPServer(url=airline.url, **options)])
        return await start(agent, play=play, address=address, mode=mode)

    return begin


async def test_progress_becomes_events_that_no_model_sees(clerk, airline, emulator):
    told = []
    async for event in (await clerk()).conversation().stream("search"):
        told += [event.text] if event.type == "progress" else []
        if len(told) == 2:
            airline.seen_progress.set()
    assert told == ["1 of 2", "Nearly there"] and "Nearly" not in everything(emulator.requests[-1])


@pytest.mark.parametrize("address", ["inline", None])
async def test_a_question_is_a_pending_call_that_outlives_a_restart(clerk, airline, address):
    airline.rounds = [{"seat": form("Which seat?")}]
    chat = (await clerk(address, approval=True)).conversation("c")
    (approval,) = (await chat.send("book")).approvals
    (pending,) = (await chat.decide(approval.id, approve=True)).pending
    assert (pending.tool, pending.message, pending.resolver) == ("book", "Which seat?", "staff")
    assert pending.result_schema["properties"] == {"seat": {"type": "string"}}
    chat = (await clerk(approval=True)).conversation("c")
    with pytest.raises(InvalidInput, match="seat"):
        await chat.resolve(pending.id, {"seat": 12})
    assert (await chat.resolve(pending.id, {"seat": "12A"})).text == '{"seat": ["accept", {"seat": "12A"}]}'
    first, second = (params for params, *_ in airline.calls)
    assert (second.request_state, second.meta["callboard/key"]) == ("round 1", first.meta["callboard/key"])


async def test_questions_come_one_at_a_time_and_can_be_declined_or_expire(clerk, airline, mode):
    airline.rounds = [{"out": form("Out?")}, {"meal": form("Meal?"), "back": form("Back?")}]
    chat = (await clerk(mode=mode, expires=0.5)).conversation()
    reply = await chat.resolve((await chat.send("book")).pending[0].id, {"seat": "1A"})
    reply = await chat.resolve(reply.pending[0].id, error="Not hungry")
    assert (reply.pending[0].message, len(airline.calls)) == ("Back?", 2)
    await until(lambda: len(airline.calls) == 3)
    assert json.loads((await chat.wait()).text) == {"meal": ["decline", None], "back": ["cancel", None]}


async def test_a_workflow_waits_for_the_answer_and_a_cancel_ends_the_question(start, airline):
    @workflow(tools=[MCPServer(url=airline.url)])
    async def trip(ctx, text: str):
        return await ctx.call("book")

    airline.rounds, runtime = [{"seat": form("Which seat?")}], await start(trip)
    assert (
        "12A"
        in (
            await runtime.resolve((await runtime.conversation().send("go")).pending[0].id, {"seat": "12A"})
        ).text
    )
    await (chat := runtime.conversation()).send("go")
    await chat.cancel()
    assert (await runtime.pending(), len(airline.calls)) == ([], 3)


async def test_a_replay_gives_the_final_result_and_calls_nothing(clerk, airline, emulator, store):
    airline.rounds, chat = [{"seat": form("Which seat?")}], (await clerk()).conversation()
    await chat.resolve((await chat.send("book")).pending[0].id, {"seat": "12A"})
    team = Team(Agent("clerk", tools=[MCPServer(url=airline.url)]), model=emulator.model())
    report = await asyncio.to_thread(replay, team, store=store)
    assert (len(report.conversations), len(report.changed), len(airline.calls)) == (1, 0, 2)


@pytest.mark.parametrize(
    ("requests", "state", "why"),
    [
        ({"roots": types.ListRootsRequest()}, "{}", "other than a form"),
        ({str(n): form("More?") for n in range(11)}, "{}", "more than 10 questions"),
        ({"seat": form("x" * 300_000)}, "{}", "characters"),
        ({"seat": form("Seat?")}, "token-of-ann {}", "holds a secret"),
    ],
)
async def test_a_request_that_is_not_put_to_anyone(clerk, airline, requests, state, why):
    airline.rounds, airline.state = [requests], state
    runtime = await clerk(headers=lambda ctx: {"Authorization": "Bearer token-of-ann"})
    assert why in (await runtime.conversation().send("book")).text


# Headers


async def token_of(ctx: Context):
    return {"Authorization": f"Bearer token-of-{ctx.owner}"}


async def test_each_customers_headers_have_their_own_connection_and_are_never_stored(
    clerk, airline, store, caplog, monkeypatch
):
    opened, opening = [], MCPConnection.__init__
    monkeypatch.setattr(
        MCPConnection, "__init__", lambda self, *given: opened.append(self) or opening(self, *given)
    )
    monkeypatch.setattr(pool, "IDLE_CALLERS", 2)
    caplog.set_level(logging.DEBUG, "callboard")
    runtime, counts = await clerk(headers=token_of), []
    customers = [("ann", "acme"), ("ann", "acme"), ("ann", "globex"), ("bob", "acme"), ("ann", "acme")]
    for owner, tenant in customers:
        assert (
            await runtime.conversation(owner=owner, tenant=tenant).send("whoami")
        ).text == "You are [hidden]"
        counts.append(len(opened))
    assert [token for _, token, _ in airline.calls] == [f"Bearer token-of-{owner}" for owner, _ in customers]
    assert counts == [1, 1, 2, 3, 4]
    await until(lambda: [one.task.done() for one in opened] == [True, True, False, False])
    assert "token-of" not in caplog.text
    assert not any(b"token-of" in file.read_bytes() for file in store.parent.glob("store.db*"))


@pytest.mark.slow
async def test_on_ray_customers_who_call_at_once_each_send_their_own(clerk, airline):
    runtime = await clerk(None, headers=lambda ctx: {"Authorization": f"Bearer {ctx.tenant}"})
    tenants = [f"t{n}" for n in range(6)]
    replies = await asyncio.gather(*(runtime.conversation(tenant=one).send("whoami") for one in tenants))
    assert [one.text for one in replies] == ["You are [hidden]"] * 6
    assert sorted(token for _, token, _ in airline.calls) == [f"Bearer {one}" for one in tenants]


async def test_tenants_share_no_connection_even_without_headers(clerk, airline):
    runtime = await clerk()
    for tenant in ("acme", "globex"):
        await runtime.conversation(tenant=tenant).send("whoami")
    assert len({port for *_, port in airline.calls}) == 2


@pytest.mark.parametrize(
    ("headers", "problem"),
    [
        (lambda ctx: {}["hunter2-hunter2"], "raised KeyError"),
        (lambda ctx: None, "must give a dict"),
        (lambda ctx: {"Authorization": "hunter2\r\nX: y"}, "printable ASCII"),
    ],
)
async def test_a_function_that_fails_sends_nothing_and_quotes_nothing(
    clerk, airline, caplog, headers, problem
):
    with pytest.raises(TurnFailed, match=problem) as failure:
        await (await clerk(headers=headers)).conversation().send("whoami")
    assert "hunter2" not in f"{failure.value} {caplog.text}" and not airline.calls


def test_headers_are_a_function_for_a_url():
    with pytest.raises(TeamError, match="header_env") as refusal:
        MCPServer(url="http://localhost:1/mcp", headers={"Authorization": "hunter2"})
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(TeamError, match="either a command"):
        MCPServer(["server"], headers=token_of)
