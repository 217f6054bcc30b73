import gc
import os
import shutil
import signal
from contextlib import AsyncExitStack
from itertools import groupby

import pytest
from helpers import slow
from later_kit import Planner
from postgres_server import Postgres, new_store
from workflow_kit import Workers

from callboard import Agent, Retries, Runtime, Team

MEMORY = "/dev/shm"
MODES = {
    "local": {},
    "chain": {"state": "chain"},
    "conversation": {"state": "conversation"},
    "chat": {"api": "chat"},
    "messages": {"api": "messages"},
}


def pytest_configure():
    # A shell's `&` makes a process ignore Ctrl-C, which the programs that tests interrupt would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.set_threshold(20_000, 20, 20)  # Python's own would spend a tenth of the run on collecting.
    if not os.environ.get("CI") and _has_room_in_memory():  # A short test mostly waits for its store's fsync.
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", MEMORY)


def _has_room_in_memory():
    """A container's is small, and runs no programs."""
    return (
        os.access(MEMORY, os.W_OK)
        and shutil.disk_usage(MEMORY).free > 2e9
        and not os.statvfs(MEMORY).f_flag & os.ST_NOEXEC
    )


def _needs_a_server(item):
    """A test that is repeated on Ray or on PostgreSQL is slow there."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    is_on_postgres = "postgres" in item.fixturenames or any(one == "postgres" for one in given.values())
    return is_on_postgres or given.get("address", "inline") is None


def _further_cases(items):
    """Of a test that opens a runtime, the quick run has the first case, the middle one and the last."""
    quick = [one for one in items if "start" in one.fixturenames and not one.get_closest_marker("slow")]
    for _, group in groupby(quick, key=lambda item: item.function):
        cases = list(group)
        yield from (case for case in cases[1:-1] if case is not cases[len(cases) // 2])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(_needs_a_server, items):
        item.add_marker("slow")
    for item in _further_cases(items):
        item.add_marker("slow")
    # The longest file goes first, so that it does not run alone at the end.
    items.sort(key=lambda item: item.path.parent.name != "simulation")
    gc.freeze()  # Else each full collection would look through all that the tests have imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not (os.environ.get("CI") or item.config.option.markexpr):
        pytest.skip('Left to CI, to keep this run short. Run it with: make test ARGS="-m slow"')


@pytest.fixture(params=["local", "chain", *slow("conversation", "chat", "messages")])
def mode(request):
    """The options of a Model, for every API and state mode."""
    return MODES[request.param]


@pytest.fixture
def workers(emulator):
    emulator.play = Workers()
    return emulator.play


@pytest.fixture
def planner(emulator):
    emulator.play = Planner()
    return emulator.play


@pytest.fixture
async def peer():
    from a2a_kit import running_peer  # The core's tests also run without this extra.

    async with running_peer() as running:
        yield running


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def each_store(request):
    return new_store(request)


@pytest.fixture
async def start(emulator, store):
    """Opens a runtime on the emulator, inline unless `address=None`. A second one closes the first."""

    async def open_runtime(*agents: Agent, play=None, mode=None, address="inline", runtime=None, **team):
        await exits.aclose()
        emulator.play = play or emulator.play
        team.setdefault("model", emulator.model(retries=Retries(first_wait=0.01), **(mode or {})))
        options = {"address": address, "store": store, **(runtime or {})}
        return await exits.enter_async_context(Runtime(Team(*agents, **team), **options))

    async with AsyncExitStack() as exits:
        yield open_runtime
