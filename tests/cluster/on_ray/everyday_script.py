"""A main script that does what Python programs do. test_scripts.py runs it, and reads what it prints."""

from __future__ import annotations

import dataclasses
import enum
import functools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import NewType

import pydantic
import ray
from typing_extensions import TypedDict

from callboard import Agent, CallboardError, Team, tool

Item = NewType("Item", str)


class Quote(pydantic.BaseModel):
    lines: list[Line]


@pydantic.dataclasses.dataclass
class Receipt:
    line: Line


class Line(pydantic.BaseModel):
    amount: Decimal


@dataclasses.dataclass
class Order:
    item: Item
    options: Options


class Options(TypedDict):
    size: Size


class Size(enum.Enum):
    LARGE = "large"


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.singledispatch
def describe(value):
    return "something"


@describe.register(Size)
def _(value):
    return value.value


class Shop:
    @functools.cached_property
    def price(self):
        return "4.90"

    @tool
    def quote(self, order: Order):
        line = {"amount": self.price}
        return [Quote(lines=[line]), Receipt(line), describe(order.options["size"]), fibonacci(80)]


@functools.lru_cache(maxsize=7)
def count(item: Item) -> int:
    return count.cache_info().maxsize


def in_a_fork():
    try:
        team.run("go", store="child.db")
    except CallboardError as error:
        print(error, flush=True)


team = Team(Agent("desk", tools=[Shop().quote, count]), model="any")
with ThreadPoolExecutor(3) as pool:
    runs = [pool.submit(team.run, "go", store=store) for store in (None, None, "other.db")]
    print(*{run.result().text for run in runs}, flush=True)

child = multiprocessing.get_context("fork").Process(target=in_a_fork)
child.start()
child.join(30)
child.kill()

ray.shutdown()
print(team.run("go").text)
