"""A team whose tools leave traces in a folder and wait for a file there, so a test can strike in between."""

import asyncio
import os
import signal
import time
from pathlib import Path

from callboard import Agent, Context, Retries, Team, tool
from callboard.testing import call


def _begin(ctx: Context, folder: str) -> int:
    with Path(folder, "attempts").open("a") as file:
        file.write(f"{ctx.key} {os.getpid()}\n")
    return len(attempts(folder))


def attempts(folder) -> list[tuple[str, int]]:
    """The key and the process of each run of a tool."""
    path = Path(folder, "attempts")
    lines = path.read_text().splitlines() if path.exists() else []
    return [(key, int(pid)) for key, pid in map(str.split, lines)]


def release(folder) -> None:
    Path(folder, "go").touch()


async def pay(ctx: Context, folder: str) -> str:
    attempt = _begin(ctx, folder)
    while not Path(folder, "go").exists():
        await asyncio.sleep(0.02)
    Path(folder, f"finished-{attempt}").touch()
    return f"paid in attempt {attempt}"


def grind(ctx: Context, folder: str) -> str:
    _begin(ctx, folder)
    while not Path(folder, "go").exists():
        sum(range(10_000))
    return "ground"


async def block(ctx: Context, folder: str) -> str:
    _begin(ctx, folder)
    time.sleep(3_600)
    return "woke"


@tool(on_crash="retry")
async def crash(ctx: Context, folder: str) -> str:
    _begin(ctx, folder)
    os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


TOOLS = [
    *(tool(name=f"pay_{policy}", on_crash=policy)(pay) for policy in ("report", "retry", "ask")),
    tool(name="pay_approved", approval=True)(pay),
    grind,
    block,
    crash,
]


def team(model, *others: Agent) -> Team:
    clerk = Agent("clerk", tools=TOOLS, workers=[other.name for other in others])
    return Team(clerk, *others, model=model)


def model_of(emulator):
    return emulator.model(retries=Retries(first_wait=0.01))


def obey(request):
    """Calls the tool that "TOOL FOLDER" names, and repeats its result."""
    if request.results:
        return " | ".join(result.text for result in request.results)
    name, _, folder = request.last.text.rpartition("Your task: ")[2].partition(" ")
    return call(name, folder=folder) if folder else f"You said {name}."


async def actor(runtime, role):
    return next(one for one in (await runtime.status()).actors if one.role == role)


async def strike(runtime, role, how=signal.SIGKILL):
    await runtime.ready()
    victim = await actor(runtime, role)
    os.kill(victim.pid, how)
    return victim
