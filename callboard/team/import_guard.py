"""A command and every actor import the user's files. A file that ran its team then would repeat its turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

from callboard.messages.errors import TeamError

_IMPORTING = Event()  # For the whole process, as the file may start threads.


@contextmanager
def importing() -> Iterator[None]:
    _IMPORTING.set()
    try:
        yield
    finally:
        _IMPORTING.clear()


def refuse_to_run_on_import() -> None:
    if _IMPORTING.is_set():
        raise TeamError('A file runs a team on import. Put that under `if __name__ == "__main__":`.')
