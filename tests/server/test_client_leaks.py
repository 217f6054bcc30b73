"""A client's words reach no model round the guardrails, and no exception's words reach a client."""

import pytest
from server_kit import CLIENT, STAFF, with_tokens
from test_agui import THREAD

from callboard import Agent, NotFound, Worker, tool, workflow
from callboard.testing import assign, call

SECRET = "db.internal:5432"


def broken(*_):
    raise NotFound(SECRET)


def look():
    broken()


@tool(approval=broken, approver="user")
def ask():
    return "asked"


@workflow
async def flow(ctx, message):
    broken()


def instructions(ctx):
    broken()


TEAMS = {
    "tool": [Agent("bot", tools=[look])],
    "approval": [Agent("bot", tools=[ask])],
    "instructions": [Agent("bot", instructions=instructions)],
    "workflow": [flow],
    "worker": [Agent("bot", workers=[Worker("flow", retries=1)]), flow],
}


def play(request):
    if request.results:
        return "Sorry."
    return next((call(name) for name in ("look", "ask") if name in request.tools), assign("flow", "Go"))


@pytest.mark.parametrize("show_tools", [False, True])
@pytest.mark.parametrize("source", TEAMS)
async def test_no_protocol_shows_a_client_an_exception(serve, source, show_tools):
    served = await serve(*TEAMS[source], play=play, access=with_tokens(show_tools=show_tools))
    chat, messages = await served.new_chat(CLIENT), [{"id": "m", "role": "user", "content": "hi"}]
    answers = [await served.post("/ag-ui", CLIENT, threadId=THREAD, runId="r", messages=messages)]
    for stream in (False, True):
        answers += [
            await served.post(f"{chat}/messages", CLIENT, text="hi", stream=stream),
            await served.post("/v1/responses", CLIENT, model="desk", input="hi", stream=stream),
            await served.post("/v1/chat/completions", CLIENT, model="desk", messages=messages, stream=stream),
        ]
    answers += [await served.get(f"{chat}{part}", CLIENT) for part in ("", "/events", "/transcript")]
    assert [answer.text for answer in answers if SECRET in answer.text] == []
    assert SECRET in (await served.get(f"{chat}/events", STAFF)).text or source == "approval"


async def test_a_clients_instructions_context_and_state_reach_no_model(serve, emulator):
    served = await serve(Agent("bot"), play=lambda _: "ok", access=with_tokens())
    messages = [{"id": role, "role": role, "content": SECRET} for role in ("system", "developer")]
    messages += [{"id": "t", "role": "tool", "toolCallId": "c", "content": SECRET}]
    messages += [{"id": "m", "role": "user", "content": "hi", "name": SECRET}]
    more = {"state": {"a": SECRET}, "context": [{"description": SECRET, "value": SECRET}]}
    await served.post("/ag-ui", CLIENT, threadId=THREAD, runId="r", messages=messages, **more)
    await served.post("/v1/responses", CLIENT, model="desk", input=messages, instructions=SECRET)
    await served.post("/v1/chat/completions", CLIENT, model="desk", messages=messages)
    assert [SECRET in str(request.body) for request in emulator.requests] == [False] * 3
