"""Reading a store without Ray, and without disturbing the runtime that owns it."""

from datetime import datetime

from callboard.cli.teams import load_team
from callboard.runtime.blocking import BlockingRuntime


def reading(team: str | None, store: str | None, *, take_over: bool = False) -> BlockingRuntime:
    return BlockingRuntime.open_store(None if team is None else load_team(team), store, take_over=take_over)


def local_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"
