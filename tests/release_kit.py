"""Releases on inline actors."""

from dataclasses import replace

from helpers import echo, until

from callboard import (
    Agent,
    Price,
    Runtime,
    Team,
    Worker,
    tool,
)
from callboard.cluster.inline import InlineHost
from callboard.messages.releases import new_release
from callboard.testing import assign, call, faults, transfer


class Desk:
    """A runtime to which releases are added. Each one's agents say which it is."""

    def __init__(self, start, emulator, store):
        self._start, self._emulator, self._store = start, emulator, store
        self.is_held, self.holding = True, 0

    def agents(self, name, **options):
        async def hold() -> str:
            self.holding += 1
            await until(lambda: not self.is_held)
            return f"held by {name}"

        tools = [hold, tool(lambda: f"paid by {name}", name="pay", approval=True)]
        later = Worker(f"clerk-{name}", background=True)
        desk = Agent("desk", instructions=name, tools=tools, handoffs=["billing"], workers=[later], **options)
        return (
            desk,
            Agent("billing", instructions=name),
            Agent(f"clerk-{name}", instructions=name, tools=[hold]),
        )

    @staticmethod
    def play(request):
        if request.agent.startswith("clerk"):
            return echo(request) or call("hold")
        if request.agent == "billing" or request.last.text.startswith(("hi", "[Note")):
            return request.instructions
        if request.results:
            return (
                transfer("billing") if request.agent == "desk" and "held" in echo(request) else echo(request)
            )
        if request.last.text == "fail":
            return faults.quota()
        return (
            assign(f"clerk-{request.instructions}", "hold")
            if request.last.text == "later"
            else call("pay" if request.last.text == "pay" else "hold")
        )

    async def open(self, *agents):
        self.runtime = await self._start(Agent("none"), play=self.play, runtime={"shards": 2})
        self.manager = self.runtime._open.manager
        await self.deploy("v1", *agents)
        await self.settles_on("v1")

    async def add(self, name, *agents, traffic=None, limits=None, **settings):
        model = self._emulator.model(price=Price(1, 1))
        team = Team(*(agents or self.agents(name)), name="none", model=model, limits=limits)
        plan = await Runtime(team, store=self._store, shards=2, **settings)._plan(InlineHost())
        self.manager.releases.add(replace(plan, release=(id := new_release(name))), InlineHost(), traffic)
        return id

    async def deploy(self, *args, **options):
        id = await self.add(*args, **options)
        await until(lambda: self.manager.releases.has_outcome(id))

    async def settles_on(self, *names):
        async def is_settled():
            return {one.release for one in (await self.runtime.status()).actors if one.role == "agent"} == {
                *names
            }

        await until(is_settled)

    async def say(self, text="hi", id=None):
        reply = await self.runtime.conversation(id).send(text)
        return reply.text, reply.release
