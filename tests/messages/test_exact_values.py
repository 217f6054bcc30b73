"""A value of any type arrives as it left: through the codec, and through a team that is killed halfway."""

import asyncio
import dataclasses
import enum
import math
import random
import re
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Interface, IPv6Network
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from generated_values import Generator, fingerprint
from helpers import slow
from pydantic import (
    BaseModel,
    Field,
    HttpUrl,
    PostgresDsn,
    PrivateAttr,
    RootModel,
    SecretStr,
    ValidationError,
    field_validator,
)

from callboard import Agent, Runtime, Team, TurnFailed, tool, workflow
from callboard.messages import exact_json
from callboard.messages.typed.carrying import adapter_of, as_json, parse, read
from callboard.messages.typed.exact_form import CLASSES, exact_form
from callboard.testing import replay

BERLIN = ZoneInfo("Europe/Berlin")
LONG = "1.234567890123456789"


def carried(kind, value):
    return read(adapter_of(kind), as_json(value), exact_form(value))


class Colour(enum.Enum):
    RED = (1, 0, 0)


class Point(NamedTuple):
    x: Decimal
    y: date


@dataclasses.dataclass(frozen=True)
class Slot:
    start: datetime


class Doubled(BaseModel):
    number: int
    hidden: str = Field("", exclude=True)

    @field_validator("number")
    @classmethod
    def double(cls, number):
        return 2 * number


class Host(BaseModel, extra="allow"):
    address: IPv4Address
    page: HttpUrl
    since: datetime


@pytest.mark.parametrize("is_annotated", [True, False])
@pytest.mark.parametrize(
    "value",
    [
        datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=BERLIN),
        datetime(2027, 1, 1, tzinfo=timezone(timedelta(hours=5, minutes=45))),
        time(9, tzinfo=UTC),
        timedelta(days=-1, microseconds=7),
        Decimal("1.10"),
        Fraction(1, 3),
        Path("a/b"),
        UUID(int=7),
        {1: (math.inf, 2**80), "1": frozenset({Decimal(1)})},
        OrderedDict(b=deque([1]), a=Counter("aa")),
        Colour.RED,
        Point(Decimal(LONG), date(2027, 1, 1)),
        Slot(datetime(2027, 3, 25, 9, tzinfo=BERLIN)),
        Doubled(number=1, hidden="kept"),
        RootModel[list[Decimal]]([Decimal(LONG)]),
        Host(
            address="10.0.0.1",
            page="https://example.com",
            since=datetime(2027, 1, 1, tzinfo=BERLIN),
            more=(1,),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_arrives_as_it_left(value, is_annotated):
    CLASSES.clear()
    form = exact_form(value)
    CLASSES.clear()  # As in another process.
    arrived = read(adapter_of(type(value) if is_annotated else Any), as_json(value), form)
    assert fingerprint(arrived) == fingerprint(value)


@pytest.mark.parametrize("seed", range(10))
def test_generated_values_arrive_as_they_left(seed):
    generator = Generator(random.Random(seed))
    for _ in range(15):
        kind, make = generator.type()
        for value in (make(), make()):
            assert fingerprint(carried(kind, value)) == fingerprint(value), kind


def test_json_from_outside_keeps_its_digits_wherever_it_meets_a_decimal():
    class Order(BaseModel, strict=True):
        lines: dict[str, list[Decimal | None]]
        due: date
        count: int
        rate: float
        other: Any

    text = '{"lines": {"a": [#, 1.10]}, "due": "2027-01-01", "count": 3, "rate": 0.10, "other": #}'
    text = text.replace("#", LONG)
    order = parse(adapter_of(Order), text)
    assert [str(one) for one in order.lines["a"]] == [LONG, "1.10"]
    assert (type(order.rate), order.other * 2, Decimal(str(order.other))) == (
        float,
        float(LONG) * 2,
        Decimal(LONG),
    )
    with pytest.raises(ValidationError):
        parse(adapter_of(Order), text.replace("3,", '"3",'))
    assert parse(adapter_of(int), "9007199254740993.0") == 9007199254740993
    assert exact_json.dumps(exact_json.loads(text)) == text


def test_a_subclass_that_the_receiver_lacks_is_refused_and_a_renamed_class_is_not():
    class Payment(BaseModel):
        cents: int

    class CardPayment(Payment):
        digits: str

    def without_its_class(value):
        return read(adapter_of(Payment), as_json(value), exact_form(value).replace("Payment", "Gone"))

    assert without_its_class(Payment(cents=1)) == Payment(cents=1)
    with pytest.raises(ValidationError, match="would lose its field 'digits'"):
        without_its_class(CardPayment(cents=1, digits="0017"))


def test_a_secret_is_not_stored_and_cannot_be_taken_for_its_asterisks():
    class Account(BaseModel):
        name: str
        password: SecretStr

    account = Account(name="Ann", password="hunter2")
    assert "hunter2" not in as_json(account) + exact_form(account)
    arrived = carried(Account, account)
    assert arrived.name == "Ann" and "**********" in repr(arrived) + arrived.model_dump_json()
    with pytest.raises(ValueError, match="secret is not stored"):
        f"Bearer {arrived.password.get_secret_value()}"


def test_a_zone_without_a_name_is_refused():
    class Summer(tzinfo):
        def utcoffset(self, moment):
            return moment and timedelta(hours=moment.month // 6)

        def dst(self, moment):
            return None

    with pytest.raises(ValueError, match="has no name"):
        exact_form(datetime(2027, 1, 1, tzinfo=Summer()))


def team_for(seed):
    """The value goes to tools, a worker and the caller, and comes from them and from a webhook."""
    generator = Generator(random.Random(seed))
    box, make = generator.model(depth=3)
    value = make()
    expected = fingerprint(value)

    def check(arrived, where):
        assert fingerprint(arrived) == expected, where
        return arrived

    def echo(given: box) -> box:
        return check(given, "in the tool")

    @tool(approval=True)
    def gated(given: box) -> box:
        return check(given, "after the approval")

    @tool(deferred=True, result=box)
    def outside() -> str:
        return "reference"

    @workflow
    async def inner(ctx, given: box) -> box:
        return check(given, "in the worker")

    @workflow(tools=[echo, gated, outside], workers=["inner"])
    async def outer(ctx, message) -> box:
        check(await ctx.call(echo, given=value), "from the tool")
        check(await ctx.assign("inner", value), "from the worker")
        check(await ctx.call(gated, given=value), "from the approved tool")
        return check(await ctx.call(outside), "from the webhook")

    return Team(outer, inner, Agent("unused"), model="any", name="values"), value


@pytest.mark.parametrize("seed", [*range(6), *slow(*range(6, 40))])
async def test_generated_values_outlive_restarts_and_a_replay(seed, store):
    team, value = team_for(seed)
    async with Runtime(team, address="inline", store=store) as runtime:
        (approval,) = (await runtime.conversation("c").send("Go")).approvals
    async with Runtime(team, address="inline", store=store) as runtime:
        await runtime.conversation("c").decide(approval.id, approve=True)
    async with Runtime(team, address="inline", store=store) as runtime:
        reply = await runtime.resolve("reference", value)
    assert fingerprint(reply.output) == fingerprint(value)
    report = await asyncio.to_thread(replay, team, store=store)
    assert not report.changed, str(report)


class Cart(BaseModel):
    items: deque[int] = deque()
    _discount: Any = PrivateAttr(default=0)
    _api_key: str = PrivateAttr(default_factory=lambda: "from the environment")


class Order(BaseModel):
    cart: Cart


def discounted(discount):
    cart = Cart(items=deque([1], maxlen=2))
    cart._discount = discount
    return cart


def marked_slot():
    slot = Slot(datetime(2027, 1, 1))
    object.__setattr__(slot, "mark", Decimal("1.10"))
    return slot


async def through_a_tool(start, value, kind=Any):
    """What the tool got, and what the workflow got back."""
    seen = []

    def give_back(it):
        seen.append(it)
        return it

    give_back.__annotations__ = {"it": kind, "return": kind}

    @workflow(tools=[give_back])
    async def flow(ctx, text):
        seen.append(await ctx.call(give_back, it=value))

    await (await start(flow)).conversation().send("Go")
    return seen


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (discounted(Decimal("0.10")), Any),
        (Order(cart=discounted(5)), Order),
        (marked_slot(), Slot),
        (deque([1, 2], maxlen=2), Any),
        (deque([1, 2], maxlen=2), deque[int]),
        (defaultdict(list, a=[1]), Any),
        (HttpUrl("https://example.com/a"), Any),
        ([PostgresDsn("postgres://a,b/c")], Any),
        ({"a": IPv4Address("10.0.0.1"), "b": IPv6Network("::/64")}, Any),
        (IPv4Interface("10.0.0.1/8"), Any),
        (bytearray(b"abc"), Any),
        (re.compile("a", re.IGNORECASE), Any),
    ],
    ids=repr,
)
async def test_what_json_hides_arrives_too(start, value, kind):
    for arrived in (seen := await through_a_tool(start, value, kind)):
        assert (arrived, repr(arrived)) == (value, repr(value))
        assert getattr(arrived, "mark", None) == getattr(value, "mark", None)
    assert len(seen) == 2


async def test_a_private_attribute_that_cannot_travel_is_refused(start):
    with pytest.raises(TurnFailed, match=r"Cart\._discount would be lost"):
        await through_a_tool(start, Order(cart=discounted(threading.Lock())))


def test_a_private_key_that_the_class_fetches_is_not_stored():
    assert "from the environment" not in exact_form(discounted(1))
