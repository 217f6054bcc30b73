"""Anthropic's client, on Callboard's connections."""

import anthropic

from callboard.models.transport.http import SdkClient, Sender


class AnthropicClient(SdkClient, anthropic.AsyncAnthropic):
    stream_class = anthropic.AsyncStream


def client(url: str, sender: Sender) -> AnthropicClient:
    # Each request brings its own credentials, and the agent makes the call's span.
    return AnthropicClient(
        api_key="unused", base_url=url, max_retries=0, http_client=sender, open_telemetry=False
    )
