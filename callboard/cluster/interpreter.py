"""Python's own settings, for a process in which actors run."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_PYTHONS_THRESHOLDS = (700, 2_000)
"""For young objects: up to 3.12, and since."""
_YOUNG_OBJECTS = 20_000


def tune_interpreter() -> None:
    """For a process that is ours alone. By default Python would keep scanning all that it has imported."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 20, 20)
    # Beside a thread that computes, the event loop waits this long after each system call.
    sys.setswitchinterval(0.001)


@contextmanager
def collecting_later() -> Iterator[None]:
    """For the user's process, unless the program has set a threshold of its own.

    What a model call holds would otherwise pass for long-lived, and set off one full collection after
    another. Each stalls all conversations.
    """
    before = gc.get_threshold()
    if before[0] not in _PYTHONS_THRESHOLDS:
        yield
        return
    gc.set_threshold(_YOUNG_OBJECTS)
    ours = gc.get_threshold()
    try:
        yield
    finally:
        if gc.get_threshold() == ours:
            gc.set_threshold(before[0])
