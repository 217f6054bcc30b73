"""Names of agents and tools, and how an agent's name becomes part of a tool's."""

import difflib
import hashlib
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from callboard.messages.errors import TeamError

LONGEST_NAME = 64
TOOL_NAME = re.compile(rf"[a-zA-Z0-9_-]{{1,{LONGEST_NAME}}}")


@lru_cache(maxsize=1024)
def tool_name(prefix: str, name: str) -> str:
    """A name that the APIs accept. What ASCII cannot spell, or does not fit, is told apart by a digest."""
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    slug = re.sub(r"[^a-zA-Z0-9_-]+", "_", unaccented).strip("_")
    whole = "_".join(part for part in (prefix, slug) if part)
    if slug and unaccented.isascii() and len(whole) <= LONGEST_NAME:
        return whole
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{whole[: LONGEST_NAME - 9] or 'tool'}_{digest}"


def check_name(kind: str, name: object) -> None:
    if not isinstance(name, str) or not name.strip():
        raise TeamError(f"{kind} needs a name as text, not {name!r}.")
    if not name.isprintable() or name != name.strip() or len(name) > LONGEST_NAME:
        raise TeamError(
            f"{kind} cannot be named {name!r}: use up to {LONGEST_NAME} printable characters, "
            "with no space at either end."
        )


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that does not exist."""
    names = list(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}There {'is' if len(names) == 1 else 'are'}: {', '.join(names) or 'none'}."
