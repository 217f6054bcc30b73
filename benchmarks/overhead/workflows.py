"""What a workflow's assignments and steps cost, on Ray. Prints a line of JSON."""

import asyncio
import json
import sys
import tempfile
import time

import uvloop

from benchmarks.overhead.drive import cpu_seconds
from benchmarks.overhead.systems.direct import SETTLE_SECONDS
from callboard import Agent, Limits, Model, Runtime, Team, WorkflowContext, workflow

_ASSIGNMENTS = 3_000
_WINDOW = 20


@workflow(workers=["worker"])
async def fan_out(ctx: WorkflowContext, message: str) -> str:
    answers = await asyncio.gather(*(ctx.assign("worker", f"Item {n}") for n in range(int(message))))
    return str(answers.count("Done."))


@workflow(workers=["worker"])
async def chain(ctx: WorkflowContext, message: str) -> str:
    """Gives the seconds that a step takes around steps 10 and 1,000."""
    times = []
    for step in range(1_000 + _WINDOW // 2 + 1):
        if step % 1_000 in (0, _WINDOW, 1_000 - _WINDOW // 2, _WINDOW // 2):
            times.append((step, await ctx.now()))
        await ctx.assign("worker", f"Step {step}")
    at = dict(times)
    return json.dumps(
        [(at[middle + _WINDOW // 2] - at[middle - _WINDOW // 2]) / _WINDOW for middle in (10, 1_000)]
    )


@workflow(handoffs=["fan_out", "chain"])
async def choose(ctx: WorkflowContext, message: str) -> None:
    ctx.handoff("fan_out" if message.isdecimal() else "chain")


async def main(url: str) -> dict[str, float]:
    limits = Limits(fan_out=1_000, model_calls=2_000)
    team = Team(
        choose,
        fan_out,
        chain,
        Agent("worker"),
        model=Model("m", api="chat", base_url=f"{url}/0"),
        limits=limits,
    )
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(team, store=f"{folder}/bench.db") as runtime:
            await runtime.ready()
            settled = time.perf_counter() + SETTLE_SECONDS
            while time.perf_counter() < settled:
                await runtime.conversation().send("200")
            for width in (10, 200, 1_000):
                spent, began = sum(cpu_seconds().values()), time.perf_counter()
                for _ in range(_ASSIGNMENTS // width):
                    assert (await runtime.conversation().send(str(width))).text == str(width)
                figures[f"ms_{width}"] = 1_000 * (time.perf_counter() - began) / _ASSIGNMENTS
                figures[f"cpu_ms_{width}"] = 1_000 * (sum(cpu_seconds().values()) - spent) / _ASSIGNMENTS
            for _ in range(2):  # The first warms that actor up.
                early, late = json.loads((await runtime.conversation().send("chain")).text)
    return figures | {"step_ms_10": 1_000 * early, "step_ms_1000": 1_000 * late}


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main(sys.argv[1]))))
