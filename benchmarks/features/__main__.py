"""Times each feature through Python, the command line and HTTP, at a usual size and at ten times that.

    python -m benchmarks.features [--address inline] [FEATURE ...]

The model is the emulator, in this process, and its time counts. Python and HTTP are timed once the runtime
has taken a turn. The command line's times include every start.
"""

import argparse
import asyncio
import os
import secrets
import shutil
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks.features.interfaces import CommandLine, Http, Python, client, served
from benchmarks.features.scenarios import SCENARIOS, Scenario, team_file
from benchmarks.overhead.desk import seconds
from callboard import Runtime
from callboard.testing import Emulator

_WARM_UP = "Are you there?"


async def measure(name: str, size: int, folder: Path, address: str | None) -> list[float]:
    scenario, option = SCENARIOS[name](size, folder), ["--address", address] if address else []
    scenario.write_inputs()
    with Emulator(lambda asked: "Yes." if asked.last.text == _WARM_UP else scenario.play(asked)) as emulator:
        team, file = scenario.team(emulator.base_url), team_file(name, scenario, emulator.base_url)
        async with Runtime(team, address="inline", store=folder / "prepared.db") as runtime:
            await scenario.prepare(runtime)
        first, second, third = (shutil.copy(folder / "prepared.db", folder / f"{n}.db") for n in range(3))

        async with Runtime(team, address=address, store=first) as runtime:
            await runtime.ready()
            await runtime.conversation(owner="first").send(_WARM_UP)
            python = await seconds(scenario.use(Python(runtime)))
        command_line = await seconds(scenario.use(CommandLine(file, second, option)))
        async with served(file, third, option) as url, client(url) as http:
            await http.post("/api/conversations/first/messages", json={"text": _WARM_UP, "owner": "first"})
            await asyncio.sleep(3 * (len(scenario.members()) - 1))  # For the others to start.
            return [python, command_line, await seconds(scenario.use(Http(http)))]


async def main(names: list[str], address: str | None) -> None:
    os.environ["BENCH_TOKEN"] = secrets.token_hex()
    print("| Seconds, usual and ten times | Python | Command line | HTTP |\n|---|---|---|---|")
    async with AsyncExitStack() as exits:

        def new_folder() -> Path:
            return Path(exits.enter_context(tempfile.TemporaryDirectory()))

        if "remote" in names:
            far, emulator = Scenario(1, new_folder()), exits.enter_context(Emulator(lambda _: "Done."))
            server = served(
                team_file("plain", far, emulator.base_url), far.folder / "far.db", ["--address", "inline"]
            )
            os.environ["BENCH_REMOTE"] = await exits.enter_async_context(server)
        for name in names:
            kind = SCENARIOS[name]
            sizes = (kind.usual, 10 * kind.usual) if kind.unit else (1,)
            times = [await measure(name, size, new_folder(), address) for size in sizes]
            cells = (", ".join(f"{one:.2f}" for one in each) for each in zip(*times, strict=True))
            print(f"| {kind.usual} {kind.unit or 'plain turn'} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=", ".join(SCENARIOS))
    parser.add_argument("--address")
    options = parser.parse_args()
    asyncio.run(main(options.features or list(SCENARIOS), options.address))
