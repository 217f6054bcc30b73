"""OpenAI's client, on Callboard's connections."""

import openai

from callboard.models.transport.http import SdkClient, Sender


class OpenAIClient(SdkClient, openai.AsyncOpenAI):
    stream_class = openai.AsyncStream


def client(url: str, sender: Sender) -> OpenAIClient:
    # Each request brings its own credentials.
    return OpenAIClient(api_key="unused", base_url=url, max_retries=0, http_client=sender)
