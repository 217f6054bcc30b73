import json
from itertools import pairwise

import pytest
from dialogue_kit import Crew
from files_kit import results
from pydantic import BaseModel, Field

from callboard import Agent, Model, Team, TeamError, tool, workflow
from callboard.testing import call, faults
from callboard.toolkits.tool_search import ToolIndex

VENDORS = {
    "openai": {"vendor": "openai"},
    "openai chain": {"vendor": "openai", "state": "chain"},
    "openai conversation": {"vendor": "openai", "state": "conversation"},
    "anthropic": {"vendor": "anthropic", "api": "messages"},
}


def many(count, **terms):
    def look_up(key: str) -> str:
        return key

    return [
        tool(look_up, name=f"get_thing{number}", description=f"Group{number // 5}.", **terms)
        for number in range(count)
    ]


@tool(on_demand=True)
def refund_order(order: str) -> str:
    """Pay a customer back."""
    return f"refunded {order}"


def search(query):
    return call("search_tools", query=query)


async def finds_and_calls(start, emulator, mode):
    crew = Crew(bot=[search("paying customers"), call("refund_order", order="7"), "ok"])
    crew.add("bot", search("group3"), search("refund"), call("refund_order", order="8"), "ok")
    bot = Agent("bot", tools=[*many(999, on_demand=True), refund_order])
    for _ in range(2):
        await (await start(bot, play=crew, mode=mode)).conversation("job").send("hello")
    first, second, *_, last = emulator.requests
    assert first.size < 3_000 and first.tools == ("search_tools",)
    assert second.tools == ("search_tools", "refund_order")
    assert last.tools == (*second.tools, *(f"get_thing{number}" for number in range(15, 20)))
    assert results(last)[1::3] == ["refunded 7", "refunded 8"] and not emulator.refusals


@pytest.mark.slow
async def test_a_tool_is_sent_once_found_and_stays_through_a_restart(start, emulator, mode):
    await finds_and_calls(start, emulator, mode)


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.slow
async def test_a_vendor_that_can_loads_a_tool_without_changing_the_prompts_start(start, emulator, vendor):
    await finds_and_calls(start, emulator, VENDORS[vendor])
    ahead = [
        [one for one in request.body["tools"] if not one.get("defer_loading")]
        for request in emulator.requests
    ]
    assert all(tools == ahead[0] for tools in ahead)
    assert all(b.seen[: len(a.seen)] == a.seen for a, b in pairwise(emulator.requests))


@pytest.mark.parametrize("vendor", ["openai", "anthropic"])
async def test_a_model_that_refuses_that_gets_plain_tools(start, emulator, vendor):
    def play(request):
        if any(word in json.dumps(request.body) for word in ("additional_tools", "defer_loading")):
            return faults.HttpError(400, "This model does not support additional_tools or defer_loading.")
        return [search("refund"), call("refund_order", order="7"), "ok"][len(results(request))]

    await (
        (await start(Agent("bot", tools=[refund_order]), play=play, mode=VENDORS[vendor]))
        .conversation()
        .send("go")
    )
    assert results(emulator.requests[-1])[-1] == "refunded 7"


@pytest.mark.parametrize("options", [{}, VENDORS["openai"], VENDORS["anthropic"]])
async def test_what_was_found_outlives_a_summary(start, emulator, options):
    def play(request):
        if not request.tools:
            return "A summary."
        if request.last.text == "refund":
            return call("refund_order", order="7")
        return search("refund") if len(emulator.requests) == 1 else "word " * 400

    runtime = await start(
        Agent("bot", tools=[refund_order]), play=play, mode={**options, "context_window": 3_000}
    )
    chat = runtime.conversation()
    for text in (*["more " * 200] * 8, "refund"):
        await chat.send(text)
    last = emulator.requests[-1]
    assert "A summary." in last.seen[0].text and last.tools.count("refund_order") == 1
    assert results(last) == ["refunded 7"] and not emulator.refusals


async def test_approvals_and_hooks_see_the_real_tool(start):
    seen = []

    async def hook(ctx, action, proceed):
        seen.append(getattr(action, "tool", None) or getattr(action, "name", None))
        return await proceed()

    bot = Agent("bot", tools=[tool(refund_order, approval=True)], hooks=[hook])
    chat = (
        await start(bot, play=Crew(bot=[search("refund"), call("refund_order", order="7")]))
    ).conversation()
    (approval,) = (await chat.send("go")).approvals
    assert (approval.tool, approval.arguments) == ("refund_order", {"order": "7"})
    assert (await chat.decide(approval.id, approve=True)).text == "refunded 7" and "refund_order" in seen


async def test_finds_never_pass_the_limit_of_chat_completions(start, emulator):
    crew = Crew(bot=[[search(f"group{number}") for number in range(30)], search("group0"), call("nothing")])
    runtime = await start(Agent("bot", tools=many(200, on_demand=True)), play=crew, mode={"api": "chat"})
    assert "get_thing199" not in (await runtime.conversation().send("go")).text
    tools = emulator.requests[-1].tools
    assert len(tools) == 128 and {"get_thing0", "get_thing149"} <= set(tools) and not emulator.refusals


async def test_a_workflow_needs_no_search(start):
    @workflow(tools=[refund_order])
    async def flow(ctx, message):
        return await ctx.call(refund_order, order=message)

    assert (await (await start(flow)).conversation().send("7")).text == "refunded 7"


def test_too_many_tools_are_said_when_the_team_is_declared(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    bot = Agent("bot", tools=many(129))
    for model in (Model("gpt", api="chat"), Model("gpt", fallback=Model("gpt", api="chat"))):
        with pytest.raises(TeamError, match=r"129 tools.*128.*on_demand=True"):
            Team(bot, model=model)
    with pytest.warns(UserWarning, match="129 tools"):
        Team(bot, model=Model("local", api="chat", base_url="http://127.0.0.1:1/v1"))


class Address(BaseModel):
    postcode: str = Field(description="Where the parcel goes.")


def ship(to: Address): ...
def listOpenPRs(): ...
def invoice():
    """請求書を発行する"""


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("refunding my orders", "refund_order"),
        ("parcels", "ship"),
        ("postcode", "ship"),
        ("open", "listOpenPRs"),
        ("請求書", "invoice"),
        ("get_thing17", "get_thing17"),
        ('"ship" AND (NEAR* -x: \ud800', "ship"),
    ],
)
def test_ranking(query, name):
    index = ToolIndex([*many(50), refund_order, tool(ship), tool(listOpenPRs), tool(invoice)])
    assert index.search(query)[0] == name
    assert index.search("") == index.search("unheard") == [] and len(index.search("get")) == 5
