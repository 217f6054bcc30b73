"""A shop that holds a seat, fills a basket and passes a note on, with traces in the conversation's folder."""

import asyncio
import random
from datetime import date
from pathlib import Path

from generated_values import Generator, fingerprint
from pydantic import BaseModel

from callboard import Agent, Context, Handoff, Limits, Team, Worker, filters, tool, workflow

CARD = "4242424242424242"
GENERATOR = Generator(random.Random(7))
Box, _make = GENERATOR.model(depth=3)
VALUES = [_make() for _ in range(8)]


def traces(folder):
    path = Path(folder, "traces")
    return path.read_text().split() if path.exists() else []


async def _leave(ctx, trace, *, waits=False):
    folder = ctx.data["folder"]
    with Path(folder, "traces").open("a") as file:
        file.write(f"{trace}\n")
    while waits and not Path(folder, "go").exists():
        await asyncio.sleep(0.02)


async def mark(ctx: Context, what: str) -> None:
    await _leave(ctx, what)


async def add(ctx: Context, item: str) -> None:
    ctx.data.setdefault("basket", []).append(item)
    await _leave(ctx, item, waits=True)


@tool(background=True)
async def check(ctx: Context) -> str:
    await _leave(ctx, "check", waits=True)
    return f"Card {CARD} is fine."


@tool(approval=True)
def echo(values: list[Box]) -> list[Box]:
    assert fingerprint(values) == fingerprint(VALUES)
    return values


class Slot(BaseModel):
    day: date


@tool(deferred=True, result=Slot)
async def deliver(ctx: Context) -> str:
    await _leave(ctx, "deliver", waits=True)
    return "B-1"


@workflow(tools=[mark, echo, deliver])
async def booking(ctx, message: str) -> str:
    await ctx.call(mark, what="hold")
    try:
        values = await ctx.call(echo, values=VALUES)
        slot = await ctx.call(deliver)
        return f"{fingerprint(values) == fingerprint(VALUES)} {slot.day}"
    finally:
        await ctx.call(mark, what="release")


def team(model):
    handoffs = ["booking", Handoff("billing", filter=filters.redact(CARD))]
    shop = Agent(
        "shop", tools=[check, add], handoffs=handoffs, workers=["packer", Worker("reader", background=True)]
    )
    members = booking, Agent("billing"), Agent("packer", tools=[add]), Agent("reader", tools=[mark])
    return Team(shop, *members, model=model, limits=Limits(tokens=100_000), name="shop")
