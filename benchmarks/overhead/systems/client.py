"""The OpenAI client for the peers: on aiohttp, as Callboard's is, which is faster than their default."""

from openai import AsyncOpenAI, DefaultAioHttpClient


def client(url: str) -> AsyncOpenAI:
    # By default a connection gets five seconds, which a peer that is far behind does not always meet.
    return AsyncOpenAI(base_url=url, api_key="unused", timeout=600, http_client=DefaultAioHttpClient())
