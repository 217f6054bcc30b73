"""Scripted leads and workers whose replies a test can hold back."""

import asyncio

from helpers import until

from callboard.testing import call


class Held:
    """A reply that is given only after `release`."""

    def __init__(self, reply):
        self.reply, self.is_asked, self._is_released = reply, False, False

    async def give(self):
        self.is_asked = True
        while not self._is_released:
            await asyncio.sleep(0.01)
        return self.reply

    async def asked(self):
        await until(lambda: self.is_asked)

    def release(self):
        self._is_released = True


class Crew:
    """Each agent's replies in order. Once they run out, it repeats what it was last told."""

    def __init__(self, **replies):
        self.replies = replies

    async def __call__(self, request):
        if not self.replies.get(request.agent):
            return " | ".join(one.text for one in request.results) or request.last.text.rpartition("]\n")[2]
        reply = self.replies[request.agent].pop(0)
        return await reply.give() if isinstance(reply, Held) else reply(request) if callable(reply) else reply

    def add(self, agent, *replies):
        self.replies.setdefault(agent, []).extend(replies)


def message(worker, text):
    return call("message_worker", worker=worker, text=text)


def check(worker):
    return call("check_worker", worker=worker)


def ask(question):
    return call("ask_assigner", question=question)


def times_seen(request, text):
    return sum(one.text.count(text) for one in request.seen)
