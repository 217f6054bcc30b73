"""The OpenAI client for the peers: on aiohttp, as Callboard's is, which is faster than their default."""

from openai import AsyncOpenAI, DefaultAioHttpClient


def client(url: str) -> AsyncOpenAI:
    return AsyncOpenAI(base_url=url, api_key="unused", http_client=DefaultAioHttpClient())
