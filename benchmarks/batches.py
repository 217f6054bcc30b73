"""What a batch costs in memory, and what it costs a person who talks to the team meanwhile.

python -m benchmarks.batches memory [--rows 10000 100000]
python -m benchmarks.batches live [--turns 20]
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
from aiohttp import web

from callboard import Agent, Model, Runtime, Team

_TEAM = """
from callboard import Agent, Model, Price, Team
team = Team(Agent("clerk"), model=Model("fast", api="chat", price=Price(1, 1)))
"""
_CALL_SECONDS = 0.5
_AT_ONCE = 10
_LIMITS = {
    "max_concurrent=10": {"max_concurrent": _AT_ONCE},
    "requests_per_minute=1200": {"requests_per_minute": 1_200},
    "429 past 10 at once": {},
}


@asynccontextmanager
async def model_server(seconds: float = 0, at_once: int | None = None) -> AsyncIterator[str]:
    """Unlike the emulator, it keeps nothing of a request."""
    chunk = {
        "choices": [{"delta": {"content": "billing"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 50, "completion_tokens": 1},
    }
    body, inside = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode(), 0

    async def answer(request: web.Request) -> web.Response:
        nonlocal inside
        await request.read()
        if at_once and inside >= at_once:
            return web.json_response(
                {"error": "Rate limit reached."}, status=429, headers={"retry-after": "1"}
            )
        inside += 1
        await asyncio.sleep(seconds)
        inside -= 1
        return web.Response(body=body, content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


def megabytes(root: psutil.Process) -> float:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total / 1e6


async def peak_memory(folder: Path, url: str, rows: int) -> float:
    """Of `callboard batch` with its embedded Ray, sampled every two seconds."""
    (folder / "clerk.py").write_text(_TEAM)
    with (folder / "rows.csv").open("w") as file:
        file.write("message\n")
        file.writelines(f"Ticket {n}: {'I was charged twice. ' * 10}\n" for n in range(rows))
    words = ("-m", "callboard", "batch", "clerk.py", "rows.csv", "--out", "out.jsonl", "--quiet")
    env, began, peak = os.environ | {"OPENAI_BASE_URL": url}, time.monotonic(), 0.0
    command = await asyncio.create_subprocess_exec(sys.executable, *words, cwd=folder, env=env)
    process = psutil.Process(command.pid)
    while command.returncode is None:
        peak = max(peak, await asyncio.to_thread(megabytes, process))
        await asyncio.sleep(2)
    with (folder / "out.jsonl").open() as file:
        done = sorted(line["index"] for line in map(json.loads, file) if line["text"] == "billing")
    assert command.returncode == 0 and done == list(range(rows))
    print(
        f"{rows:7,} rows: {peak:.0f} MB at most, {rows / (time.monotonic() - began):.0f} rows/s", flush=True
    )
    return peak


async def memory(folder: Path, sizes: list[int]) -> None:
    async with model_server() as url:
        peaks = [await peak_memory(Path(tempfile.mkdtemp(dir=folder)), url, rows) for rows in sizes]
    print(f"{sizes[-1]:,} rows take {peaks[-1] / peaks[0]:.2f} times the memory of {sizes[0]:,}.")


async def turn_seconds(runtime: Runtime, turns: int) -> list[float]:
    times = []
    for number in range(turns):
        began = time.monotonic()
        await runtime.conversation().send("Hello")
        times.append(time.monotonic() - began)
        await asyncio.sleep(_CALL_SECONDS * (0.37 * number % 1))  # So that turns meet the batch at any phase.
    return times


async def beside_a_batch(runtime: Runtime, limit: str, turns: int) -> None:
    """The batch comes first, so that the limiter has seen no live call before the first turn."""
    errors = []

    async def run_batch() -> None:
        async for outcome in runtime.map((f"Ticket {n}" for n in count()), name="endless"):
            errors.append(outcome.error)

    began, batch = time.monotonic(), asyncio.create_task(run_batch())
    await asyncio.sleep(5)
    beside = await turn_seconds(runtime, turns)
    batch.cancel()
    rate = len(errors) / (time.monotonic() - began)
    await asyncio.sleep(1)
    while (await runtime.status()).running:
        await asyncio.sleep(1)
    alone = statistics.median(await turn_seconds(runtime, 5))
    print(
        f"{limit}: a turn takes {statistics.median(beside) / alone:.2f} times as long as alone (median), "
        f"and at most {max(beside) / alone:.2f}. "
        f"The batch did {rate:.1f} rows/s, and {sum(map(bool, errors))} failed.",
        flush=True,
    )


async def live(folder: Path, turns: int) -> None:
    for number, (limit, options) in enumerate(_LIMITS.items()):
        async with model_server(_CALL_SECONDS, None if options else _AT_ONCE) as url:
            team = Team(Agent("clerk"), model=Model("slow", api="chat", base_url=url, **options))
            async with Runtime(team, store=folder / f"{number}.db") as runtime:
                await runtime.ready()
                await beside_a_batch(runtime, limit, turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["memory", "live"])
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--turns", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        asyncio.run(
            memory(folder, options.rows) if options.measure == "memory" else live(folder, options.turns)
        )


if __name__ == "__main__":
    main()
