"""Ray's client does not survive a fork: its threads are gone in the child, and every call would hang.

This module does not import Ray, so that it can watch from the moment at which Callboard is imported.
"""

import atexit
import os
import sys

from callboard.messages.errors import ClusterError

INHERITED = (
    "This runtime was opened before its process forked, and works only in the parent. Open it after the "
    "fork: in the worker, not on import. With gunicorn, leave out --preload."
)

_used_ray = False
_forked_from_ray = False


def claim_ray() -> None:
    """Call before this process starts or joins a Ray."""
    global _used_ray
    if _forked_from_ray:
        raise ClusterError(
            "This process is a fork of one that had already used Ray, and Ray cannot work after a fork. "
            "Open the first runtime after the fork (in the worker, not on import), start the process with "
            "multiprocessing's 'spawn' method, or use address='inline'."
        )
    _used_ray = True


def _note_fork() -> None:
    global _forked_from_ray
    ray = sys.modules.get("ray")
    if ray and (_used_ray or ray.is_initialized()):  # The user may have started it.
        _forked_from_ray = True
        atexit.unregister(ray.shutdown)  # It would hang as this process exits.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
