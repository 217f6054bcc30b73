"""The same few actions on one conversation, through Python, the command line and HTTP."""

import asyncio
import io
import json
import os
import shutil
import sys
import zipfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from callboard import Runtime

CONVERSATION = "bench"
_PIPE = asyncio.subprocess.PIPE


class Interface:
    name: str

    async def send(self, text: str) -> str: ...

    async def export(self) -> dict[str, Any]: ...

    async def result(self, call: str) -> str: ...

    async def put_folder(self, folder: Path) -> None: ...

    async def save(self, folder: Path) -> None: ...

    async def quotas(self) -> Sequence[object]: ...

    async def first_result(self) -> str:
        events = (await self.export())["events"]
        return await self.result(next(one["call"] for one in events if one["type"] == "tool_result"))


class Python(Interface):
    name = "Python"

    def __init__(self, runtime: Runtime) -> None:
        chat = self._chat = runtime.conversation(CONVERSATION)
        self.export, self.result, self.quotas = chat.export, chat.result, runtime.quotas
        self.put_folder, self.save = chat.files.put_folder, chat.files.save

    async def send(self, text: str) -> str:
        return (await self._chat.send(text)).text


class CommandLine(Interface):
    """Each command is a new process, and `run` starts a runtime."""

    name = "Command line"

    def __init__(self, team: Path, store: Path, address: Sequence[str]) -> None:
        self._team, self._store, self._address = team, store, address

    async def _run(self, command: str, *arguments: Any) -> str:
        words = (command, self._team, "--store", self._store, *arguments)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "callboard", *words, stdout=_PIPE
        )
        printed, _ = await process.communicate()
        assert process.returncode == 0, words
        return printed.decode()

    async def send(self, text: str) -> str:
        return await self._run("run", "-c", CONVERSATION, "--quiet", *self._address, text)

    async def export(self) -> dict[str, Any]:
        return json.loads(await self._run("show", "-c", CONVERSATION, "--json"))

    async def result(self, call: str) -> str:
        return json.loads(await self._run("show", "-c", CONVERSATION, "--result", call, "--json"))

    async def put_folder(self, folder: Path) -> None:
        await self._run("files", "-c", CONVERSATION, "--put", folder)

    async def save(self, folder: Path) -> None:
        await self._run("files", "-c", CONVERSATION, "--save", folder)

    async def quotas(self) -> Sequence[object]:
        return json.loads(await self._run("quota", "--json"))


class Http(Interface):
    name = "HTTP"

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http

    async def _ask(self, method: str, path: str, **options: Any) -> bytes:
        async with self._http.request(
            method, f"/api/conversations/{CONVERSATION}/{path}", **options
        ) as answer:
            return await answer.read()

    async def send(self, text: str) -> str:
        return json.loads(await self._ask("POST", "messages", json={"text": text}))["text"]

    async def export(self) -> dict[str, Any]:
        return json.loads(await self._ask("GET", "export"))

    async def result(self, call: str) -> str:
        pages = [{"text": "", "next_offset": 0}]
        while (offset := pages[-1]["next_offset"]) is not None:
            pages.append(json.loads(await self._ask("GET", f"results/{call}?offset={offset}&limit=1000000")))
        return "".join(page["text"] for page in pages)

    async def put_folder(self, folder: Path) -> None:
        archive = Path(shutil.make_archive(str(folder), "zip", folder))
        await self._ask("PUT", "files.zip", data=io.BytesIO(archive.read_bytes()))

    async def save(self, folder: Path) -> None:
        zipfile.ZipFile(io.BytesIO(await self._ask("GET", "files.zip"))).extractall(folder)

    async def quotas(self) -> Sequence[object]:
        async with self._http.get("/api/quotas") as answer:
            return await answer.json()


@asynccontextmanager
async def served(team: Path, store: Path, address: Sequence[str]) -> AsyncIterator[str]:
    """Gives the address of a `callboard serve`, whose staff token is in BENCH_TOKEN."""
    server = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "callboard", "serve", team, "--port", "0", "--store", store, *address),
        env=os.environ | {"CALLBOARD_STAFF_TOKEN": os.environ["BENCH_TOKEN"]},
        stdout=_PIPE,
    )
    try:
        assert server.stdout
        yield (await server.stdout.readline()).split()[-1].decode()
    finally:
        server.terminate()
        await server.communicate()


def client(url: str) -> aiohttp.ClientSession:
    token = {"authorization": f"Bearer {os.environ['BENCH_TOKEN']}"}
    return aiohttp.ClientSession(url, raise_for_status=True, headers=token)
