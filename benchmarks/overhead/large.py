"""What large things cost: an attachment, a fan-out and a long conversation."""

import asyncio
import os
import sys
import tempfile
import time
import timeit
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from itertools import chain
from pathlib import Path

import uvloop

from benchmarks.overhead.drive import cpu_seconds
from callboard import Agent, Limits, Model, Runtime, Team
from callboard.journal.store import Store
from callboard.supervisor.routing.apply import replay
from callboard.supervisor.storage import snapshots

_MEGABYTES = 20


@asynccontextmanager
async def _running(url: str, store: str, fan_out: int, address: str | None = None) -> AsyncIterator[Runtime]:
    lead = Agent("lead", workers=["worker"], model=Model("m", api="chat", base_url=f"{url}/{fan_out}"))
    worker = Agent("worker", model=Model("m", api="chat", base_url=f"{url}/0"))
    team = Team(lead, worker, limits=Limits(fan_out=max(fan_out, 1), model_calls=fan_out + 2))
    async with Runtime(team, store=store, address=address) as runtime:
        await runtime.ready()
        await runtime.conversation().send("Warm up")
        yield runtime


def _peak_megabytes(pid: int | None) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3


async def attachment(url: str, folder: str) -> None:
    (file := Path(folder, "scan.png")).write_bytes(os.urandom(_MEGABYTES * 1_000_000))
    async with _running(url, f"{folder}/attachment.db", 10) as runtime:

        async def bystander_turn() -> float:
            began = time.perf_counter()
            await runtime.conversation().send("Hello")
            return 1_000 * (time.perf_counter() - began)

        alone, beside = max([await bystander_turn() for _ in range(10)]), []
        actors = (await runtime.status()).actors
        before = [_peak_megabytes(actor.pid) for actor in actors]
        sending = asyncio.create_task(runtime.conversation().send("Look", attachments=[file]))
        while not sending.done():
            beside.append(await bystander_turn())
        await sending
        print(f"A bystander's slowest turn: {max(beside):.0f} ms beside the attachment, {alone:.0f} ms alone")
        for actor, was in zip(actors, before, strict=True):
            copies = (_peak_megabytes(actor.pid) - was) / (_MEGABYTES * 4 / 3)
            print(f"The peak memory of {actor.name} grew by {copies:.1f} times the encoded attachment")


async def fan_out(url: str, folder: str) -> None:
    costs = {}
    for width in (10, 1_000):
        async with _running(url, f"{folder}/{width}.db", width, "inline") as runtime:
            before = cpu_seconds()[os.getpid()]
            for _ in range(3_000 // width):
                await runtime.conversation().send("Go")
            costs[width] = (cpu_seconds()[os.getpid()] - before) / 3
    print(f"CPU ms an assignment, at a fan-out of 1,000 to 10: {costs[1_000]:.2f} / {costs[10]:.2f}")


async def loading(url: str, folder: str) -> None:
    store = f"{folder}/long.db"
    for turns in (500, 1):  # A runtime that has to read many records leaves a snapshot.
        async with _running(url, store, 0, "inline") as runtime:
            for _ in range(turns):
                await runtime.conversation("long").send("Go on")
    with closing(Store.locate(store, "lead").open(read_only=True)) as journal:
        ways = (lambda: snapshots.load(journal, "long"), lambda: replay("long", chain(*journal.read("long"))))
        quick, slow = (1_000 * min(timeit.repeat(way, number=1, repeat=7)) for way in ways)
    print(f"ms to load 500 turns, from a snapshot to from the records: {quick:.1f} / {slow:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for part in (attachment, fan_out, loading):
            uvloop.run(part(sys.argv[1], temporary))
