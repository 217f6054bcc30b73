"""How releases are named. A runtime that is not deployed has one release, whose id is empty."""

import os
import re
import time

from callboard.messages.errors import InvalidInput


def new_release(name: str | None) -> str:
    """An id, since a name may be used again."""
    name = time.strftime("%Y%m%d-%H%M%S", time.gmtime()) if name is None else name
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,63}", name):
        raise InvalidInput(
            f"A release's name has up to 64 letters, digits and . _ + -, such as 'v1.4', not {name!r:.80}."
        )
    return f"{name}~{os.urandom(4).hex()}"


def name_of_release(id: str) -> str:
    return id.partition("~")[0]


def member_in(release: str, agent: str) -> str:
    """Names one agent as one release has it."""
    return f"{release}/{agent}" if release else agent
