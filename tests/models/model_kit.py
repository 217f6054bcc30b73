"""Plays the agent's part towards a ModelClient."""

import json
from dataclasses import dataclass, field

import pytest

from callboard.messages.transcript import Entry
from callboard.models.client import ModelClient
from callboard.models.view import Cursor, FunctionCall, Output, Prompt, Result, ToolSpec
from callboard.team.model import Model, Retries

QUICK = Retries(first_wait=0.001)
LOOKUP = ToolSpec(
    "lookup",
    "Find an order.",
    {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]},
)

MODES = {
    "chat": {"api": "chat"},
    "messages": {"api": "messages"},
    "local": {"state": "local"},
    "chain": {"state": "chain"},
    "conversation": {"state": "conversation"},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
both_apis = pytest.mark.parametrize("api", ["responses", "chat"])
every_api = pytest.mark.parametrize("api", ["responses", "chat", "messages"])
server_states = pytest.mark.parametrize("state", ["chain", "conversation"])


def in_order(*replies):
    remaining = iter(replies)
    return lambda request: next(remaining)


def user(text, **fields):
    return Entry(role="user", text=text, **fields)


def assistant(text, **fields):
    return Entry(role="assistant", author="triage", text=text, **fields)


def answered_call(id, arguments="{}"):
    return [
        Output(calls=(FunctionCall(id=id, name="lookup", arguments=arguments),)),
        Result(call=id, text="shipped"),
    ]


def sse(*events):
    return b"".join(b"data: " + json.dumps(event).encode() + b"\n\n" for event in events)


@dataclass
class Screen:
    """What a person watching the stream would see."""

    deltas: list[str] = field(default_factory=list)
    resets: int = 0

    def text(self, delta):
        self.deltas.append(delta)

    def reasoning(self, delta):
        pass

    def reset(self):
        self.deltas.clear()
        self.resets += 1

    @property
    def shown(self):
        return "".join(self.deltas)


@dataclass
class Session:
    client: ModelClient
    model: Model
    view: list = field(default_factory=list)
    cursor: Cursor | None = None
    screen: Screen = field(default_factory=Screen)

    async def step(self, *items, **prompt):
        """One model call. Its calls are answered, ready for the next."""
        self.view += items
        self.screen = Screen()
        fields = {"agent": "billing", "instructions": "Be brief.", "tools": [LOOKUP], **prompt}
        completion = await self.client.complete(
            self.model, Prompt(view=tuple(self.view), cursor=self.cursor, **fields), self.screen
        )
        assert self.screen.shown == completion.output.text
        self.view += [
            completion.output,
            *(Result(call=c.id, text="shipped") for c in completion.output.calls),
        ]
        self.cursor = completion.cursor
        return completion

    async def say(self, text="Hello", **prompt):
        """A whole turn."""
        completion = await self.step(user(text), **prompt)
        while completion.output.calls:
            completion = await self.step(**prompt)
        return completion
