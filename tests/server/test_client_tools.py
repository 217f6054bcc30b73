"""Tools that a client declares and runs, with the official `openai` and AG-UI clients."""

import openai
import pytest
from helpers import outline
from openai_kit import SECRET, transcripts, user
from server_kit import CLIENT, OTHER_CLIENT, STAFF, with_tokens
from test_agui import official_client, said

from callboard import Agent, tool
from callboard.testing import call

SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}
NAVIGATE = {"name": "navigate", "description": "Opens a page.", "parameters": SCHEMA}
WHOLE_TURN = [
    ("user", "go"),
    ("assistant", "Opening."),
    *[("call", "navigate")] * 2,
    ("result", "cart"),
    ("result", "help"),
]


@tool(deferred=True)
def ship():
    return "P7"


@pytest.fixture
async def served(serve, planner):
    planner.plans = {
        "go": ["Opening.", call("navigate", to="cart"), call("navigate", to="help")],
        "quiet": call("navigate", to="cart"),
        "ship": call("ship"),
    }
    return await serve(Agent("bot", tools=[ship], client_tools=True), access=with_tokens(), play=planner)


async def complete(client, messages, stream=False, **options):
    options = {"model": "desk", "messages": messages, "user": SECRET, **options}
    options.setdefault("tools", [{"type": "function", "function": NAVIGATE}])
    if not stream:
        return (await client.chat.completions.create(**options)).choices[0]
    async with client.chat.completions.stream(**options) as events:
        return (await events.get_final_completion()).choices[0]


def results(choice, *texts):
    calls = choice.message.tool_calls
    given = [
        {"role": "tool", "tool_call_id": one.id, "content": text}
        for one, text in zip(calls, texts, strict=False)
    ]
    return [choice.message.to_dict(), *given]


@pytest.mark.parametrize("stream", [False, True])
async def test_chat_completions(served, emulator, stream):
    client = served.openai(CLIENT)
    first = await complete(client, messages := [user("go")], stream)
    assert (first.finish_reason, first.message.content) == ("tool_calls", "Opening.")
    assert [one.function.arguments for one in first.message.tool_calls] == ['{"to":"cart"}', '{"to":"help"}']
    part = await complete(client, messages + results(first, "cart"), stream)
    assert [one.id for one in part.message.tool_calls] == [first.message.tool_calls[1].id]
    for _ in range(2):
        second = await complete(client, messages + results(first, "cart", "help"), stream)
        assert (second.finish_reason, second.message.content) == ("stop", "cart | help")
    assert outline(emulator.requests[-1]) == WHOLE_TURN and len(emulator.requests) == 2
    with pytest.raises(openai.ConflictError):
        await complete(client.with_options(max_retries=0), messages + results(first, "cart", "other"), stream)
    messages += [*results(first, "cart", "help"), second.message.to_dict(), user("thanks")]
    assert (await complete(client, messages, stream)).message.content == "re thanks"
    assert await transcripts(served.runtime) == [["go", "thanks"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
async def test_responses(served, emulator, stream, by_id):
    async def create(items):
        nonlocal history, last
        history += items
        options = {"model": "desk", "tools": [{"type": "function", **NAVIGATE}], "user": SECRET}
        options |= {"input": items, "previous_response_id": last} if by_id else {"input": history}
        if stream:
            async with served.openai(CLIENT).responses.stream(**options) as events:
                response = await events.get_final_response()
        else:
            response = await served.openai(CLIENT).responses.create(**options)
        history, last = history + [item.to_dict() for item in response.output], response.id
        return response

    def outputs(response, *texts):
        calls = [item for item in response.output if item.type == "function_call"]
        return [
            {"type": "function_call_output", "call_id": one.call_id, "output": text}
            for one, text in zip(calls, texts, strict=True)
        ]

    history, last = [], None
    first = await create([user("go")])
    second = await create(outputs(first, "cart", "help"))
    assert (first.output_text, second.output_text) == ("Opening.", "cart | help") and first.id != second.id
    assert outline(emulator.requests[-1]) == WHOLE_TURN
    third = await create([user("quiet")])
    assert [item.type for item in third.output] == ["function_call"]
    assert (await create(outputs(third, "cart"))).output_text == "cart"
    assert await transcripts(served.runtime) == [["go", "quiet"]]


@pytest.mark.parametrize("first", ["go", "quiet"])
async def test_a_new_message_does_not_wait_behind_calls_that_got_no_result(served, emulator, first):
    client = served.openai(CLIENT)
    await complete(client, [user("hi")])
    messages = [user("hi"), {"role": "assistant", "content": "re hi"}, user(first)]
    asked = await complete(client, messages)
    given = results(asked, *["cart"] * (first == "go"))
    answer = await complete(client, [*messages, *given, user("never mind")])
    assert answer.message.content == "re never mind"
    assert "got no result" in emulator.requests[-1].texts("result")[-1]
    assert len(await served.runtime.conversations()) == 1 and not await served.runtime.pending()


async def test_a_client_answers_neither_anothers_call_nor_one_for_staff(served):
    first = await complete(served.openai(CLIENT), [user("quiet")])
    await complete(served.openai(CLIENT), [user("ship")])
    own, staffs = await served.runtime.pending()
    for token, id in ((OTHER_CLIENT, own.id), (CLIENT, staffs.id), (CLIENT, "pending_0")):
        forged = [
            user("quiet"),
            first.message.to_dict(),
            {"role": "tool", "tool_call_id": id, "content": "x"},
        ]
        with pytest.raises(openai.BadRequestError, match="does not know"):
            await complete(served.openai(token), forged)
    assert await served.runtime.pending() == [own, staffs]


async def test_tools_are_checked_and_can_be_turned_off(served, emulator):
    bad = [{"type": "function", "function": {"name": "no spaces"}}]
    with pytest.raises(openai.BadRequestError, match="client tool"):
        await complete(served.openai(CLIENT), [user("hi")], tools=bad)
    await complete(served.openai(CLIENT), [user("hi")], tool_choice="none")
    assert emulator.requests[-1].tools == ("ship",)


async def test_where_no_agent_takes_them_they_are_not_read(serve):
    assert (await complete((await serve()).openai(), [user("hi")], tools=[5])).finish_reason == "stop"


async def test_the_own_api(served):
    chat = await served.new_chat(CLIENT)
    (pending,) = (
        await served.post(f"{chat}/messages", CLIENT, text="quiet", client_tools=[NAVIGATE])
    ).json()["pending"]
    assert (await served.post(f"{chat}/pending/{pending['id']}", CLIENT, result="cart")).json()[
        "text"
    ] == "cart"


@pytest.mark.parametrize("token", [CLIENT, STAFF])
async def test_ag_ui(served, emulator, token):
    async with official_client(served, token) as run:
        events, messages = await run(say="go", tools=[NAVIGATE])
        calls = [made for message in messages for made in message.get("toolCalls", ())]
        assert events[-1]["outcome"]["pendingToolCallIds"] == [made["id"] for made in calls]
        assert [made["function"]["arguments"] for made in calls] == ['{"to":"cart"}', '{"to":"help"}']
        await run(results={calls[0]["id"]: "cart", calls[1]["id"]: "help"}, tools=[NAVIGATE])
        assert outline(emulator.requests[-1]) == WHOLE_TURN
        await run(say="quiet", tools=[NAVIGATE])
        _, messages = await run(say="never mind", tools=[NAVIGATE])
    assert [text for name, text in said(messages) if not text.startswith("Error")] == [
        *("go", "Opening.", "cart", "help", "cart | help"),
        *("quiet", "never mind", "re never mind"),
    ]
