"""What a long conversation costs, and a full journal's making. Prints a line of JSON."""

import argparse
import json
import os
import sqlite3
import tempfile
from contextlib import closing
from functools import partial
from typing import Any

import uvloop

from benchmarks.overhead import workload
from benchmarks.overhead.drive import Load, cpu_seconds, whole
from benchmarks.overhead.systems import direct
from callboard import Runtime
from callboard.journal.formats import SUMMARY

_WINDOW = 40


async def long_conversation(url: str) -> dict[str, Any]:
    """Processor time and journal bytes for a turn, averaged over the 40 turns around turns 50 and 500."""
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "bench.db")
        async with Runtime(direct.team(url, "chain"), store=store) as runtime:
            await runtime.ready()
            await Load(lambda: partial(direct.talk, runtime.conversation())).warm_up(direct.SETTLE_SECONDS)
            talk, turn = partial(direct.talk, runtime.conversation()), 0
            for middle in (50, 500):
                marks = []
                for end in (middle - _WINDOW // 2, middle + _WINDOW // 2):
                    while turn < end:
                        workload.check(0, turn, await whole(talk(workload.question(0, turn))))
                        turn += 1
                    marks.append((1000 * sum(cpu_seconds().values()), _journal_bytes(store)))
                cpu, stored = ((after - before) / _WINDOW for before, after in zip(*marks, strict=True))
                figures |= {f"cpu_ms_at_{middle}": cpu, f"bytes_at_{middle}": stored}
    return figures


def _journal_bytes(store: str) -> int:
    with closing(sqlite3.connect(store)) as db:
        return int(db.execute("SELECT sum(length(data)) FROM records").fetchone()[0])


async def fill(url: str, store: str, conversations: int) -> dict[str, Any]:
    """Takes one real turn, and copies its rows under so many ids."""
    async with Runtime(direct.team(url), address="inline", store=store) as runtime:
        await runtime.conversation("original").send(workload.question(0, 0))
    with closing(sqlite3.connect(store)) as db, db:
        rows = db.execute("SELECT number, checksum, data FROM records").fetchall()
        summary = SUMMARY.unpack(db.execute("SELECT summary FROM conversations").fetchone()[0])
        db.execute("CREATE TEMP TABLE template AS SELECT * FROM conversations")
        for number in range(conversations - 1):
            id = f"copy-{number:06}"
            db.executemany("INSERT INTO records VALUES (?, ?, ?, ?)", [(id, *row) for row in rows])
            packed = SUMMARY.pack(summary.model_copy(update={"id": id}))
            db.execute(
                "UPDATE template SET id = ?, updated = ?, summary = ?",
                (id, summary.updated_at - number, packed),
            )
            db.execute("INSERT INTO conversations SELECT * FROM template")
    return {"megabytes": os.path.getsize(store) / 1e6}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--fill", nargs=2, metavar=("STORE", "CONVERSATIONS"))
    options = parser.parse_args()
    work = (
        fill(options.url, options.fill[0], int(options.fill[1]))
        if options.fill
        else long_conversation(options.url)
    )
    print(json.dumps(uvloop.run(work)))
