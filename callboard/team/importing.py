"""A command and every actor import the user's files. A file that ran its team then would repeat its turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from callboard.messages.errors import TeamError

_IMPORTING = ContextVar("importing", default=False)


@contextmanager
def importing() -> Iterator[None]:
    token = _IMPORTING.set(True)
    try:
        yield
    finally:
        _IMPORTING.reset(token)


def refuse_to_run_on_import() -> None:
    if _IMPORTING.get():
        raise TeamError('A file runs a team on import. Put that under `if __name__ == "__main__":`.')
