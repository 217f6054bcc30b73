"""The team as an MCP server, called with the official client."""

import asyncio
import sys
import uuid
from contextlib import asynccontextmanager

import httpx2
import pytest
from dialogue_kit import Crew
from helpers import until
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from pydantic import BaseModel
from server_kit import CLIENT, OTHER_CLIENT, bearer, serving, with_tokens

from callboard import Agent, Context, Runtime
from callboard.testing import call

ACCESS = with_tokens(client_rate=60_000)
ERAS = pytest.mark.parametrize("era", ["auto", "legacy"])


@asynccontextmanager
async def connected(served, token=CLIENT, era="auto", **options):
    async with (
        httpx2.AsyncClient(headers=bearer(token), trust_env=False, verify=False, timeout=60) as http,
        Client(streamable_http_client(f"{served.url}/mcp", http_client=http), mode=era, **options) as client,
    ):
        yield client


async def ask(client, message, on_progress=None, **arguments):
    return await client.call_tool(
        "ask_desk", {"message": message, **arguments}, progress_callback=on_progress
    )


def answering(*actions):
    async def answer(context, params):
        answer.questions.append(params.message)
        return types.ElicitResult(action=actions[len(answer.questions) - 1], content={})

    answer.questions = []
    return answer


@ERAS
async def test_a_call_is_a_turn_and_its_result_names_the_conversation(serve, emulator, era):
    served, id = await serve(access=ACCESS), str(uuid.uuid4())
    async with connected(served, era=era) as client, connected(served, OTHER_CLIENT, era) as other:
        assert [one.name for one in (await client.list_tools()).tools] == ["ask_desk", "wait_for_reply"]
        first = await ask(client, "hello", id=id)
        conversation, calls = first.structured_content["conversation"], len(emulator.requests)
        assert first.content[0].text == "You said hello" and conversation in first.content[1].text
        assert (await ask(client, "hello", id=id), len(emulator.requests)) == (first, calls)
        await ask(client, "again", conversation=conversation)
        assert (await ask(other, "mine now", conversation=conversation)).is_error
    assert len(await served.runtime.conversation(conversation).transcript()) == 4


@ERAS
@pytest.mark.parametrize("show_tools", [False, True])
async def test_progress_is_what_the_client_may_see(serve, era, show_tools):
    served, told = await serve(access=with_tokens(show_tools=show_tools)), []

    async def on_progress(progress, total, message):
        told.append((progress, message))

    async with connected(served, era=era) as client:
        await ask(client, "lookup", on_progress)
    assert told == [(1, "billing has taken over."), (2, "billing calls look_up.")][: 1 + show_tools]


async def test_a_cancelled_call_cancels_its_own_turn_alone(serve, desk):
    served, era = await serve(access=ACCESS), "legacy"  # Later revisions have no cancel but to hang up.
    async with connected(served, era=era) as one, connected(served, era=era) as two:
        kept = asyncio.create_task(ask(one, "dawdle"))
        await until(lambda: desk.ran)
        dropped = asyncio.create_task(ask(two, "dawdle"))
        await until(lambda: len(desk.ran) == 2)
        dropped.cancel()
        (idle,) = await until(lambda: served.runtime.conversations(status="idle"))
        assert (await served.runtime.conversation(idle.id).wait()).status == "cancelled"
        desk.gate.set()
        assert (await kept).content[0].text == "billing got woke"


async def test_hanging_up_cuts_no_tool_short_and_a_repeat_gets_the_answer(serve, desk):
    served, id = await serve(access=ACCESS), str(uuid.uuid4())
    async with connected(served) as client:
        dropped = asyncio.create_task(ask(client, "dawdle", id=id))
        await until(lambda: desk.ran)
        dropped.cancel()
        await asyncio.sleep(0.5)  # For a cancel to land, should there be one.
        desk.gate.set()
        assert (await ask(client, "dawdle", id=id)).content[0].text == "billing got woke"
    assert desk.ran == ["dawdle"]


@pytest.mark.parametrize("message", ["dawdle", "audit dawdle"])
@pytest.mark.parametrize(("show_tools", "named"), [(True, "dawdle"), (False, "1 of the team's calls")])
async def test_a_cancelled_turn_is_an_error_that_tells_what_may_have_run(
    serve, desk, message, show_tools, named
):
    served = await serve(access=with_tokens(show_tools=show_tools))
    async with connected(served) as client:
        asking = asyncio.create_task(ask(client, message))
        await until(lambda: desk.ran)
        (summary,) = await served.runtime.conversations()
        await served.runtime.conversation(summary.id).cancel()
        result = await asking
    text = result.content[0].text
    assert result.is_error and result.structured_content["text"] == text
    assert "was cancelled" in text and f"The outcome of {named} is unknown" in text
    assert ("dawdle" in text) == show_tools


async def test_a_server_that_stops_cancels_no_turn(start, desk):
    runtime = await start(*desk.agents, play=desk.play, name="desk")

    async def calling(served):
        async with connected(served) as client:
            await ask(client, "dawdle")

    async with serving(runtime, ACCESS) as served:
        called = asyncio.create_task(calling(served))
        await until(lambda: desk.ran)
    await asyncio.gather(called, return_exceptions=True)
    desk.gate.set()
    (summary,) = await runtime.conversations()
    assert (await runtime.conversation(summary.id).wait()).text == "billing got woke"


async def test_a_wait_for_staff_is_never_put_to_the_caller(serve, desk):
    served, user = await serve(access=ACCESS), answering("accept")
    async with connected(served, elicitation_callback=user) as client:
        waiting = (await ask(client, "refund")).structured_content
        place = {name: waiting[name] for name in ("conversation", "turn")}
        (approval,) = await served.runtime.approvals()
        await client.call_tool(
            "wait_for_reply",
            place,
            input_responses={"approval": types.ElicitResult(action="accept")},
            request_state=f'["{place["conversation"]}", "{place["turn"]}", "{approval.id}"]',
        )
        assert (waiting["status"], user.questions, desk.ran) == ("waiting", [], [])
        await served.runtime.conversation(approval.conversation).decide(approval.id, approve=True)
        assert (await client.call_tool("wait_for_reply", place)).content[0].text == "billing got refunded"


async def test_the_users_approval_is_an_elicitation(serve, desk):
    served, user = await serve(access=ACCESS), answering("decline", "cancel", "accept")
    async with connected(served) as client:
        assert (await ask(client, "subscribe")).structured_content["status"] == "waiting"
    async with connected(served, elicitation_callback=user) as client:
        assert (await ask(client, "subscribe")).structured_content["status"] == "done"
        dismissed = (await ask(client, "subscribe")).structured_content
        assert (dismissed["status"], desk.ran) == ("waiting", [])
        await client.call_tool("wait_for_reply", {name: dismissed[name] for name in ("conversation", "turn")})
    assert desk.ran == ["subscribe pro"]
    assert user.questions == ['May I run subscribe with {"plan": "pro"}?'] * 3


async def test_typed_output_failures_and_bad_input(serve):
    class Bill(BaseModel):
        cents: int

    def instructions(ctx: Context):
        if ctx.transcript[-1].text == "break":
            raise RuntimeError("the database at 10.0.0.7")
        return ""

    clerk = Agent("clerk", output=Bill, instructions=instructions)
    async with connected(await serve(clerk, access=ACCESS, play=Crew(clerk=['{"cents": 42}']))) as client:
        assert (await ask(client, "sum")).structured_content["output"] == {"cents": 42}
        failed = await ask(client, "break")
        assert failed.is_error and "10.0.0.7" not in str(failed)
        for tool, arguments, reason in (
            ("ask_desk", {}, "message: Field required"),
            ("ask_desk", {"message": " "}, "empty"),
            ("ask_desk", {"message": "hi", "id": "1"}, "Use a UUID"),
            ("wait_for_reply", {"conversation": "c", "turn": "t"}, "no conversation"),
        ):
            refused = await client.call_tool(tool, arguments)
            assert refused.is_error and reason in refused.content[0].text
        assert (await client.call_tool("ask_desk", {"message": "hi"}, request_state="7")).is_error
        with pytest.raises(MCPError, match="no tool"):
            await client.call_tool("dance", {})


TEAM = """
import asyncio
from callboard import Agent, Context, Model, Team, tool

print("Loading")

@tool(approval=True, approver="user")
def subscribe():
    print("Noise")
    return "subscribed"

async def dawdle(ctx: Context):
    while True:
        ctx.progress("Dawdling")
        await asyncio.sleep(0.05)

team = Team(Agent("desk", tools=[subscribe, dawdle]), model=Model("m", base_url="{url}"))
"""


@pytest.mark.parametrize(("era", "address"), [("auto", ["--address", "inline"]), ("legacy", [])])
@pytest.mark.slow
async def test_over_stdio_with_an_approval_progress_and_a_cancel(emulator, tmp_path, store, era, address):
    (tmp_path / "team.py").write_text(TEAM.format(url=emulator.base_url))
    emulator.play = lambda asked: asked.last.text if asked.results else call(asked.last.text)
    words = [
        "-m",
        "callboard",
        "serve",
        "team.py",
        "--stdio",
        "--show-tools",
        "--store",
        str(store),
        *address,
    ]
    command, heard, noise = StdioServerParameters(command=sys.executable, args=words, cwd=tmp_path), [], []

    async def on_progress(progress, total, message):
        heard.append(message)

    async def on_message(message):
        noise.extend([message] if isinstance(message, Exception) else [])

    options = {"elicitation_callback": answering("accept"), "message_handler": on_message}
    async with Client(command, mode=era, **options) as client:
        first = (await ask(client, "subscribe")).structured_content
        dawdling = asyncio.create_task(ask(client, "dawdle", on_progress, conversation=first["conversation"]))
        await until(lambda: "Dawdling" in heard)
        dawdling.cancel()
        after = await ask(client, "subscribe_not", conversation=first["conversation"])
    assert (first["text"], after.structured_content["status"], noise) == ("subscribed", "done", [])
    async with Runtime.open_store(store=store) as runtime:
        events = (await runtime.conversation(first["conversation"]).export())["events"]
    assert [one["reply"]["status"] for one in events if "reply" in one][-2:] == ["cancelled", "done"]
