import pytest
from postgres_server import new_store

from callboard.journal.base import Claimant
from callboard.journal.store import Store


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    """In place of the usual file, each database in turn. A test can choose one."""
    return new_store(request)


@pytest.fixture
def claim(store):
    """Opens the journal as one life of a shard."""
    opened = []

    def open_as(run="run", shard=0, attempt=0, *, take_over=True, team="desk", **terms):
        opened.append(Store.locate(store, team).open())
        opened[-1].claim(Claimant(shard=shard, run=run, attempt=attempt), take_over=take_over, **terms)
        return opened[-1]

    yield open_as
    for journal in opened:
        journal.close()
