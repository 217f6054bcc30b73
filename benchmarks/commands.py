"""What a workspace adds to a command, in a tree of 5,000 files and 50 MB.

    python -m benchmarks.commands [--files 5000] [--store postgresql://...] [--address inline]

The command changes one file. It is timed from the tool's call to its stored result, in turn with the same
command in a plain shell and in the sandbox alone.
"""

import argparse
import asyncio
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from callboard import Agent, Bubblewrap, Runtime, Team, Workspace
from callboard.testing import Emulator, Request, call

_ROUNDS = 20
_COMMAND = "echo more >> folder0/file0"


def play(request: Request) -> object:
    return "done" if request.results else call("run_command", command=_COMMAND)


async def run(folder: Path, count: int, store: str | None, address: str | None) -> None:
    for number in range(count):
        (file := folder / f"tree/folder{number // 25}/file{number}").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(random.randbytes(10_000))
    times: dict[str, list[float]] = {"a plain shell": [], "the sandbox alone": [], "run_command": []}
    with Emulator(play) as emulator:
        team = Team(Agent("coder", tools=[Workspace(commands=True)]), model=emulator.model())
        async with Runtime(team, store=store or folder / "store.db", address=address) as runtime:
            await runtime.ready()
            chat, began = runtime.conversation(), time.perf_counter()
            await chat.files.put_folder(folder / "tree")
            print(f"put_folder: {time.perf_counter() - began:.2f} s")
            for _ in range(_ROUNDS + 1):
                heard = {event.type: time.perf_counter() async for event in chat.stream("go")}
                times["run_command"].append(heard["tool_result"] - heard["tool_call"])
                began = time.perf_counter()
                subprocess.run(["bash", "-c", _COMMAND], cwd=folder / "tree", check=True)
                times["a plain shell"].append(time.perf_counter() - began)
                began = time.perf_counter()
                await Bubblewrap().run(_COMMAND, folder / "tree", {})
                times["the sandbox alone"].append(time.perf_counter() - began)
            began = time.perf_counter()
            await chat.files.save(folder / "saved")
            print(f"save: {time.perf_counter() - began:.2f} s")
    first, second = times["run_command"][:2]
    print(f"The first command: {first * 1000:.0f} ms. The second: {second * 1000:.0f} ms.")
    for name, taken in times.items():
        print(f"{name}: {statistics.median(taken[1:]) * 1000:.0f} ms, at most {max(taken[1:]) * 1000:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=5_000)
    parser.add_argument("--store")
    parser.add_argument("--address")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(Path(folder), given.files, given.store, given.address))


if __name__ == "__main__":
    main()
