"""How much the journal grows by recording model calls and their cost: `python -m benchmarks.model_calls`.

It runs the overhead benchmark's conversations, and packs their records again without those parts.
"""

import asyncio
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import msgpack

from benchmarks.overhead import workload
from benchmarks.overhead.systems import direct
from callboard import Model, Price, Runtime

_CONVERSATIONS = 100


def without_calls(row: bytes) -> bytes:
    records = msgpack.unpackb(row)
    for step in (record["progress"] for record in records if record["kind"] == "saved"):
        step["log"] = msgpack.packb(
            [one for one in msgpack.unpackb(step["log"]) if one["kind"] != "prompted"]
        )
        step.get("usage", {}).pop("cost", None)
    return msgpack.packb(records)


async def growth(url: str, store: Path, turns: int) -> float:
    team = direct.team(url).with_model(Model("fast", base_url=url, price=Price(1, 2)))
    async with Runtime(team, address="inline", store=store) as runtime:
        for number in range(_CONVERSATIONS):
            chat = runtime.conversation()
            for turn in range(turns):
                await chat.send(workload.question(number, turn))
    with closing(sqlite3.connect(store)) as db:
        rows = [data for (data,) in db.execute("SELECT data FROM records")]
        (setups,) = db.execute("SELECT sum(length(data)) FROM setups").fetchone()
    return (sum(map(len, rows)) + setups) / sum(len(without_calls(row)) for row in rows) - 1


def main() -> None:
    command = [sys.executable, "-m", "benchmarks.overhead.model_server"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        url = server.stdout.readline().strip()
        for turns in (1, 4):
            grown = asyncio.run(growth(url, Path(folder, f"{turns}.db"), turns))
            print(f"{_CONVERSATIONS} conversations of {turns} turn(s): the journal is {grown:.1%} larger.")


if __name__ == "__main__":
    main()
