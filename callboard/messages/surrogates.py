"""Halves of surrogate pairs in a model's JSON. Prose gets U+FFFD for one, but a value is refused."""

import re

REASON = "a string has half of a surrogate pair, which is no character"

_RAW = re.compile(r"\\[^\ud800-\udfff]|(\\?)([\ud800-\udfff])")
_ESCAPED = re.compile(r"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F]..)|.)")


def halves_escaped(json_text: str) -> str:
    """Pairs are joined, and each half is written as its escape: that can be stored, and is still refused."""
    if json_text.isascii():
        return json_text
    units = json_text.encode("utf-16", "surrogatepass")
    try:
        return units.decode("utf-16")
    except UnicodeDecodeError:
        return _RAW.sub(_escape, units.decode("utf-16", "surrogatepass"))


def _escape(found: re.Match[str]) -> str:
    if not found[2]:
        return found[0]
    # After a stray backslash, an escape would turn invalid JSON into valid text.
    return "\\\ufffd" if found[1] else f"\\u{ord(found[2]):x}"


def has_escaped_half(json_text: str) -> bool:
    return "\\u" in json_text and any(_ESCAPED.findall(json_text))
