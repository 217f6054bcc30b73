"""Notes in the store that lead from a hash to a conversation, so that any server can follow one.

A bookmark is the data of an unlisted conversation. It is first entered in an index of its target's, so that
deleting the target finds it.
"""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import count
from typing import TYPE_CHECKING

from callboard.messages.bounds import UNLISTED
from callboard.messages.errors import InvalidInput

if TYPE_CHECKING:
    from callboard.runtime.conversation import Conversation

Opener = Callable[[str], "Conversation"]


@dataclass(frozen=True, slots=True)
class Place:
    conversation: str
    turn: str
    question: str | None = None
    """A hash of the history that the turn answers, if its answer is to be fetched later."""


async def mark(open: Opener, digest: str, place: Place) -> None:
    for number in count():
        page = open(_index(place.conversation, number))
        try:
            await page.set_data({digest: 1})
            break
        except InvalidInput:  # A page holds as much as a conversation's data may.
            if not await page.data():
                raise
    await open(UNLISTED + digest).set_data({k: v for k, v in asdict(place).items() if v is not None})


async def find(open: Opener, digest: str) -> Place | None:
    data = await open(UNLISTED + digest).data()
    return Place(**data) if data else None


async def forget(open: Opener, conversation: str, number: int = 0) -> None:
    """Erase the bookmarks that lead to a conversation. The index goes last, so that this can be repeated."""
    page = open(_index(conversation, number))
    if conversation.startswith(UNLISTED) or not (digests := await page.data()):
        return
    await forget(open, conversation, number + 1)
    for digest in digests:
        if (place := await find(open, digest)) and place.conversation == conversation:  # It may have moved.
            await open(UNLISTED + digest).delete()
    await page.delete()


def _index(conversation: str, number: int) -> str:
    return f"{UNLISTED}index:{hashlib.sha256(conversation.encode()).hexdigest()}:{number}"
