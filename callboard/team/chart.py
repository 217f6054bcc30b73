"""A team as plain data, for those that must not run its code: supervisors and attached callers."""

from functools import cached_property

from callboard.messages.values import Value
from callboard.team.limits import Limits


class Arrow(Value):
    target: str
    filter: str | None = None


class Seat(Value):
    name: str
    description: str = ""
    model: str
    tools: tuple[str, ...] = ()
    handoffs: tuple[Arrow, ...] = ()
    workers: tuple[Arrow, ...] = ()


class Chart(Value):
    name: str
    seats: tuple[Seat, ...]
    limits: Limits

    @property
    def first(self) -> str:
        return self.seats[0].name

    @cached_property
    def agents(self) -> frozenset[str]:
        return frozenset(seat.name for seat in self.seats)
