"""The OpenAI client and the HTTP client under it, without the work that a model call does not need."""

from typing import Any

import httpx2
import openai

# httpx2 would add these to each request. An event stream gains nothing from compression.
_HEADERS = [("Accept-Encoding", "identity")]


class LeanOpenAI(openai.AsyncOpenAI):
    def platform_headers(self) -> dict[str, str]:
        """None. They describe this machine, and each is parsed three times on its way out."""
        return {}


class LeanClient(openai.DefaultAioHttpClient):
    """Keeps no cookies and follows no redirect, which would carry a conversation to a host never named."""

    def build_request(self, method: str, url: httpx2.URL | str, **given: Any) -> httpx2.Request:
        return httpx2.Request(
            method,
            url,
            params=given.get("params"),
            headers=[*given["headers"], *_HEADERS],
            content=given.get("content"),
            extensions={"timeout": given["timeout"].as_dict()},
        )

    async def send(self, request: httpx2.Request, *, stream: bool = False, **_: Any) -> httpx2.Response:
        response = await self._transport_for_url(request.url).handle_async_request(request)
        response.request = request
        if not stream:
            try:
                await response.aread()
            finally:
                await response.aclose()
        return response
