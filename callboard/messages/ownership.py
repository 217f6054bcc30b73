"""Whose a conversation is, and for whom a request is made."""

from typing import NamedTuple


class Ownership(NamedTuple):
    """In a request, each part that is given confines it, and becomes that of a conversation it begins."""

    owner: str | None = None
    """The person."""
    tenant: str | None = None
    """The paying account."""


UNCONFINED = Ownership()
