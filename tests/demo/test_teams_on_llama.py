"""Teams against a server that we did not write. These assert what happened, never the model's wording."""

from dataclasses import replace

import pytest
from helpers import collect, slow
from pydantic import BaseModel

from callboard import Agent, Runtime, Team
from callboard.demo import llama, local_model
from callboard.models.client import ModelClient
from callboard.models.probes import ModelProbe

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TRIAGE = (
    "You route customers. Never answer yourself; always call exactly one tool. "
    "Questions about invoices or payments go to billing."
)
BILLING = "You answer billing questions. Use get_invoice to look up an invoice, then answer in one sentence."


def get_invoice(invoice_id: str) -> str:
    """Look up an invoice by its number."""
    return f"Invoice {invoice_id}: 49 EUR, paid on 3 March."


class Invoice(BaseModel):
    euros: int


@pytest.fixture(params=["chat", *slow("responses", "messages")])
def model(request, running_model):
    limit = "max_output_tokens" if request.param == "responses" else "max_tokens"
    return replace(running_model, api=request.param, settings={"temperature": 0, limit: 200})


@pytest.fixture(scope="module")
def small_window(running_model):
    """A second server, since filling the usual window takes minutes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llama, "CONTEXT_TOKENS", 768)
        with local_model() as model:
            yield model


async def test_a_handoff_a_tool_and_a_follow_up(model, store):
    team = Team(
        Agent("triage", instructions=TRIAGE, handoffs=["billing"]),
        Agent("billing", instructions=BILLING, description="Invoices and payments.", tools=[get_invoice]),
        model=replace(model, state="chain") if model.api == "responses" else model,  # It keeps no history.
    )
    async with Runtime(team, address="inline", store=store) as runtime:
        chat = runtime.conversation()
        first = await collect(chat.stream("Has invoice 1041 been paid?"))
        second = await chat.send("And invoice 2210?")
        calls = [
            (event.agent, event.arguments)
            for event in await collect(chat.events())
            if event.type == "tool_call"
        ]
    assert [(event.agent, event.target) for event in first if event.type == "handoff"] == [
        ("triage", "billing")
    ]
    assert calls == [("billing", {"invoice_id": "1041"}), ("billing", {"invoice_id": "2210"})]
    assert "".join(event.delta for event in first if event.type == "text").endswith(first[-1].reply.text)
    assert (second.agent, second.status) == ("billing", "done")
    assert second.usage.input_tokens > 0


async def test_a_typed_answer_after_a_tool(model, store):
    agent = Agent("billing", instructions=BILLING, tools=[get_invoice], output=Invoice)
    async with Runtime(Team(agent, model=model), address="inline", store=store) as runtime:
        events = await collect(runtime.conversation().stream("How many euros was invoice 1041?"))
    assert [event.outcome for event in events if event.type == "tool_result"][:1] == ["ok"]
    assert events[-1].reply.output == Invoice(euros=49)


async def test_an_overflow_is_recognised_and_the_result_clipped(model, small_window, store):
    def get_invoice(invoice_id: str) -> str:
        """Look up an invoice by its number."""
        return f"Invoice {invoice_id}: 49 EUR, paid on 3 March.\n" + "Ref 7.\n" * 300

    model = replace(model, base_url=small_window.base_url, context_window=None)
    team = Team(Agent("billing", instructions=BILLING, tools=[get_invoice]), model=model)
    async with Runtime(team, address="inline", store=store) as runtime:
        events = await collect(runtime.conversation().stream("Has invoice 1041 been paid?"))
    assert "clipped" in [event.outcome for event in events if event.type == "warning"]
    assert events[-1].reply.status == "done" and events[-1].reply.text


async def test_the_live_check(model):
    client = ModelClient()
    findings = [one async for one in ModelProbe(client, model).findings({"billing": []}, typed=False)]
    await client.close()
    assert [one.check for one in findings if one.problem] == ["accepts an image"], findings
