"""The part of the chaos run that changes a deployment's release while its actors are killed."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from callboard import Conflict, Context, Runtime
from callboard.team.context import Hook


def noting(release: str, file: Path) -> Hook:
    async def note(ctx: Context, _: object, proceed: Callable[[], Awaitable[Any]]) -> Any:
        with file.open("a") as lines:
            lines.write(f"{ctx.conversation_id} {ctx.turn} {release}\n")
        return await proceed()

    return note


def turns_mixed(noted: str, never_parked: set[str]) -> int:
    releases = defaultdict(set)
    for conversation, turn, release in map(str.split, noted.splitlines()):
        releases[conversation, turn].add(release)
    return sum(
        len(found) > 1 for (conversation, _), found in releases.items() if conversation in never_parked
    )


class Releaser:
    """Takes turns at a deploy, a trial, its promotion and a rollback. Some launchers are cut off."""

    def __init__(self, runtime: Runtime, launcher: Callable[[str], Runtime], seed: int) -> None:
        self._runtime, self._launcher, self._random = runtime, launcher, random.Random(seed)

    async def run(self, changes: int) -> None:
        for number in range(1, changes + 1):
            name, step = f"v{number + 1}", number % 4
            if step in (1, 2):
                deploying = self._launcher(name).deploy(release=name, traffic=50 if step == 2 else None)
                with suppress(TimeoutError):
                    await asyncio.wait_for(
                        deploying, self._random.choice([None, self._random.uniform(5, 15)])
                    )
            else:
                with suppress(Conflict):  # The launcher before was cut off too early.
                    await (self._runtime.promote() if step == 3 else self._runtime.rollback())
            while any(
                one.state in ("starting", "retiring") for one in (await self._runtime.status()).releases
            ):
                await asyncio.sleep(0.5)
