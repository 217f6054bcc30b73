"""Seeded types, values of them, and a comparison that sees what `==` does not."""

import dataclasses
import enum
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import count
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field, create_model

ZONES = [None, UTC, timezone(timedelta(hours=-3)), ZoneInfo("Europe/Berlin"), ZoneInfo("Australia/Lord_Howe")]


def fingerprint(value):
    """Classes, digits, zones and unset fields count. A class goes by name, as each process has a copy."""
    if isinstance(value, BaseModel):
        parts = [sorted(value.model_fields_set), fingerprint(dict(value))]
    elif dataclasses.is_dataclass(value):
        parts = fingerprint(vars(value))
    elif isinstance(value, Mapping):
        parts = [(fingerprint(key), fingerprint(item)) for key, item in value.items()]
    elif isinstance(value, set | frozenset):
        parts = sorted(map(fingerprint, value))
    elif isinstance(value, list | tuple):
        parts = [*map(fingerprint, value)]
    else:
        parts = repr(value)
    return type(value).__qualname__, parts


class Generator:
    """Each method gives a type, and a function that makes a value of it."""

    def __init__(self, dice):
        self.dice, self.classes = dice, []
        self._names = (f"Kind{dice.getrandbits(32):x}_{number}" for number in count())

    def leaf(self):
        dice = self.dice

        def moment():
            hour = timedelta(hours=dice.randrange(9_000), microseconds=dice.randrange(2))
            return (datetime(2027, 1, 1) + hour).replace(tzinfo=dice.choice(ZONES), fold=dice.randrange(2))

        return dice.choice(
            [
                (int, lambda: dice.getrandbits(dice.choice([3, 70])) - 4),
                (float, lambda: dice.choice([0.1, -0.0, 1e300, dice.random()])),
                (bool, lambda: dice.random() < 0.5),
                (str, lambda: dice.choice(["", "2027-01-01", "1.10", 'é"\n\0😀'])),
                (bytes, lambda: dice.choice([b"", b"bytes"])),
                (Decimal, lambda: Decimal(dice.getrandbits(90)).scaleb(-dice.randrange(25))),
                (datetime, moment),
                (date, lambda: moment().date()),
                (time, lambda: moment().time()),
                (timedelta, lambda: timedelta(seconds=dice.uniform(-1e7, 1e7))),
                (UUID, lambda: UUID(int=dice.getrandbits(128))),
            ]
        )

    def type(self, depth=3):
        dice = self.dice
        if not depth or dice.random() < 0.2:
            return self.leaf()
        if (form := dice.randrange(11)) < 3:
            return self.model(depth)
        (kind, make), (other, make_other) = self.type(depth - 1), self.leaf()
        some = lambda: range(dice.randrange(3))  # noqa: E731
        if form == 3:
            record = self._keep(dataclasses.make_dataclass(next(self._names), [("a", kind), ("b", other)]))
            return record, lambda: record(make(), make_other())
        if form == 4:
            choice = self._keep(enum.Enum(next(self._names), {"ONE": 1, "TWO": "two"}))
            return choice, lambda: dice.choice([*choice])
        return [
            (list[kind], lambda: [make() for _ in some()]),
            (tuple[kind, other], lambda: (make(), make_other())),
            (dict[int, kind], lambda: {number: make() for number in some()}),
            (frozenset[other], lambda: frozenset(make_other() for _ in some())),
            (kind | None, lambda: dice.choice([None, make()])),
            (Any, make),
        ][form - 5]

    def model(self, depth):
        dice = self.dice
        (first, make_first), (second, make_second), (third, make_third) = (
            self.type(depth - 1) for _ in "123"
        )
        fields = {"first": (first, Field(alias="First")), "second": (second | None, None)}
        base = self._keep(create_model(next(self._names), **fields))
        subclass = self._keep(create_model(next(self._names), __base__=base, third=(third, ...)))

        def make():
            given = {"First": make_first()} | dice.choice([{}, {"second": None}, {"second": make_second()}])
            return subclass(**given, third=make_third()) if dice.random() < 0.4 else base(**given)

        return base, make

    def _keep(self, kind):
        self.classes.append(kind)
        return kind
