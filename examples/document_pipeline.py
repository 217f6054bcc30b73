"""A pipeline over a folder: each document is read and summarised, and an index of them all is written.

python examples/document_pipeline.py [FOLDER]

Stop it halfway and start it again: it goes on, and no finished document is summarised a second time.
"""

import asyncio
import os
import sys
from pathlib import Path

from offline import with_any_model
from pydantic import BaseModel

from callboard import (
    Agent,
    Limits,
    Runtime,
    Team,
    ToolFailed,
    TurnFailed,
    Worker,
    WorkerFailed,
    WorkflowContext,
    filters,
    workflow,
)
from callboard.testing import Request


class Abstract(BaseModel):
    title: str
    gist: str


def list_documents(folder: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).iterdir() if path.suffix in (".md", ".txt"))


def read(path: str) -> str:
    return Path(path).read_text(encoding="utf-8-sig")


summariser = Agent(
    "summariser", instructions="Give the document's title, and its gist in one sentence.", output=Abstract
)


@workflow(workers=[Worker("summariser", filter=filters.nothing(), retries=2)], tools=[list_documents, read])
async def index(ctx: WorkflowContext, folder: str) -> str:
    """Summarise every document in a folder."""

    async def line_for(path: str) -> str:
        try:
            abstract = await ctx.assign(summariser, await ctx.call(read, path=path))
        except (ToolFailed, WorkerFailed) as error:  # One bad document stops no other.
            return f"- {Path(path).name} was skipped. {error}"
        return f"- {Path(path).name}: {abstract.title}. {abstract.gist}"

    paths = await ctx.call(list_documents, folder=folder)
    return "\n".join(await asyncio.gather(*map(line_for, paths))) or "There are no documents."


team = Team(
    index,
    summariser,
    model=os.environ.get("OPENAI_MODEL", "gpt-5.4-mini"),
    limits=Limits(fan_out=8, model_calls=2_000, seconds=3_600),  # Eight documents at a time.
)


def play(request: Request) -> dict[str, str]:
    title, _, rest = request.last.text.partition("Your task: ")[2].partition("\n")
    return {"title": title.strip("# "), "gist": f"It has {len(rest.split())} words."}


async def main(address: str | None = None, folder: str | Path = Path(__file__).parents[1] / "docs") -> None:
    folder = str(Path(folder).resolve())
    with with_any_model(team, play) as ready:
        async with Runtime(ready, address=address) as runtime:
            chat = runtime.conversation(folder[-200:])
            await chat.post(folder, id="index")  # The same id again starts nothing.
            try:
                reply = await chat.wait()
            except TurnFailed:
                reply = await chat.retry()
            print(reply.text)


if __name__ == "__main__":
    asyncio.run(main(None, *sys.argv[1:2]))
