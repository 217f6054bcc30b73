"""The team in which all features meet: models, workflows and a person."""

import asyncio
from contextlib import suppress
from functools import cache

from simulated_promises import BANNED, RUDE, SECRET
from simulated_tools import ask, current, deferred, gated, in_background, remind, report, retry

import callboard as cb
from callboard import Agent, Handoff, Worker, filters, tool, workflow


def no_passwords(ctx, text):
    if BANNED in text:
        raise cb.Blocked("No passwords.")


def polite(ctx, text):
    return text.replace(RUDE, "my friend")


def not_low(ctx, call):
    if call.arguments.get("label", "").startswith(("0", "1", "2")):
        raise cb.Blocked("Not that one.")


async def steps(ctx, message):
    world = current.world
    label = f"{world.seed % 10} {message[:14]} at {await ctx.now()}"
    try:
        with suppress(cb.WorkerFailed, cb.ToolFailed):
            await asyncio.gather(ctx.assign("helper", label), ctx.call("gated", label=label))
        await ctx.sleep(world.nap)
    finally:
        with suppress(cb.ToolFailed):
            await ctx.call("report", label=f"{label} is over")
    return f"steps for {label}"


@workflow(workers=[Worker("helper", retries=1)], tools=[gated, report], handoffs=["front"])
async def flow(ctx, message):
    answer = await steps(ctx, message)
    ctx.handoff("front")
    return answer


errand = workflow(name="errand", workers=["helper"], tools=[gated, report])(steps)
helper = Agent("helper", tools=[report, ask, gated, deferred], workers=["staff"])


@cache
def team_with(traits, limits, *, is_edited):
    """The edit takes away an agent and a tool."""
    to_back = [Handoff("back", filter=filters.redact(SECRET))] * (not is_edited)
    to_staff, from_staff = ["staff"], ["front"]
    if "staff reach back" in traits:  # So they must not learn the secret, with an edge to them or without.
        to_staff = [Handoff("staff", filter=filters.redact(SECRET))] * ("edge to staff" in traits)
        from_staff.append("back")
    staff = cb.Person("staff", handoffs=from_staff, expires=60)
    back = Agent(
        "back",
        tools=[retry, ask, gated],
        handoffs=[Handoff("front", filter=filters.nest()) if "nesting" in traits else "front"],
        workers=[Worker("helper", timeout=2)],
        output_guardrails=[polite],
        tool_guardrails=[not_low],
    )
    outside = tool(deferred, background="deferred in background" in traits)
    front = Agent(
        "front",
        tools=[*in_background[is_edited:], outside, remind],
        handoffs=[*to_staff, "flow", *to_back],
        workers=[
            Worker("helper", background=True),
            Worker("errand", background="errand in background" in traits),
        ],
        input_guardrails=[no_passwords],
        replicas=2,
    )
    model = cb.Model("simulated", context_window=200 if "small window" in traits else None)
    return cb.Team(front, *[back] * (not is_edited), flow, errand, helper, staff, model=model, limits=limits)
