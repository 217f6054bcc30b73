"""Notes in the store that lead from a hash to a conversation, so that any server can follow one."""

from dataclasses import asdict, dataclass

from callboard.messages.bounds import UNLISTED
from callboard.runtime.runtime import Runtime


@dataclass(frozen=True, slots=True)
class Place:
    conversation: str
    turn: str


async def mark(runtime: Runtime, digest: str, place: Place) -> None:
    await runtime.conversation(UNLISTED + digest).set_data(asdict(place))


async def find(runtime: Runtime, digest: str) -> Place | None:
    data = await runtime.conversation(UNLISTED + digest).data()
    return Place(**data) if data else None
