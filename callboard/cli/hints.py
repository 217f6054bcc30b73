"""Commands that a person can paste to take the next step."""

import shlex

from callboard.cli.text import plain


def command_line(
    *words: str, store: str | None = None, address: str | None = None, local: bool = False
) -> str:
    parts = ["callboard", *words]
    if store:
        parts += ["--store", "URL" if "://" in store else store]  # A URL may hold a password.
    if address:
        parts += ["--address", address]
    return plain(shlex.join([*parts, "--local"] if local else parts))
