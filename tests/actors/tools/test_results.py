"""What people return from tools reaches the model whole, or the model and the log are told."""

import dataclasses
import datetime
import decimal
import email
import ipaddress
import itertools
import json
import sqlite3
import threading
from collections import deque, namedtuple
from contextlib import closing
from types import MappingProxyType, SimpleNamespace
from typing import Any

import attrs
import numpy
import pandas
import pytest
import sqlalchemy
from helpers import collect
from multidict import MultiDict
from pydantic import BaseModel, SecretStr
from sqlalchemy import orm
from starlette.datastructures import Headers, QueryParams

from callboard import Agent, tool
from callboard.testing import call, script


@pytest.fixture
def run(start, emulator):
    async def run_tool(function):
        play = script(a=[call("act"), "done"])
        runtime = await start(Agent("a", tools=[tool(function, name="act")]), play=play)
        events = await collect(runtime.conversation().stream("go"))
        (outcome,) = [event.outcome for event in events if event.type == "tool_result"]
        return outcome, emulator.requests[-1].last.text

    return run_tool


@pytest.fixture
def sent(run):
    async def sent_as_json(function):
        outcome, text = await run(function)
        assert outcome == "ok", text
        return json.loads(text)

    return sent_as_json


class Order:
    def __init__(self):
        self.id, self.lines = 7, deque(["tea"])

    def __repr__(self):
        return "Order(7)"


class Slotted:
    __slots__ = ("cents", "unset")

    def __init__(self):
        self.cents = 5


class Guarded:
    def __init__(self):
        self.id, self._cents = 7, 5


class Exporting(Guarded):
    def to_dict(self):
        return {"cents": self._cents}


class Account:
    def __init__(self):
        self.name, self.api_key, self.dsn, self.tokens = "Ada", "hunter2", "redis://:" + "hunter2@cache", 5

    def __repr__(self):
        return "Account('Ada')"


@attrs.define
class Card:
    brand: str
    number: str = attrs.field(repr=False)


class Notice(Guarded):
    def __str__(self):
        return "Please wait... it is on its way"


class Report(BaseModel):
    table: Any


@dataclasses.dataclass
class Reading:
    values: Any


DAYS = pandas.to_datetime(["2026-03-01", None])
LONG = "x" * 500
VALUES = {
    "frame": (
        pandas.DataFrame({"n": range(100), "text": LONG}),
        [{"n": n, "text": LONG} for n in range(100)],
    ),
    "gaps": (
        pandas.DataFrame({"day": DAYS, "n": pandas.array([2**60 + 1, None]), "x": [0.1 + 0.2, 1e-20]}),
        [
            {"day": "2026-03-01T00:00:00", "n": 2**60 + 1, "x": 0.1 + 0.2},
            {"day": None, "n": None, "x": 1e-20},
        ],
    ),
    "grouped": (
        pandas.DataFrame({"a": [1, 1], "b": ["x", "y"], "n": [3, 4]}).groupby(["a", "b"]).sum(),
        [{"a": 1, "b": "x", "n": 3}, {"a": 1, "b": "y", "n": 4}],
    ),
    "twin columns": (pandas.DataFrame([[1, 2]], columns=["id", "id"]), [{"id": 1, "id_": 2}]),
    "series": (pandas.Series(range(100)), list(range(100))),
    "labelled series": (pandas.Series({"tea": 2}), [{"index": "tea", "value": 2}]),
    "index": (pandas.Index(range(200)), list(range(200))),
    "array": (numpy.arange(3000).reshape(2, -1), [list(range(1500)), list(range(1500, 3000))]),
    "scalars": (
        {"n": numpy.int64(3), "ok": numpy.True_, "x": numpy.float32(0.5)},
        {"n": 3, "ok": True, "x": 0.5},
    ),
    "times": (numpy.array(["2026-03-01"], "datetime64[ns]"), ["2026-03-01T00:00:00.000000000"]),
    "records": (numpy.array([(1, "a")], [("n", int), ("s", "U1")]), [{"n": 1, "s": "a"}]),
    "nested": (
        Report(table=[Reading(numpy.arange(2000))]),
        {"table": [{"values": list(range(2000))}]},
    ),
    "nanoseconds": (
        [pandas.Timestamp("2026-03-01T00:00:00.000000001"), pandas.Timedelta(1)],
        ["2026-03-01T00:00:00.000000001", "P0DT0H0M0.000000001S"],
    ),
    "several values for a key": (
        [
            QueryParams("tag=a&tag=b&page=1"),
            Headers(raw=[(b"tag", b"a"), (b"tag", b"b"), (b"page", b"1")]),
            MultiDict([("tag", "a"), ("tag", "b"), ("page", "1")]),
        ],
        [{"tag": ["a", "b"], "page": "1"}] * 3,
    ),
    "named tuple": (namedtuple("Point", "x y")(1, 2), {"x": 1, "y": 2}),
    "collections": (
        [range(2), {"a": 1}.values(), MappingProxyType({"b": 2}), (n for n in "ab")],
        [[0, 1], [1], {"b": 2}, ["a", "b"]],
    ),
    "objects": (
        [Order(), Slotted(), Exporting(), SimpleNamespace(a=1)],
        [{"id": 7, "lines": ["tea"]}, {"cents": 5}, {"cents": 5}, {"a": 1}],
    ),
    "secrets": (
        [
            Account(),
            Card("Visa", "4242"),
            sqlalchemy.make_url("mysql://app:" + "hunter2@db"),
            {"token": "mine"},
        ],
        [
            {"name": "Ada", "api_key": "[hidden]", "dsn": "redis://:[hidden]@cache", "tokens": 5},
            {"brand": "Visa", "number": "[hidden]"},
            "mysql://app:***@db",
            {"token": "mine"},
        ],
    ),
    "dots that people wrote": (
        [Notice(), email.message_from_string("Subject: Late\n\nWell ... where is it?")],
        ["Please wait... it is on its way", "Subject: Late\n\nWell ... where is it?"],
    ),
    "with a text of their own": (
        [
            decimal.Decimal("4.90"),
            datetime.date(2026, 3, 1),
            ipaddress.ip_network("10.0.0.0/8"),
            SecretStr("s"),
        ],
        ["4.90", "2026-03-01", "10.0.0.0/8", "**********"],
    ),
}


@pytest.mark.parametrize("name", VALUES)
async def test_every_value_arrives(sent, name):
    value, expected = VALUES[name]
    assert await sent(lambda: value) == expected


async def test_sqlite_rows_keep_every_column(sent):
    def act():
        with closing(sqlite3.connect(":memory:")) as database:
            database.row_factory = sqlite3.Row
            return database.execute("SELECT 1 AS id, 'due' AS state, 2 AS id").fetchall()

    assert await sent(act) == [{"id": 1, "state": "due", "id_": 2}]


class Base(orm.DeclarativeBase):
    pass


class Customer(Base):
    __tablename__ = "customers"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]
    invoices: orm.Mapped[list["Invoice"]] = orm.relationship(back_populates="customer")


class Invoice(Base):
    __tablename__ = "invoices"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    customer_id: orm.Mapped[int] = orm.mapped_column(sqlalchemy.ForeignKey("customers.id"))
    customer: orm.Mapped[Customer] = orm.relationship(back_populates="invoices")


@pytest.fixture
def session(tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/shop.db")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as opened:
        opened.add(Customer(name="Ada", invoices=[Invoice()]))
        opened.commit()
        yield opened
    engine.dispose()


async def test_sqlalchemy_objects_rows_and_results(sent, session):
    ada = {"id": 1, "name": "Ada"}
    assert await sent(lambda: session.scalars(sqlalchemy.select(Customer))) == [ada]
    assert await sent(lambda: session.query(Customer)) == [ada]
    joined = sqlalchemy.text("SELECT c.id, name, i.id FROM customers c, invoices i")
    assert await sent(lambda: session.execute(joined)) == [{**ada, "id_": 1}]

    def with_invoices():
        customer = session.get(Customer, 1)
        assert customer.invoices[0].customer is customer
        return customer

    assert await sent(with_invoices) == {**ada, "invoices": [{"id": 1, "customer_id": 1, "customer": ada}]}


async def test_an_object_whose_session_has_dropped_its_values_is_an_error(run, session):
    def act():
        customer = session.get(Customer, 1)
        session.commit()
        session.close()
        return customer

    outcome, text = await run(act)
    assert outcome == "error" and "the tool ran" in text and "not bound to a Session" in text


async def test_a_django_query_set_keeps_its_rows_and_fields(sent, tmp_path):
    import django.conf
    from django.db import connection, models

    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "shop.db"}
    django.conf.settings.configure(DATABASES={"default": database}, LOGGING_CONFIG=None)
    django.setup()

    class Parcel(models.Model):
        grams = models.IntegerField()
        password = models.TextField(default="a hash")

        class Meta:
            app_label = "shop"

        def __str__(self):
            return "A parcel"

    def act():
        with connection.schema_editor() as editor:
            editor.create_model(Parcel)
        Parcel.objects.bulk_create(Parcel(grams=n) for n in range(30))
        return Parcel.objects.all()

    assert await sent(act) == [{"id": n + 1, "grams": n, "password": "[hidden]"} for n in range(30)]
    first = Parcel.objects.filter(id=1)
    for query, expected in (
        (first.only("password"), {"id": 1, "password": "[hidden]"}),
        (first.defer("grams", "password"), {"id": 1}),
        (first.values(), {"id": 1, "grams": 0, "password": "[hidden]"}),
        (first.values_list(), [1, 0, "[hidden]"]),
        (first.values_list("password", "id", named=True), {"password": "[hidden]", "id": 1}),
        (first.values_list("password", flat=True), "[hidden]"),
    ):
        assert await sent(giving(query)) == [expected]


def giving(value):
    return lambda: value


class Member(Base):
    __tablename__ = "members"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]
    ssn: orm.Mapped[str]
    notes: orm.Mapped[str] = orm.mapped_column(deferred=True)


@pytest.mark.parametrize("then", ["nothing", "commit", "commit and read"])
@pytest.mark.parametrize("option", [orm.load_only(Member.name), orm.defer(Member.ssn)])
async def test_a_column_that_a_sqlalchemy_query_left_out_is_not_sent(sent, session, option, then):
    session.execute(sqlalchemy.text("INSERT INTO members VALUES (1, 'Ann', '078-05-1120', 'Long')"))

    def act():
        member = session.query(Member).options(option).one()
        if then != "nothing":
            session.commit()
        if then == "commit and read":
            assert member.name == "Ann"
        return member

    assert await sent(act) == {"id": 1, "name": "Ann"}


async def test_a_new_object_is_sent_after_its_commit_and_plain_sql_gives_only_its_columns(sent, session):
    def add():
        session.add(member := Member(name="Ann", ssn="078", notes="Long"))
        session.commit()
        return member

    assert await sent(add) == {"id": 1, "name": "Ann", "ssn": "078"}
    session.expunge_all()
    query = session.query(Member).from_statement(sqlalchemy.text("SELECT id, name FROM members"))
    assert await sent(lambda: query.one()) == {"id": 1, "name": "Ann"}


async def test_secret_columns_are_hidden_in_every_kind_of_row(sent, session):
    secret = [
        "passwordHash",
        "pw_hash",
        "pwd",
        "passhash",
        "password_salt",
        "session_key",
        "APIKey2",
        "otp",
        "salt",
        "reset_token",
    ]
    plain = [
        "secretary",
        "input_tokens",
        "token_count",
        "password_changed_at",
        "has_password",
        "passenger",
        "next_token",
    ]
    sql = "SELECT " + ", ".join(f"'a long value' AS {name}" for name in secret + plain)

    def from_sqlite():
        with closing(sqlite3.connect(":memory:")) as db:
            db.row_factory = sqlite3.Row
            return db.execute(sql).fetchall()

    for rows in (
        from_sqlite,
        lambda: session.execute(sqlalchemy.text(sql)).all(),
        lambda: session.execute(sqlalchemy.text(sql)).mappings().all(),
        lambda: pandas.read_sql(sql, session.connection()),
    ):
        assert await sent(rows) == [dict.fromkeys(secret, "[hidden]") | dict.fromkeys(plain, "a long value")]


def circular():
    items = []
    items.append(items)
    return items


UNSENDABLE = {
    "opaque": (lambda: {"rows": [object()]}, "object has no JSON form"),
    "private": (Guarded, "Guarded has no JSON form"),
    "lock": (threading.Lock, "lock has no JSON form"),
    "binary": (lambda: b"\xff\xd8", "utf-8"),
    "endless": (itertools.count, "more than 5,000,000 items"),
    "huge": (lambda: numpy.zeros((3000, 2000)), "6,000,000 values"),
    "circular": (circular, "RecursionError"),
}


@pytest.mark.parametrize("name", UNSENDABLE)
async def test_what_cannot_be_sent_is_told_to_the_model_and_the_log(run, caplog, name):
    make, reason = UNSENDABLE[name]
    outcome, text = await run(lambda: make())
    assert outcome == "error" and "the tool ran, but its result could not be sent" in text
    assert reason in text and reason in caplog.text and "Tool 'act'" in caplog.text


@pytest.mark.parametrize("method", ["to_dicts", "to_pylist"], ids=["Polars", "Arrow"])
async def test_a_secret_column_is_hidden_in_other_libraries_tables(run, method):
    table = type("Table", (), {method: lambda self: [{"name": "Ann", "password_hash": "$2b$12$abc"}]})
    assert await run(lambda: table()) == ("ok", '[{"name":"Ann","password_hash":"[hidden]"}]')
