"""Tools as people write them: what they say, what they import, and where they stand."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import threading
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from typing_extensions import Doc, TypedDict

from callboard import Agent, Team, TeamError, tool, workflow
from callboard.testing import call

if TYPE_CHECKING:
    from decimal import Decimal
    from sqlite3 import Connection

    from callboard import Context


class Parcel(BaseModel):
    grams: Annotated[int, "With its box"]


def test_strings_in_annotated_describe_parameters_fields_and_the_result():
    @tool
    def ship(
        airport: Annotated[str, "An IATA code", Field(max_length=3)],
        stops: list[Annotated[str, Doc("A city")]] | None,
        speed: Literal["slow", "fast"],
        cents: Annotated[int, "In cents"],
        parcel: Parcel,
    ) -> Annotated[int, "the days it takes"]:
        """Ship it.

        Args:
            cents: The price.
        """

    schema = ship.parameters.schema
    described = {name: field.get("description") for name, field in schema["properties"].items()}
    assert described == {
        "airport": "An IATA code",
        "stops": "A city",
        "speed": None,
        "cents": "The price.\nIn cents",
        "parcel": None,
    }
    assert schema["properties"]["airport"]["maxLength"] == 3
    assert schema["$defs"]["Parcel"]["properties"]["grams"]["description"] == "With its box"
    assert ship.description == "Ship it.\n\nReturns: the days it takes"


@pytest.mark.parametrize(
    ("parameters", "rest"),
    [
        (
            "Args:\n    account: Its\n        number.\n\n",
            "Returns:\n    Cents.\n\nExamples:\n    >>> balance('7')\n\nNotes:\n    Private.\n\nAsk first.",
        ),
        (
            "Parameters\n----------\naccount : str\n    Its\n    number.\n\n",
            "Returns\n-------\nint\n    Cents.\n\nNotes\n-----\nPrivate.",
        ),
        (":param account: Its\n    number.\n:type account: str\n", ":returns: Cents.\n\n.. note:: Private."),
    ],
    ids=["Google", "NumPy", "Sphinx"],
)
def test_a_docstring_loses_nothing_but_its_list_of_parameters(parameters, rest):
    def balance(account: str): ...

    balance.__doc__ = f"Read a balance.\n\n{parameters}{rest}"
    made = tool(balance)
    assert made.description == f"Read a balance.\n\n{rest}"
    assert made.parameters.schema["properties"]["account"]["description"] == "Its\nnumber."


def test_names_for_type_checkers_are_needed_only_in_the_schema():
    def price(database: Connection, ctx: Context, item: str) -> Decimal: ...

    made = tool(functools.partial(price, database=None))
    assert (made.parameters.names, made.parameters.context) == (["item"], "ctx")
    with pytest.raises(TeamError, match=r"'Connection' is not defined.*'database'.*TYPE_CHECKING"):
        tool(price)


LOCK = threading.Lock()


class Shop:
    def __init__(self, name, most=10):
        self.name, self.most = name, most

    @tool(approval=lambda self, count: count > self.most)
    async def order(self, ctx: Context, count: int) -> str:
        """Order tea."""
        with LOCK:
            return f"{self.name} ordered {count}"

    @tool
    @classmethod
    def kind(cls) -> str:
        return cls.__name__

    @tool
    @staticmethod
    def double(n: int) -> int:
        return 2 * n


class Kiosk(Shop):
    pass


def test_a_method_runs_on_its_own_instance(rehearse, emulator):
    north, south = Shop("North"), Kiosk("South", most=1)
    tools = [north.order, tool(south.order, name="order_south"), Kiosk.kind, south.double]
    calls = [call("order", count=5), call("order_south", count=5), call("kind"), call("double", n=2)]
    chat = rehearse(Team(Agent("a", tools=tools), model="m"), a=[calls, "Done."], strict=True)
    (approval,) = chat.send("go").approvals
    assert approval.tool == "order_south"
    chat.decide(approval.id, approve=True)
    assert emulator.requests[-1].texts("result") == ["North ordered 5", "South ordered 5", "Kiosk", "4"]
    assert (south.kind(), south.double(4), north.order.parameters.names) == ("Kiosk", 8, ["count"])


async def test_a_method_travels_by_name_with_its_instance_and_its_terms():
    arrived = pickle.loads(pickle.dumps(tool(Shop("North").order, name="other", timeout=5)))
    assert (arrived.name, arrived.timeout, arrived.approval(count=11)) == ("other", 5, True)
    assert await arrived(None, 2) == "North ordered 2"


def test_a_method_without_an_instance_is_refused():
    with pytest.raises(TeamError, match="'order' is a method, so take it from an instance"):
        Agent("a", tools=[Shop.order])


@dataclasses.dataclass
class Box:
    grams: Annotated[int, "When empty"]


class Label(TypedDict):
    street: Annotated[str, "With its number"]


def test_no_description_of_a_parameter_or_a_field_is_lost():
    @tool
    def pack(box: Box, label: Label, x: int, y: Annotated[int, Field(description="Upwards")]):
        """Pack.

        Parameters
        ----------
        x, y : int
            In centimetres.
        """

    schema = pack.parameters.schema
    assert schema["$defs"]["Box"]["properties"]["grams"]["description"] == "When empty"
    assert schema["$defs"]["Label"]["properties"]["street"]["description"] == "With its number"
    assert [schema["properties"][name]["description"] for name in "xy"] == [
        "In centimetres.",
        "Upwards\nIn centimetres.",
    ]


def test_a_cached_method_does_not_ask_the_model_for_self():
    class Rates:
        @tool
        @functools.cache  # noqa: B019
        def rate(self, currency: str) -> str:
            return currency

    assert (Rates().rate.parameters.names, Rates().rate(currency="EUR")) == (["currency"], "EUR")


def weigh(ctx: Context) -> Parcel:
    return Parcel(grams=5)


def test_a_workflow_gets_a_typed_result_although_context_is_imported_only_for_type_checkers(rehearse):
    @workflow(tools=[weigh])
    async def ship(ctx, message):
        return repr(await ctx.call(weigh))

    assert rehearse(Team(ship)).send("Go").text == "Parcel(grams=5)"
