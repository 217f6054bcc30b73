r"""The JSON strings in a text. Their escapes would hide words from a pattern, as in `"Card:\n4242"`."""

import json
import re
from collections.abc import Callable

STRING = re.compile(r'"((?:[^"\\\n]++|\\.)*+)"?')
"""It matches without its end too, or each escaped quotation mark would begin another search for that."""
_CONTROL = re.compile(r"(\\\\)|(\\[bfnrt]|\\u00[01][0-9a-f])( ?)")


def spelled_out(text: str) -> str:
    """Still JSON, with each letter as itself. A space follows each escape that has to stay."""

    def spelled(value: str, _: str) -> str:
        written = json.dumps(value, ensure_ascii=False)
        return _CONTROL.sub(lambda found: found[1] or f"{found[2]} {found[3]}", written)

    return _each(text, spelled)


def without_added_spaces(text: str) -> str:
    """For a rewrite of what `spelled_out` gave."""
    return _each(text, lambda _, written: _CONTROL.sub(lambda found: found[1] or found[2], written))


def _each(text: str, rewrite: Callable[[str, str], str]) -> str:
    def rewritten(found: re.Match[str]) -> str:
        try:
            value = json.loads(found[0]) if "\\" in found[0] else None
        except ValueError:  # It only looks like one.
            value = None
        return found[0] if value is None else rewrite(value, found[0])

    return STRING.sub(rewritten, text) if "\\" in text else text
