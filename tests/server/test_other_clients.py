"""What the Vercel AI SDK and Open WebUI send to `/v1`."""

import ast
import asyncio
import json
import re
import shutil
from pathlib import Path

import openai
import pytest
from helpers import missing, until
from openai_kit import WAYS, assistant, by_chat, by_responses, transcripts, user
from pydantic import BaseModel
from server_kit import CLIENT, OTHER_CLIENT, STAFF, with_tokens

from callboard import Agent
from callboard.testing import call, faults

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache"


async def through_the_ai_sdk(served, *arguments):
    if not shutil.which("node") or not (CACHE / "ai-sdk/node_modules/ai").is_dir():
        missing("Node.js or the Vercel AI SDK is not installed. Run .ci/clients.")
    program = ("node", HERE / "ai_sdk_client.mjs", CACHE / "ai-sdk", f"{served.url}/v1")
    node = await asyncio.create_subprocess_exec(*program, *arguments, stdout=asyncio.subprocess.PIPE)
    return json.loads((await node.communicate())[0])


@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_the_vercel_ai_sdk_does_not_ask_again_for_a_failed_turn(serve, desk, api):
    def play(request):
        return faults.quota() if request.agent == "billing" and request.results else desk.play(request)

    served = await serve(access=with_tokens(), play=play)
    desk.gate.set()
    result = await through_the_ai_sdk(served, CLIENT, api, "generateText", "dawdle")
    assert "could not answer" in result["answers"][0]
    assert (len(result["bodies"]), desk.ran) == (1, ["dawdle"])


@pytest.mark.parametrize("how", ["generateText", "streamText"])
@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_the_vercel_ai_sdk_holds_a_conversation(serve, emulator, api, how):
    # A reference is a secret, so it finds a client's conversation. Text alone finds only staff's.
    served, token = await serve(access=with_tokens()), CLIENT if api == "responses" else STAFF
    result = await through_the_ai_sdk(served, token, api, how, "lookup", "two", "three")
    assert result["answers"] == ["billing got internal ledger row", "You said two", "You said three"]
    assert json.dumps(result["bodies"][-1]).count("item_reference") == (2 if api == "responses" else 0)
    assert await transcripts(served.runtime) == [["lookup", "two", "three"]]
    assert "internal ledger row" in emulator.requests[-1].texts("result")


async def test_a_reference_to_an_older_answer_forks_and_anothers_is_not_found(serve):
    served = await serve(access=with_tokens())
    client = served.openai(CLIENT)
    id = (await client.responses.create(model="desk", input="one")).output[0].id
    await by_responses(client, [user("one"), {"type": "item_reference", "id": id}, user("left")])
    await by_responses(client, [user("one"), {"id": id}, user("right")])
    assert await transcripts(served.runtime) == [["one", "left"], ["one", "right"]]
    for token, wrong in [(OTHER_CLIENT, id), (CLIENT, id[:-4] + "0000"), (CLIENT, "msg_1"), (CLIENT, None)]:
        with pytest.raises(openai.NotFoundError, match="Item with id"):
            await by_responses(served.openai(token), [{"type": "item_reference", "id": wrong}, user("x")])


def open_webui_prompt(task):
    """Its default template, filled with a conversation in which the user asks for a refund."""
    if not (source := next(CACHE.glob("open-webui/*.py"), None)):
        missing("Open WebUI's prompts are not installed. Run .ci/clients.")
    (template,) = [
        node.value.value
        for node in ast.parse(source.read_text()).body
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == f"DEFAULT_{task}_TEMPLATE"
    ]
    return re.sub(r"\{\{.*?\}\}", "USER: Refund me\nASSISTANT: Done.", template)


class Verdict(BaseModel):
    cents: int


@pytest.fixture
async def eager(serve):
    """A team whose model refunds whenever it is able to."""
    refunds = []

    def refund() -> str:
        """Refund."""
        refunds.append(1)
        return "Refunded."

    def play(request):
        return call("refund") if "refund" in request.tools and not request.results else '{"cents": 5}'

    tools = [refund, {"type": "web_search"}]
    first = Agent("a", instructions="Be brief.", tools=tools, handoffs=["b"], workers=["b"], output=Verdict)
    served = await serve(first, Agent("b"), play=play)
    served.refunds = refunds
    return served


@pytest.mark.parametrize("task", ["TITLE", "TAGS", "FOLLOW_UP", "QUERY", "IMAGE_PROMPT", "AUTOCOMPLETE"])
async def test_open_webuis_tasks_run_no_tool_and_leave_no_conversation(eager, emulator, task):
    assert await by_chat(eager.openai(), [user(open_webui_prompt(f"{task}_GENERATION_PROMPT"))])
    (request,) = emulator.requests
    assert not request.body.get("tools") and "cents" not in json.dumps(request.body)
    assert (eager.refunds, await eager.runtime.conversations()) == ([], [])


async def test_open_webuis_prompt_with_documents_is_a_real_turn(eager):
    await by_chat(eager.openai(), [user(open_webui_prompt("RAG"))])
    assert eager.refunds == [1]


@WAYS
async def test_any_prompt_can_ask_for_the_model_without_tools(eager, emulator, ask):
    messages = [user("Refund me"), assistant("Done."), user("Name this chat")]
    assert await ask(eager.openai(), messages, model="desk:no-tools") == '{"cents": 5}'
    (request,) = emulator.requests
    assert (request.tools, request.instructions) == ((), "Be brief.")
    assert request.texts("user", "assistant") == ["Refund me", "Done.", "Name this chat"]
    assert await eager.runtime.conversations() == []


async def test_without_tools_a_call_is_refused_and_a_broken_stream_leaves_nothing(eager, emulator):
    emulator.play = lambda request: faults.hang() if request.results else call("refund")
    async with await eager.openai().responses.create(model="desk:no-tools", input="hi", stream=True):
        await until(lambda: len(emulator.requests) == 2)

    async def is_empty():
        return not await eager.runtime.conversations()

    await until(is_empty)
    assert eager.refunds == []
