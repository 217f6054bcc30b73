"""A job that was cancelled does nothing more, also if its `Stop` is lost, or its code will not hear of it."""

import asyncio
from contextlib import suppress

import pytest
from helpers import until

from callboard import Agent, StoreError
from callboard.actors.agent import AgentActor
from callboard.cluster.links.link import Link
from callboard.journal.base import Rejected
from callboard.messages.agent_frames import Forget, Stop
from callboard.supervisor.storage.cache import ConversationCache


class Hold:
    """Keeps the first job before its model call, for which it has the permit."""

    def __init__(self, *, is_deaf=False):
        self.is_deaf, self.task, self.release = is_deaf, None, asyncio.Event()

    async def chat(self, start):
        async def hold_the_first(ctx, text):
            if not self.task:
                self.task = asyncio.current_task()
                with suppress(*[asyncio.CancelledError] * self.is_deaf):
                    await self.release.wait()

        agent = Agent("desk", input_guardrails=[hold_the_first])
        chat = (await start(agent, play=lambda one: f"re {one.last.text}")).conversation()
        await chat.post("first")
        await until(lambda: self.task is not None)
        return chat


@pytest.mark.parametrize("is_deaf", [False, True])
async def test_the_next_job_of_its_session_ends_it(start, emulator, monkeypatch, is_deaf):
    def lose_stops(actor, uplink, frame, receive=AgentActor.receive):
        if not isinstance(frame, Stop | Forget):
            receive(actor, uplink, frame)

    monkeypatch.setattr(AgentActor, "receive", lose_stops)
    chat = await (hold := Hold(is_deaf=is_deaf)).chat(start)
    await chat.cancel()
    assert (await chat.send("second")).text == "re second"
    hold.release.set()
    await until(hold.task.done)
    await chat.send("third")
    assert [one.last.text for one in emulator.requests] == ["second", "third"]
    assert emulator.requests[-1].texts("assistant") == ["re second"]


async def test_it_calls_no_model_while_its_link_is_down(start, emulator, monkeypatch):
    links, may_connect = [], asyncio.Event()
    may_connect.set()

    async def connect_late(link, attempt, connect=Link._connect):
        if link._party == "agent":
            links.append(link)
            await may_connect.wait()
        await connect(link, attempt)

    monkeypatch.setattr(Link, "_connect", connect_late)
    chat = await (hold := Hold()).chat(start)
    may_connect.clear()
    await links[0].close()
    links[0].restart()
    await chat.cancel()
    hold.release.set()
    await asyncio.wait([hold.task], timeout=0.5)
    may_connect.set()
    await until(hold.task.done)
    assert emulator.requests == []


async def test_it_is_stopped_if_its_conversation_is_set_aside_with_the_stop_unsent(start, monkeypatch):
    def reject_the_cancel(cache, writes, write=ConversationCache._write_all):
        if len(rejected) < 2 and any(one.conversation for one in writes):  # Among the others, and alone.
            rejected.append(writes)
            raise Rejected("The store rejects its row.")
        write(cache, writes)

    rejected = []
    chat = await (hold := Hold()).chat(start)
    monkeypatch.setattr(ConversationCache, "_write_all", reject_the_cancel)
    with pytest.raises(StoreError):
        await chat.cancel()
    await until(hold.task.done, 10)
