"""The team that wrote format_2_shop.sql and format_2_shop.pg.sql."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from callboard import Agent, Context, Handoff, Team, Worker, WorkflowContext, filters, tool, workflow

ran = []
"""The tools that have run in this process, with what they were given."""


class Change(BaseModel):
    amount: Decimal
    note: str | None = None
    urgent: bool = False


class Quote(BaseModel):
    total: Decimal
    until: datetime
    discount: Decimal | None = None


class Inspection(BaseModel):
    damaged: bool
    value: Decimal


def remember(ctx: Context, order: str):
    ran.append(("remember", order))
    ctx.data["orders"] = [*ctx.data.get("orders", []), order]
    ctx.schedule(f"Ask about order {order}.", delay=5)
    return f"{order} was paid"


@tool(approval=True)
def refund(ctx: Context, amount: Decimal, reason: str = "goodwill"):
    ran.append(("refund", amount, reason))
    return f"refunded {amount} to {ctx.owner} for {ctx.data['orders']}"


@tool(deferred=True, result=Inspection)
def inspect(order: str):
    ran.append(("inspect", order))
    return f"RMA-{order}"


@tool(approval=True, background=True)
def reship(order: str):
    ran.append(("reship", order))
    return f"reshipped {order}"


@tool(approval=True)
def unlock(ledger: str):
    ran.append(("unlock", ledger))
    return f"unlocked {ledger}"


def quote(change: Change, at: datetime, days: list[date]) -> Quote:
    ran.append(("quote", change, at, days))
    return Quote(total=change.amount * 2, until=at + timedelta(days=7))


def rate(amount: Decimal, at: datetime, share: float = 0.5) -> Decimal:
    ran.append(("rate", amount, at, share))
    return amount + Decimal("0.10")


def opening(zone: str) -> datetime:
    ran.append(("opening", zone))
    return datetime(2027, 3, 25, 9, tzinfo=ZoneInfo(zone))


def split(amounts: dict[str, Decimal], pair: tuple[int, str]) -> dict[str, Decimal]:
    ran.append(("split", amounts, pair))
    return amounts


def untyped(order):
    ran.append(("untyped", order))
    return {"order": order, "items": [1, 2.5, None]}


@tool(approval=True)
def book(change: Change, at: datetime) -> Change:
    ran.append(("book", change, at))
    return change


@workflow(tools=[quote, rate, opening, split, untyped, book], workers=[Worker("valuer", input=Change)])
async def settle(ctx: WorkflowContext, message: str):
    change = Change(amount=Decimal("1.234567890123456789"))
    noon = datetime(2027, 3, 1, 12, tzinfo=timezone(timedelta(hours=2)))
    offer = await ctx.call(quote, change=change, at=noon, days=[date(2027, 3, 2)])
    rated = await ctx.call(rate, amount=Decimal("19.90"), at=datetime(2027, 3, 1, tzinfo=UTC))
    opens = await ctx.call(opening, zone="Europe/Berlin")
    await ctx.call(rate, amount=rated, at=datetime(2027, 3, 1, 9, tzinfo=ZoneInfo("Europe/Berlin")), share=1)
    shares = await ctx.call(split, amounts={"ada": Decimal("0.10")}, pair=(1, "one"))
    found = await ctx.call(untyped, order="7")
    valued = await ctx.assign("valuer", change)
    booked = await ctx.call(book, change=Change(amount=offer.total, urgent=True), at=opens)
    parts = (booked.amount, offer.until.isoformat(), rated, shares["ada"], found["items"], valued.value)
    return " ".join(map(str, parts))


def team(model):
    return Team(
        Agent(
            "shop",
            tools=[remember, refund, inspect, reship],
            workers=[Worker("auditor", background=True)],
            handoffs=["settle", Handoff("billing", filter=filters.redact(r"\d{16}"))],
        ),
        Agent("billing"),
        Agent("auditor", tools=[unlock]),
        Agent("valuer", output=Inspection),
        settle,
        model=model,
    )
