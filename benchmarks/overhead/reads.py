"""How the cost of a read grows with what is stored, and that of a step with the steps before it."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from contextlib import closing

import httpx2
import uvloop

from benchmarks.overhead import desk
from callboard import Agent, Limits, Model, Runtime, Team
from callboard.journal.base import Claimant
from callboard.journal.store import Store
from callboard.journal.writes import RecordsRow
from callboard.server import Access, create_app

_WORKERS = 20


def compare(what: str, figures: list[float]) -> None:
    small, large = figures
    print(f"{what}: {large:.3g} / {small:.3g} = {large / small:.1f}", flush=True)


async def median_ms(read: Callable[[], Awaitable[object]], times: int) -> float:
    return 1_000 * statistics.median([await desk.seconds(read()) for _ in range(times)])


def http(runtime: Runtime) -> Callable[[str], Awaitable[httpx2.Response]]:
    transport = httpx2.ASGITransport(create_app(runtime, access=Access(staff_token="s" * 32)))
    client = httpx2.AsyncClient(
        transport=transport, base_url="http://localhost", headers={"authorization": "Bearer " + "s" * 32}
    )

    async def get(path: str) -> httpx2.Response:
        return (await client.get(path)).raise_for_status()

    return get


async def model_calls(url: str, store: str) -> None:
    sizes = (100, 1_000)
    async with Runtime(desk.team(url), address="inline", store=store) as runtime:
        chats, get = [runtime.conversation(str(size)) for size in sizes], http(runtime)
        for size, chat in zip(sizes, chats, strict=True):
            await desk.at_once(size, 1, lambda _, chat=chat: chat.send("Where is it?"))
        print("1,000 turns against 100")
        compare("ms of model_calls()", [await median_ms(chat.model_calls, 3) for chat in chats])
        peaks = []
        for chat in chats:
            tracemalloc.start()
            await chat.model_calls()
            peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
            tracemalloc.stop()
        compare("Its MB", peaks)
        for what, query in (("the last page over HTTP", ""), ("the console's last page", "&brief=true")):
            paths = [f"/api/conversations/{n}/model-calls?start={2 * n - 20}{query}" for n in sizes]
            compare(f"ms of {what}", [await median_ms(lambda path=path: get(path), 3) for path in paths])
            compare("Its kB", [len((await get(path)).content) / 1e3 for path in paths])
    show = [sys.executable, "-m", "callboard", "show", "--store", store, "--calls", "-c"]
    runs = [
        asyncio.to_thread(subprocess.run, [*show, str(n)], check=True, stdout=subprocess.DEVNULL)
        for n in sizes
    ]
    compare("Seconds of show --calls", [await desk.seconds(run) for run in runs])


async def approvals(url: str, folder: str) -> None:
    """The stores list copies of one conversation that waits."""
    figures: dict[str, list[float]] = {}
    for size in (1_000, 100_000):
        store = f"{folder}/{size}.db"
        async with Runtime(desk.asking_team(url), address="inline", store=store) as runtime:
            await (chat := runtime.conversation()).send("Where is it?")
            summary = await chat.summary()
        with closing(Store.locate(store, "clerk").open()) as journal:
            journal.claim(Claimant(shard=0, run="filling", attempt=0, began=time.time()), take_over=True)
            copies = (
                summary.model_copy(update={"id": str(n), "updated_at": float(n)}) for n in range(size - 1)
            )
            journal.write([RecordsRow(copy.id, 0, b"\x90", copy) for copy in copies])
        async with Runtime(desk.asking_team(url), address="inline", store=store) as runtime:
            get = http(runtime)
            assert (await runtime.waiting()).approvals == size
            for what, read in {
                "inbox()": runtime.inbox,
                "waiting()": runtime.waiting,
                "an empty pending()": runtime.pending,
                "/api/inbox?limit=50": lambda get=get: get("/api/inbox?limit=50"),
                "/metrics": lambda get=get: get("/metrics"),
            }.items():
                figures.setdefault(what, []).append(await median_ms(read, 101))
    print("100,000 open approvals against 1,000")
    for what, pair in figures.items():
        compare(f"ms of {what}", pair)


async def long_loops(url: str, store: str) -> None:
    marks: list[float] = []

    async def look() -> str:
        marks.append(time.process_time())
        return "A line of the log, and what it means. " * 8

    worker = Agent("worker", tools=[look], model=Model("fast", base_url=f"{url}/loop/520", api="chat"))
    lead = Agent("lead", workers=["worker"], model=Model("fast", base_url=f"{url}/{_WORKERS}", api="chat"))
    limits = Limits(model_calls=100_000, fan_out=_WORKERS, seconds=3_600)
    async with Runtime(Team(lead, worker, limits=limits), address="inline", store=store) as runtime:
        await runtime.conversation().send("Begin")
    assert len(marks) == 520 * _WORKERS, len(marks)
    steps = [(marks[_WORKERS * (step + 15)] - marks[_WORKERS * (step - 15)]) / 30 for step in (50, 500)]
    compare(
        f"CPU ms of step 500 against step 50, with {_WORKERS} workers",
        [1_000 * one / _WORKERS for one in steps],
    )


async def main(url: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        await long_loops(url, os.path.join(folder, "loops.db"))
        await model_calls(url, os.path.join(folder, "calls.db"))
        await approvals(url, folder)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
