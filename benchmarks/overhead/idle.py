"""What a team costs once its turn is over: `idle URL [SLEEPERS]`. Prints a line of JSON.

With sleepers, the team has so many more agents, and all have `replicas=(0, 1)`.
"""

import asyncio
import json
import os
import sys
import tempfile
import time

import uvloop

from benchmarks.overhead import workload
from benchmarks.overhead.drive import cpu_seconds, megabytes, whole
from benchmarks.overhead.systems import direct
from callboard import Runtime

_SECONDS = 15


async def idle(url: str, sleepers: str = "0") -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        team = direct.team(url, sleepers=int(sleepers))
        async with Runtime(team, store=os.path.join(folder, "bench.db")) as runtime:
            chat = runtime.conversation()
            for turn in range(2):
                workload.check(0, turn, await whole(direct.talk(chat, workload.question(0, turn))))
            await asyncio.sleep(direct.SETTLE_SECONDS)
            before, began = sum(cpu_seconds().values()), time.monotonic()
            await asyncio.sleep(_SECONDS)
            cores = (sum(cpu_seconds().values()) - before) / (time.monotonic() - began)
            assert sum(actor.state == "serving" for actor in (await runtime.status()).actors) == 4
            return {"percent_of_a_core": 100 * cores, "megabytes": megabytes()}


if __name__ == "__main__":
    print(json.dumps(uvloop.run(idle(*sys.argv[1:]))))
