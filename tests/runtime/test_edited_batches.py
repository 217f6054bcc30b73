"""A batch never passes off an earlier team's answers as the present one's."""

import os
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel

from callboard import Agent, Conflict, Item, Team, tool
from callboard.team.digest import digest_of
from callboard.testing import call, faults

TEAM = """
from callboard import *
from pydantic import BaseModel

LABELS = ("billing", "shipping")

class Label(BaseModel):
    name: str

def normal(text):
    return text.lower() in {"a", "b", "c"}

def look_up(order: str, limit: int = 3):
    return normal(order), LABELS

team = Team(
    Agent("a", instructions="Label.", tools=[look_up], handoffs=[Handoff("b", filter=filters.redact("x"))]),
    Agent("b", output=Label),
    model=Model("m", settings={"temperature": 0}, timeout=5),
    limits=Limits(model_calls=9),
)
"""


def digest(code):
    exec(compile(code, "desk.py", "exec"), names := {"__name__": "desk"})
    return digest_of(names["team"])


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("Label.", "Label it.", True),
        ('"shipping"', '"other"', True),
        ("name: str", "name: int", True),
        ("lower", "upper", True),
        ("= 3", "= 4", True),
        ('redact("x")', 'redact("y")', True),
        ('Model("m"', 'Model("n"', True),
        (": 0}", ": 1}", True),
        ("timeout=5", "timeout=9, base_url='http://localhost:1/v1'", False),
        ("calls=9", "calls=99", False),
        ("def normal", "# A comment.\n\ndef normal", False),
    ],
)
def test_an_edit_counts_if_it_can_change_an_answer(old, new, matters):
    assert old in TEAM and (digest(TEAM) != digest(TEAM.replace(old, new))) == matters


@pytest.mark.slow
def test_the_digest_is_the_same_in_another_process():
    program = TEAM + "from callboard.team.digest import digest_of\nprint(digest_of(team))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == digest(TEAM)


SHOP = """
import dataclasses, datetime, enum, functools, pathlib, string
from decimal import Decimal
from typing import Annotated
from callboard import *
from pydantic import AfterValidator, BaseModel, field_validator

VAT, CUTOFF = Decimal("0.19"), datetime.date(2027, 1, 1)
STARTED = datetime.datetime.now().replace(microsecond=7)
GRACE, MARK, FORM, is_strict = datetime.timedelta(days=3), b"ab", pathlib.Path("forms/a.md"), True
PROMPT, TONES = string.Template("Dutch $x"), {"nl": "brief"}
KEY, NAME, ACCOUNTS = "sk-1", "small", {"acme": "k1"}
ORDERS, HANDLERS = {"1": "paid"}, {"fee": lambda: 101}

class Size(enum.Enum):
    BIG = 102

@dataclasses.dataclass(frozen=True)
class Terms:
    days: int

TERMS = Terms(103)

class Base:
    def inherited(self): return 104

class Shop(Base):
    FLOOR = 105
    def __init__(self, rate): self.rate, self.calls = rate, 106
    def helper(self): return 107
    @property
    def margin(self): return 108
    @staticmethod
    def rounding(): return 109
    def sell(self):
        self.calls += 1
        return self.helper()

SHOP = Shop(Decimal(110))

@functools.lru_cache
def cached(): return 111 + even()

@functools.singledispatch
def shown(value): return 112

def even(): return odd() + cached()
def odd(): return even() + 113

class Line(BaseModel):
    cents: Annotated[int, AfterValidator(lambda cents: cents + 114)]

class Order(BaseModel):
    number: int
    @field_validator("number")
    @classmethod
    def check(cls, number): return number + 115

class Bill(BaseModel):
    lines: list[Line]

def price(order: Order):
    print(VAT, CUTOFF, STARTED, GRACE, MARK, FORM, is_strict, ORDERS, HANDLERS, Size.BIG, TERMS)
    return cached(), shown(1), odd()

def model_for(ctx):
    key = ACCOUNTS.get(ctx.tenant, KEY)
    return Model(NAME, api_key=key, base_url="http://localhost:1/v1", settings={"seed": 116})

tools = [price, SHOP.sell, Workspace(commands=Bubblewrap(seconds=10, processes=20))]
team = Team(
    Agent("a", instructions=lambda ctx: PROMPT.substitute(x=TONES), tools=tools, output=Bill), model=model_for
)
"""
EDITS = [
    *((str(number), "999") for number in range(101, 117) if number != 106),
    *[("0.19", "0.21"), ("2027", "2028"), ("days=3", "days=4"), ('b"ab"', 'b"ba"'), ("a.md", "b.md")],
    *[("), True", "), False"), ("Dutch", "French"), ("brief", "warm"), ("small", "large")],
    ("seconds=10", "seconds=10, network=True"),
]
NO_EDITS = [
    *[("sk-1", "sk-2"), ('"k1"', '"k2", "bolt": "k3"'), ("localhost:1", "localhost:2"), ("paid", "sent")],
    *[("seconds=10", "seconds=20"), ("processes=20", "processes=30"), ("microsecond=7", "microsecond=8")],
    ("tools = [", "SHOP.sell()\ntools = ["),
]


@pytest.mark.parametrize(("old", "new"), EDITS + NO_EDITS)
def test_own_code_and_constants_count_and_data_and_access_do_not(old, new):
    assert old in SHOP and (digest(SHOP) != digest(SHOP.replace(old, new))) == ((old, new) in EDITS)


@pytest.mark.slow
@pytest.mark.parametrize("seed", "12")
def test_helpers_that_call_each_other_have_one_digest_in_every_process(seed):
    program = SHOP + "from callboard.team.digest import digest_of\nprint(digest_of(team))"
    environment = os.environ | {"PYTHONHASHSEED": seed}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == digest(SHOP)


def test_an_edit_shows_at_the_end_of_a_long_chain_of_helpers():
    chain = "".join(f"def step_{n}(): return step_{n + 1}()\n" for n in range(500))
    code = chain + "def step_500(): return 'last'\n" + TEAM.replace("text.lower()", "step_0()")
    assert digest(code) != digest(code.replace("last", "other"))


async def test_old_answers_are_refused_kept_or_made_again(start, emulator):
    async def answers(instructions, keys, **options):
        runtime = await start(Agent("a", instructions=instructions), play=lambda asked: asked.instructions)
        outcomes = runtime.map([Item("Row", key=key) for key in keys], name="march", **options)
        return {one.key: one.reply.text async for one in outcomes}

    assert await answers("one", "a") == {"a": "one"}
    with pytest.raises(Conflict, match=r'before the team was edited.*"rerun".*tools then run again.*"keep"'):
        await answers("two", "a")
    assert await answers("two", "ab", if_edited="keep") == {"a": "one", "b": "two"}
    assert (
        await answers("two", "ab", if_edited="rerun")
        == await answers("two", "ab")
        == dict.fromkeys("ab", "two")
    )
    assert await answers("three", "ab", if_edited="keep") == dict.fromkeys("ab", "two")
    assert len(emulator.requests) == 3


async def test_a_failed_item_goes_on_under_the_mended_team(start):
    runtime = await start(Agent("a"), play=lambda _: faults.server_error())
    assert [bool(one.error) async for one in runtime.map(["Row"], name="march")] == [True]
    runtime = await start(Agent("a", instructions="Mended."), play=lambda _: "Fine.")
    for is_stored in (False, True):
        (outcome,) = [one async for one in runtime.map(["Row"], name="march")]
        assert (outcome.reply.text, outcome.is_from_earlier_run) == ("Fine.", is_stored)


@pytest.mark.parametrize("address", ["inline", None])
async def test_an_answer_belongs_to_the_team_that_finished_it(start, address):
    @tool(approval=True)
    def refund() -> None: ...

    def play(asked):
        return asked.instructions if asked.results else call("refund")

    async def under(instructions, **options):
        return await start(Agent("a", instructions=instructions, tools=[refund]), play=play, **options)

    (waiting,) = [one async for one in (await under("one")).map(["Row"], name="march")]
    chat = (await under("two", address=address)).conversation(waiting.conversation)
    await chat.decide(waiting.reply.approvals[0].id, approve=True)
    runtime = await under("two")
    for if_edited in ("refuse", "rerun"):
        (outcome,) = [one async for one in runtime.map(["Row"], name="march", if_edited=if_edited)]
        assert (outcome.conversation, outcome.reply.text) == (waiting.conversation, "two")
    with pytest.raises(Conflict, match="before the team was edited"):
        await anext((await under("one")).map(["Row"], name="march"))


class Unready:
    """As a framework's settings are before it is set up."""

    @property
    def __class__(self):
        raise RuntimeError("Not configured")


SETTINGS, NESTED, MODULUS = Unready(), {"settings": Unready()}, 10**5_000


def test_a_digest_loads_no_lazy_object_and_takes_any_number():
    def look():
        return SETTINGS.currency, NESTED, MODULUS

    assert len(digest_of(Team(Agent("a", tools=[look]), model="any"))) == 12


@dataclass(frozen=True)
class Shop:
    client: object = field(init=False)

    def find(self):
        return isinstance(self, BaseModel)


def test_a_digest_takes_an_unset_field_and_an_abstract_model():
    assert len(digest_of(Team(Agent("a", tools=[Shop().find]), model="any"))) == 12


def test_a_digest_follows_a_large_table_whatever_it_holds():
    def digest(last):
        TABLE = {str(n): n for n in range(200)} | {"last": last}
        return digest_of(Team(Agent("a", instructions=lambda ctx: str(TABLE)), model="any"))

    assert digest(1) == digest(1) and len({digest(one) for one in (1, 2, b"a", b"b", Unready())}) == 5


async def test_a_team_runs_even_if_its_digest_cannot_be_made(start, monkeypatch, caplog):
    monkeypatch.setattr("callboard.team.digest.digest_of", lambda team: 1 / 0)
    runtime = await start(Agent("a"), play=lambda request: "Fine.")
    assert (await runtime.conversation().send("Hi")).text == "Fine." and "will not notice" in caplog.text
