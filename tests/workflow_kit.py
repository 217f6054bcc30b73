"""Workers whose answers a test lets through one at a time, and a tool that notes each time it runs."""

import asyncio
from collections import defaultdict

from helpers import until

from callboard import Context, tool


def task_of(request):
    return next(text for text in reversed(request.texts("user")) if "Your task: " in text).partition(
        "Your task: "
    )[2]


class Workers:
    """Plays every model. A task that starts with "?" is answered only after `release`."""

    def __init__(self):
        self.tasks, self._released, self.replies = [], set(), defaultdict(list)

    async def __call__(self, request):
        self.tasks.append(task := task_of(request))
        number = self.tasks.count(task)
        while task.startswith("?") and not self._released & {task, (task, number)}:
            await asyncio.sleep(0.01)
        return self.replies[task].pop(0) if self.replies[task] else f"did {task}"

    def release(self, *tasks):
        self._released.update(tasks)

    async def asked(self, *tasks):
        await until(lambda: all(self.tasks.count(task) >= tasks.count(task) for task in tasks))


def effect(runs, name="act", **terms):
    async def act(ctx: Context, what: str) -> str:
        runs.append(what)
        return f"acted {what}"

    return tool(act, name=name, **terms)


async def statuses(chat):
    return {one.task: one.status for one in await chat.assignments()}


async def reach(chat, **wanted):
    """Waits until so many assignments have each status."""

    async def reached():
        found = [one.status for one in await chat.assignments()]
        return all(found.count(status) == count for status, count in wanted.items())

    await until(reached)
