"""Paths in a workspace. Each has one spelling, and none leads outside."""

import posixpath
import unicodedata
from collections.abc import Iterator
from contextlib import suppress

from callboard.messages.errors import InvalidInput

ROOT = "/workspace"
"""Where a command finds the files. A model that has seen such a path may give it to any tool."""
_PATH_BYTES = 900
_NAME_BYTES = 255


def checked(given: object, *, may_be_root: bool = False) -> str:
    if not isinstance(given, str):
        raise InvalidInput(f"A path is text, such as 'src/app.py', not {given!r:.80}.")
    path = posixpath.normpath(posixpath.join(ROOT, unicodedata.normalize("NFC", given)))
    if not f"{path}/".startswith(f"{ROOT}/"):
        raise InvalidInput(
            f"The path {given!r:.200} leads outside the workspace. Give one such as 'src/app.py'."
        )
    if not (path := path[len(ROOT) + 1 :]) and not may_be_root:
        raise InvalidInput(f"The path {given!r:.200} names no file.")
    if not path.isprintable() and any(unicodedata.category(one) in ("Cc", "Cs") for one in path):
        raise InvalidInput(f"The path {given!r:.200} has a control character, or is not valid text.")
    if len(encoded := path.encode()) > _PATH_BYTES or max(map(len, encoded.split(b"/"))) > _NAME_BYTES:
        raise InvalidInput(
            f"The path {given!r:.80} is too long: the limit is {_PATH_BYTES} bytes, {_NAME_BYTES} for a name."
        )
    return path


def is_clean(path: str) -> bool:
    """Whether a tree may have it as it is."""
    with suppress(InvalidInput):
        return checked(name := path.removesuffix("/")) == name
    return False


def folders_of(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
