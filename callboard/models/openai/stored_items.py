"""Reads the items that a server holds for a conversation or a chain of responses. Sends only GETs."""

import asyncio
from itertools import count
from urllib.parse import quote, urlencode

from callboard.messages.errors import InvalidInput, NotFound
from callboard.messages.usage import Usage
from callboard.models.diagnosis import detail_of, explain
from callboard.models.failures import AttemptFailed
from callboard.models.transport.address import address_of
from callboard.models.transport.encoding import Json
from callboard.models.transport.endpoint import EndpointClient, wait_after
from callboard.models.transport.http import Sender
from callboard.team.model import Model

_MOST_REQUESTS = 5_000
# Without `include`, listings leave out the URLs of the user's images.
_PAGE = {"limit": "100", "order": "asc", "include[]": "message.input_image.image_url"}


async def read_items(model: Model, stored_id: str, *, is_conversation: bool, agent: str) -> list[Json]:
    """Oldest first."""
    address, sender = address_of(model), Sender()
    endpoint = EndpointClient(address, sender)
    store = _Store(endpoint, model, agent)
    try:
        return await (store.conversation(stored_id) if is_conversation else store.chain(stored_id))
    except AttemptFailed as failure:
        if failure.status != 404:
            raise explain(failure, model, endpoint.address, Usage()) from None
        raise NotFound(
            f"{endpoint.address.site.url} holds no {'conversation' if is_conversation else 'response'} "
            f"{stored_id!r} ({detail_of(failure, endpoint.address)}). "
            "It may have expired, never have been stored, or belong to another key's project."
        ) from None
    finally:
        await sender.close()


class _Store:
    def __init__(self, endpoint: EndpointClient, model: Model, agent: str) -> None:
        self._endpoint = endpoint
        self._model = model
        self._agent = agent
        self._requests = 0

    async def conversation(self, conversation_id: str) -> list[Json]:
        return await self._pages(f"/conversations/{quote(conversation_id, safe='')}/items")

    async def chain(self, response_id: str) -> list[Json]:
        """A response's input items may or may not include what it inherited, so look at its parent."""
        response = await self._get(_path_of(response_id))
        items: list[Json] = []
        while True:
            items[:0] = await self._pages(f"{_path_of(response_id)}/input_items") + _output_of(response)
            if not (response_id := response.get("previous_response_id") or ""):
                return items
            try:
                response = await self._get(_path_of(response_id))
            except AttemptFailed as failure:
                if failure.status != 404:
                    raise
                raise NotFound(
                    f"The chain goes back to the response {response_id!r}, which the server no longer holds, "
                    "so its beginning may be missing. Nothing was loaded. To go on with the messages that "
                    "you or the server still have, pass those to load(messages)."
                ) from None
            inherited = {item.get("id") for item in _output_of(response)} - {None}
            if any(item.get("id") in inherited for item in items):
                return items

    async def _pages(self, path: str) -> list[Json]:
        items: list[Json] = []
        query = _PAGE
        while True:
            page = await self._get(f"{path}?{urlencode(query)}")
            items += page.get("data") or []
            if not page.get("has_more") or not page.get("data"):
                return items
            query = {**_PAGE, "after": page.get("last_id") or items[-1].get("id", "")}

    async def _get(self, path: str) -> Json:
        self._requests += 1
        if self._requests > _MOST_REQUESTS:
            raise InvalidInput(f"The stored history did not end within {_MOST_REQUESTS} requests.")
        endpoint, failures = self._endpoint, count(1)
        while True:
            try:
                return await endpoint.fetch(path, self._model, self._agent)
            except AttemptFailed as failure:
                wait = wait_after(
                    failure, next(failures), self._model.retries, has_answered=endpoint.has_answered
                )
                if wait is None:
                    raise
            await asyncio.sleep(wait)


def _path_of(response_id: str) -> str:
    return f"/responses/{quote(response_id, safe='')}"


def _output_of(response: Json) -> list[Json]:
    return response.get("output") or []
