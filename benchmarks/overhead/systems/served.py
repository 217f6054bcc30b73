"""Callboard behind `callboard serve`, through its own API. The figures include this client."""

import asyncio
import json
import os
import sys
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

SETTLE_SECONDS = 17
"""As in `direct`."""


async def talk(http: aiohttp.ClientSession, conversation: str, message: str) -> AsyncIterator[str]:
    async with http.post(
        f"/api/conversations/{conversation}/messages", json={"text": message, "stream": True}
    ) as response:
        async for line in response.content:
            if line.startswith(b"data: ") and (delta := json.loads(line[6:]).get("delta")):
                yield delta


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    file = Path(folder, "bench_team.py")
    file.write_text(f"from benchmarks.overhead.systems import direct\n\nteam = direct.team({url!r})\n")
    command = ["-m", "callboard", "serve", file, "--port", "0", "--store", os.path.join(folder, "bench.db")]
    token = uuid.uuid4().hex
    server = await asyncio.create_subprocess_exec(
        sys.executable,
        *command,
        env=os.environ | {"CALLBOARD_STAFF_TOKEN": token},
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        assert server.stdout
        address = (await server.stdout.readline()).split()[-1].decode()
        async with aiohttp.ClientSession(
            address,
            connector=aiohttp.TCPConnector(limit=0),
            raise_for_status=True,
            headers={"authorization": f"Bearer {token}"},
        ) as http:
            yield lambda: partial(talk, http, uuid.uuid4().hex)
    finally:
        server.terminate()
        await server.communicate()
