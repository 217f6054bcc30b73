"""A seeded run in which code directs the team: a fan-out, a race, a session, a timer and an approval."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from simulated_desk import Model, World
from simulated_tools import ask, gated, report, retry

from callboard import Agent, Team, ToolFailed, Worker, WorkerFailed, workflow
from callboard.models.view import ModelError


class FlakyModel(Model):
    async def complete(self, model, prompt, listener):
        if prompt.agent == "stuck":
            await asyncio.sleep(10_000)
        if prompt.view[-1].text.endswith("hopeless"):
            await self.world.moment(boundary=True)
            raise ModelError("It is down.", code="unavailable")
        return await super().complete(model, prompt, listener)


class WorkflowWorld(World):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.model = FlakyModel(self)

    def _team(self):
        tools = [report, retry, ask, gated]

        @workflow(workers=[Worker("helper", retries=1), "stuck"], tools=tools)
        async def front(ctx, message):
            async def branch(name):
                with suppress(WorkerFailed):
                    first = await ctx.assign("helper", f"{message} {name}")
                    second = await ctx.assign("helper", f"{message} again {name}", session=name)
                    return f"{name}: {first}, {second}"
                return f"{name} failed"

            await ctx.say("Starting")
            found = [await one for one in asyncio.as_completed(map(branch, ("x", "y", "hopeless")))]
            # A replay that took the results in another order would diverge here.
            order = "".join(one[0] for one in found)
            racers = (
                ctx.assign("stuck", message),
                ctx.call("report", label=f"9 {message} {order}"),
                ctx.sleep(800),
            )
            (winner,), losers = await asyncio.wait(
                map(asyncio.create_task, racers), return_when=asyncio.FIRST_COMPLETED
            )
            for task in losers:
                task.cancel()
            with suppress(ToolFailed):
                winner.result()
            await ctx.sleep(0.5 if self.seed % 2 else 8)  # The longer one outlasts its stay in memory.
            with suppress(ToolFailed):
                found.append(await ctx.call("gated", label=f"{self.seed % 10} {message}"))
            return " | ".join(sorted(found))

        self.limits = replace(self.limits, model_calls=100)
        return Team(
            front, Agent("helper", tools=tools[:1]), Agent("stuck"), model="simulated", limits=self.limits
        )

    def check(self):
        super().check()
        tasks = Counter((id, event.target, event.text) for id, event in self.events("assignment"))
        assert set(tasks.values()) <= {1}, "an assignment was given twice"
        said = Counter((id, event.turn) for id, event in self.events("message") if event.text == "Starting")
        assert set(said.values()) <= {1}
