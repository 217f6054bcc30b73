"""Teams against a server that we did not write. These assert what happened, never the model's wording."""

from dataclasses import replace

import pytest
from helpers import collect, slow

from callboard import Agent, Runtime, Team

TRIAGE = (
    "You route customers. Never answer yourself; always call exactly one tool. "
    "Questions about invoices or payments go to billing."
)
BILLING = "You answer billing questions. Use get_invoice to look up an invoice, then answer in one sentence."


def get_invoice(invoice_id: str) -> str:
    """Look up an invoice by its number."""
    return f"Invoice {invoice_id}: 49 EUR, paid on 3 March."


@pytest.fixture(params=["chat", *slow("responses", "responses, asked to chain")])
def team(request, running_model):
    model = replace(running_model, settings={"temperature": 0, "max_tokens": 96})
    if request.param != "chat":
        state = "chain" if "chain" in request.param else "local"  # This server keeps no history.
        model = replace(
            model, api="responses", state=state, settings={"temperature": 0, "max_output_tokens": 96}
        )
    return Team(
        Agent("triage", instructions=TRIAGE, handoffs=["billing"]),
        Agent("billing", instructions=BILLING, description="Invoices and payments.", tools=[get_invoice]),
        model=model,
    )


@pytest.mark.timeout(600)
async def test_a_handoff_a_tool_and_a_follow_up(team, store):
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
