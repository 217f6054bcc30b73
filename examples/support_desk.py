"""A support desk on which large refunds wait for a person.

OPENAI_API_KEY=... python examples/support_desk.py
callboard chat examples/support_desk.py
"""

import asyncio
import os

from callboard import Agent, Context, Handoff, Runtime, Team, filters, tool

ORDERS = {"A-17": {"item": "Desk lamp", "cents": 8900, "charges": 2}}
CARD_NUMBER = r"\b(?:\d[ -]?){12,18}\d\b"


def look_up_order(order: str) -> dict[str, object] | str:
    """Give an order's item, its price, and how often it was charged."""
    return ORDERS.get(order, f"There is no order {order}.")


@tool(approval=lambda cents: cents > 2000)
def refund(ctx: Context, order: str, cents: int) -> str:
    """Refund part or all of an order."""
    # A payment service would take ctx.key as its idempotency key.
    ctx.data["refunded_cents"] = ctx.data.get("refunded_cents", 0) + cents
    return f"Refunded {cents} cents on order {order}."


team = Team(
    Agent(
        "triage",
        instructions="Pass questions about orders and money to billing. Answer anything else briefly.",
        handoffs=[Handoff("billing", filter=filters.redact(CARD_NUMBER))],
    ),
    Agent(
        "billing",
        description="Looks up orders and makes refunds.",
        instructions="Look the order up first. Refund a double charge without asking again.",
        tools=[look_up_order, refund],
        handoffs=["triage"],
    ),
    name="support",
    model=os.environ.get("OPENAI_MODEL", "gpt-5.4-mini"),
)


async def main(address: str | None = None) -> None:
    async with Runtime(team, address=address) as runtime:
        chat = runtime.conversation()
        reply = await chat.send("Order A-17 was charged twice to my card 4242 4242 4242 4242.")
        while reply.status == "waiting":
            # The approval is in the store, so another process could just as well decide it next week.
            approval = reply.approvals[0]
            answer = await asyncio.to_thread(input, f"Allow {approval.tool} {approval.arguments}? [y/n] ")
            reply = await chat.decide(approval.id, approve=answer.strip().lower() == "y")
        print(f"{reply.agent}: {reply.text}")
        print(await chat.data())


if __name__ == "__main__":
    asyncio.run(main())
