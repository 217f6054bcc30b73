"""A wrong team fails at construction and names the culprit."""

import functools
import re
import sqlite3
import subprocess
import sys
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from callboard import (
    Agent,
    Context,
    Handoff,
    Limits,
    Model,
    Placement,
    Runtime,
    StoreError,
    Team,
    TeamError,
    Worker,
    filters,
    tool,
)
from callboard.testing import call, script, transfer


def lookup(order: str):
    return order


def team(*agents):
    return Team(*agents, model="m")


def takes_connection(db: sqlite3.Connection): ...
def takes_anything(*things: int): ...
def takes_untyped_context(ctx, order: str): ...
def takes_unknown(order: "Nowhere"): ...  # noqa: F821
def transfer_to_b(): ...
def yields():
    yield 1


WRONG = {
    "'a'.* hands off to 'biling'.*Did you mean 'billing'": lambda: team(
        Agent("a", handoffs=["biling"]), Agent("billing")
    ),
    "assigns work to 'x', which is not in the team": lambda: team(Agent("a", workers=["x"])),
    "Two agents are named 'a'": lambda: team(Agent("a"), Agent("a")),
    "'front desk' and 'front_desk'": lambda: team(Agent("front desk"), Agent("front_desk")),
    "'café' and 'cafe'": lambda: team(Agent("café"), Agent("cafe")),
    "cannot be named 'user'": lambda: team(Agent("user")),
    "at least one agent": team,
    "made of agents": lambda: team([Agent("a")]),
    "'a'.* has no model": lambda: Team(Agent("a")),
    "needs a name": lambda: Agent(""),
    "hands off to itself": lambda: Agent("a", handoffs=["a"]),
    "handoffs must be a list": lambda: Agent("a", handoffs="b"),
    "handoffs must be agents' names or Handoff": lambda: Agent("a", handoffs=[Agent("b")]),
    "the tool 'lookup' and the tool 'lookup'": lambda: Agent("a", tools=[lookup, lookup]),
    "the tool 'transfer_to_b' and the handoff to 'b'": lambda: Agent(
        "a", tools=[transfer_to_b], handoffs=["b"]
    ),
    "'a'.*'takes_connection'.*`db: sqlite3.Connection`": lambda: Agent("a", tools=[takes_connection]),
    r"'takes_anything'.*\*things": lambda: tool(takes_anything),
    "write `ctx: Context`": lambda: tool(takes_untyped_context),
    "'takes_unknown'.*Nowhere": lambda: tool(takes_unknown),
    "'yields' is a generator": lambda: tool(yields),
    "A lambda has no name": lambda: tool(lambda: 1),
    "on_crash must be one of 'report', 'retry', 'ask'": lambda: tool(lookup, on_crash="again"),
    "no option aproval": lambda: tool(lookup, aproval=True),
    "asks for 'args'.*order, ctx": lambda: tool(lookup, approval=lambda args: True),
    "shares 'lokup'.*Did you mean 'lookup'": lambda: Agent(
        "a", tools=[lookup], workers=[Worker("b", share=["lokup"])]
    ),
    r"call the filter to make it, as in filters.nest\(": lambda: Handoff("b", filter=filters.nest),
    "input must be a pydantic model": lambda: Handoff("b", input=dict),
    "not a regular expression": lambda: filters.redact("("),
    "at least 1": lambda: filters.last(0),
    "model_calls must be a whole number": lambda: Limits(model_calls=None),
    "seconds must be a finite": lambda: Limits(seconds=float("inf")),
    "replicas must be a whole number": lambda: Agent("a", replicas=0),
    "placement must be Placement": lambda: Agent("a", placement={"gpus": 1}),
    "gpus must be a finite number of at least 0": lambda: Placement(gpus=-1),
    "the resource 'disk' must be a finite number": lambda: Placement(resources={"disk": "ssd"}),
    "the label 'zone' must be text": lambda: Placement(labels={"zone": 1}),
    "resources must be a dict": lambda: Agent("a", resources=[lookup]),
    "state='chain'": lambda: Model("m", api="chat", state="chain"),
    "hosted tools, which need": lambda: Team(
        Agent("a", tools=[{"type": "web_search"}]), model=Model("m", api="chat")
    ),
    "write the hook 'lookup' as `async def": lambda: Agent("a", hooks=[lookup]),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_declaration_is_refused(message):
    with pytest.raises(TeamError, match=message):
        WRONG[message]()


@pytest.mark.parametrize("store", ["mysql://user:secret@host/db", ":memory:"])
def test_a_store_that_is_neither_a_file_nor_postgres_is_refused(store):
    with pytest.raises(StoreError, match="SQLite file or a postgresql") as refusal:
        Runtime(team(Agent("a")), store=store)
    assert "secret" not in str(refusal.value)


class Address(BaseModel):
    city: str


def test_a_schema_comes_from_annotations_and_the_docstring():
    @tool
    def ship(
        ctx: Context, to: Address, json: Annotated[int, Field(gt=0)], _speed: Literal["slow", "fast"] = "slow"
    ):
        """Ship a parcel.

        Args:
            json: Its weight.
        """

    schema = ship.parameters.schema
    assert ship.description == "Ship a parcel."
    assert schema["required"] == ["to", "json"]
    assert schema["properties"]["json"] == {
        "description": "Its weight.",
        "exclusiveMinimum": 0,
        "type": "integer",
    }
    parsed = ship.parameters.parse('{"to": {"city": "Oslo"}, "json": 2}')
    assert parsed == {"to": Address(city="Oslo"), "json": 2, "_speed": "slow"}


def test_a_partial_hides_what_it_has_fixed_and_a_tool_stays_callable():
    def price(item: str, currency: str):
        return f"{item} in {currency}"

    fixed = tool(functools.partial(price, currency="EUR"))
    assert (fixed.name, list(fixed.parameters.schema["properties"])) == ("price", ["item"])
    assert fixed("tea") == "tea in EUR"


def test_names_in_any_script_work(rehearse, emulator):
    def 注文を調べる(番号: str):
        return f"注文 {番号}"

    names = ["請求", "配送", "Служба поддержки", "x" * 64]
    agents = [Agent("受付", handoffs=names), *(Agent(name, tools=[注文を調べる]) for name in names)]
    replies = {
        "受付": [transfer("配送")],
        "配送": [lambda r: call(r.tools[0], 番号="7"), lambda r: r.last.text],
    }
    reply = rehearse(team(*agents), script(replies)).send("こんにちは")
    assert (reply.agent, reply.text) == ("配送", "注文 7")
    offered = emulator.requests[0].tools
    assert len(set(offered)) == 4
    assert all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in offered)


@pytest.mark.slow
def test_importing_callboard_imports_neither_ray_nor_openai():
    program = "import sys, callboard; print(sorted({'ray', 'openai'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
