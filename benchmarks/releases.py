"""Turns under steady traffic while releases change, on three nodes with two shards and PostgreSQL.

    python -m benchmarks.releases

A tool runs for 60 seconds in each release as that is replaced. The nodes are those of the tests, in a
network namespace that has only loopback.
"""

import asyncio
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from itertools import count
from pathlib import Path

from callboard import Agent, CallboardError, Runtime, Team
from callboard.testing import Answer, Emulator, Request, call, transfer

_TESTS = Path(__file__).parents[1] / "tests"
sys.path[:0] = [str(_TESTS), str(_TESTS / "cluster/deploy")]
_TURNS_A_SECOND = 10
_TOOL_SECONDS = 60


def team_of(release: str, emulator: Emulator) -> Team:
    async def audit() -> str:
        await asyncio.sleep(_TOOL_SECONDS)
        return release

    triage = Agent("triage", instructions=release, handoffs=["billing"])
    billing = Agent("billing", instructions=release, tools=[audit], replicas=2)
    return Team(triage, billing, name="desk", model=emulator.model())


def play(request: Request) -> Answer:
    if request.agent == "triage":
        return Answer(request.instructions, calls=[transfer("billing")], delay=0.1)
    if request.texts("user")[0] == "audit" and not request.results:
        return Answer(calls=[call("audit")])
    return Answer(" ".join({request.instructions, *(one.text for one in request.results)}), delay=0.1)


async def measure(address: str, emulator: Emulator) -> None:
    def deploy(release: str, traffic: float | None = None) -> Awaitable[str]:
        runtime = Runtime(
            team_of(release, emulator), address=address, store=os.environ["SEALED_STORE"], shards=2
        )
        return runtime.deploy(release=release, traffic=traffic)

    seconds: defaultdict[str, list[float]] = defaultdict(list)
    faults: list[str] = []
    phase = "start"

    async def turn(text: str) -> None:
        during, began, chat = phase, time.monotonic(), runtime.conversation()
        try:
            reply = await chat.send(text)
        except CallboardError as error:
            faults.append(str(error))
            return
        seconds[during if text != "audit" else "slow"].append(time.monotonic() - began)
        if {one.text for one in await chat.transcript() if one.role == "assistant"} != {reply.release}:
            faults.append(f"{chat.id} mixed releases")

    async def traffic(turns: asyncio.TaskGroup) -> None:
        for _ in count():
            turns.create_task(turn("hello"))
            await asyncio.sleep(1 / _TURNS_A_SECOND)

    await deploy("v1")
    async with Runtime.attach("desk", address=address) as runtime, asyncio.TaskGroup() as turns:
        steps: dict[str, Callable[[], Awaitable[object]]] = {
            "calm": lambda: asyncio.sleep(5),
            "deploy": lambda: deploy("v2"),
            "trial": lambda: deploy("v3", 50),
            "promotion": runtime.promote,
            "rollback": runtime.rollback,
        }
        steady, took = turns.create_task(traffic(turns)), {}
        await asyncio.sleep(10)
        for phase, step in steps.items():
            turns.create_task(turn("audit"))
            await asyncio.sleep(1)
            began = time.monotonic()
            await step()
            took[phase] = time.monotonic() - began
            await asyncio.sleep(5)
        phase = "retiring"
        while len((await runtime.status()).releases) > 1:
            await asyncio.sleep(1)
        steady.cancel()
    usual = statistics.median(seconds["calm"])
    print(
        f"A turn takes {usual:.2f} s in calm. {len(faults)} failed or mixed releases.", *faults[:5], sep="\n"
    )
    for name in (*steps, "retiring"):
        own = seconds[name]
        command = f", the command took {took[name]:.1f} s" if name in took else ""
        print(f"{name:<10}{len(own):>5} turns, at worst {max(own) - usual:.2f} s longer{command}")
    print(f"{len(seconds['slow'])} turns with the slow tool took {max(seconds['slow']):.1f} s at worst.")


def main() -> None:
    if "SEALED_STORE" not in os.environ:
        from postgres_server import Postgres
        from sealing import run_command_sealed

        with Postgres() as postgres:
            sys.exit(
                run_command_sealed(lambda _: [sys.executable, "-m", "benchmarks.releases"], postgres.url())
            )
    from ray_nodes import Nodes

    nodes = Nodes("127.0.0.2")
    nodes.add("127.0.0.3")
    nodes.add("127.0.0.4")
    with Emulator(play) as emulator:
        asyncio.run(measure(nodes.address, emulator))


if __name__ == "__main__":
    main()
