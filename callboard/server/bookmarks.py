"""Bookmarks lead from a hash to a conversation, so that any server can follow one. They go when it does."""

from callboard.requests import GetBookmark, Place, SetBookmark
from callboard.runtime.runtime import Runtime


async def mark(runtime: Runtime, digest: str, place: Place) -> None:
    await runtime.conversation(place.conversation).ask(SetBookmark(digest=digest, place=place))


async def find(runtime: Runtime, digest: str) -> Place | None:
    return await runtime.ask(GetBookmark(digest=digest))
