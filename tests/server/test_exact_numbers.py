"""A number in a request's body arrives with all its digits."""

import json
from decimal import Decimal

import pytest
from pydantic import BaseModel
from server_kit import events_in
from test_agui import THREAD

from callboard import Agent, Context, tool
from callboard.testing import Call, call

NUMBERS = pytest.mark.parametrize("number", ["1.234567890123456789", "123456789012345678901", "10.50"])
CHAT = "/api/conversations/c"


class Payment(BaseModel):
    amount: Decimal


@tool(deferred=True, result=Payment)
def quote() -> str:
    return "Q-1"


@tool(approval=True)
def refund(amount: Decimal) -> str:
    return f"refunded {amount}"


def balance(ctx: Context) -> str:
    return f"balance {ctx.data['amount']}"


@pytest.fixture
async def served(serve, planner):
    planner.plans = {name: call(name) for name in ("quote", "balance", "measure")}
    planner.plans["refund"] = Call("refund", '{"amount": 0.10000000000000000001}')
    return await serve(Agent("bot", tools=[quote, refund, balance], client_tools=True), play=planner)


async def post(served, path, number, **body):
    """With `number` in place of the text "NUMBER"."""
    content = json.dumps(body).replace('"NUMBER"', number)
    response = await served.http.post(path, content=content, headers={"content-type": "application/json"})
    assert response.status_code == 200, response.text
    return response


@NUMBERS
async def test_in_a_webhooks_result(served, number):
    await served.post(f"{CHAT}/messages", text="quote")
    reply = await post(served, "/api/resolve", number, id="Q-1", result={"amount": "NUMBER"})
    assert number in reply.json()["text"]


@NUMBERS
async def test_in_the_result_of_a_clients_tool(served, number):
    waiting = await served.post(f"{CHAT}/messages", text="measure", client_tools=[{"name": "measure"}])
    reply = await post(
        served, f"{CHAT}/pending/{waiting.json()['pending'][0]['id']}", number, result="NUMBER"
    )
    assert reply.json()["text"] == number


@NUMBERS
async def test_in_edited_arguments(served, number):
    (approval,) = (await served.post(f"{CHAT}/messages", text="refund")).json()["approvals"]
    path = f"{CHAT}/approvals/{approval['id']}"
    reply = await post(served, path, number, approve=True, arguments={"amount": "NUMBER"})
    assert reply.json()["text"].endswith(f"refunded {number}")


@NUMBERS
@pytest.mark.slow
async def test_in_data_and_its_export(served, number):
    reply = await post(served, f"{CHAT}/messages", number, text="balance", data={"amount": "NUMBER"})
    assert reply.json()["text"] == f"balance {number}"
    exported = json.loads((await served.get(f"{CHAT}/export")).text, parse_float=Decimal)
    assert str(exported["data"]["amount"]) == number


@NUMBERS
async def test_in_an_answer_to_an_interrupt(served, emulator, number):
    run = {"threadId": THREAD, "runId": "r", "messages": [{"id": "m", "role": "user", "content": "refund"}]}
    (interrupt,) = events_in(await served.post("/ag-ui", **run))[-1]["outcome"]["interrupts"]
    assert "0.10000000000000000001" in json.dumps(interrupt["metadata"])
    payload = {"approved": True, "editedArgs": {"amount": "NUMBER"}}
    answer = {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}
    await post(served, "/ag-ui", number, resume=[answer], **run)
    assert emulator.requests[-1].last.text.endswith(f"refunded {number}")
