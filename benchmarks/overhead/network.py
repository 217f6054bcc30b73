"""PostgreSQL behind a proxy that adds 20 ms to each round trip, against the same proxy with no delay."""

import asyncio
import multiprocessing
import statistics
import sys
import tempfile
from typing import Any

import uvloop

from benchmarks import postgres
from benchmarks.overhead import desk
from callboard import Runtime
from callboard.supervisor.storage import eviction

_DELAY = 0.02
_LEAVING = 500


async def _proxy(socket: str, delay: Any, trips: Any, port: Any) -> None:
    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_unix_connection(socket)
        is_asked = False

        async def up() -> None:
            nonlocal is_asked
            while data := await from_client.read(1 << 20):
                is_asked = True
                to_server.write(data)
            to_server.close()

        sending = asyncio.create_task(up())
        while data := await from_server.read(1 << 20):
            trips.value, is_asked = trips.value + is_asked, False
            await asyncio.sleep(delay.value)
            to_client.write(data)
        sending.cancel()
        to_client.close()

    server = await asyncio.start_server(connect, "127.0.0.1")
    port.put(server.sockets[0].getsockname()[1])
    await server.serve_forever()


def proxy(*arguments: Any) -> None:
    uvloop.run(_proxy(*arguments))


async def measure(url: str, store: str, delay: Any, trips: Any) -> None:
    def turn(_: int) -> Any:
        return runtime.conversation().send("Where is it? " + "Some more words. " * 20)

    async with Runtime(desk.team(url), store=store) as runtime:
        await desk.at_once(500, 100, turn)
        counts = []
        for _ in range(21):
            before = trips.value
            await turn(0)
            counts.append(trips.value - before)
        print(f"Round trips for a turn with one tool, in a new conversation: {statistics.median(counts)}")
        rates: dict[float, list[float]] = {0: [], _DELAY: []}
        for delay.value in (0, _DELAY) * 2:
            rates[delay.value].append(1_500 / await desk.seconds(desk.at_once(1_500, 100, turn)))
        near, far = map(statistics.mean, rates.values())
        print(f"New conversations a second, 100 at once: {far:.0f} / {near:.0f} = {far / near:.2f}")
    # Inline, where the time that a conversation stays in memory can be shortened.
    eviction.IDLE_SECONDS = 15
    async with Runtime(desk.team(url), address="inline", store=store) as runtime:
        await desk.at_once(_LEAVING, _LEAVING, turn)
        calm = await desk.turns_beside(runtime, asyncio.sleep(8))
        beside = await desk.turns_beside(runtime, asyncio.sleep(25))
        left = (await runtime.status()).actors[0].sessions
        assert left < len(calm) + len(beside), "they have not left"
        for what, figure in (("median", statistics.median), ("slowest", max)):
            leaving, before = figure(beside), figure(calm)
            ratio = f"{leaving:.0f} / {before:.0f} = {leaving / before:.2f}"
            print(f"The {what} turn in ms while {_LEAVING} conversations leave memory: {ratio}")


def main(url: str) -> None:
    delay, trips, port = multiprocessing.RawValue("d"), multiprocessing.RawValue("q"), multiprocessing.Queue()
    with tempfile.TemporaryDirectory() as folder, postgres.server(folder):
        arguments = (f"{folder}/.s.PGSQL.5432", delay, trips, port)
        multiprocessing.Process(target=proxy, args=arguments, daemon=True).start()
        uvloop.run(measure(url, f"postgresql://bench@127.0.0.1:{port.get()}/postgres", delay, trips))


if __name__ == "__main__":
    main(sys.argv[1])
