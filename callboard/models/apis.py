"""The APIs that Callboard speaks. A new one is a folder beside `openai/` and `anthropic/`, and a row here."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from callboard.messages.transcript import Attachment
from callboard.models.anthropic import messages_body, messages_reader
from callboard.models.openai import chat_api, responses_api
from callboard.models.request import ModelRequest
from callboard.models.stream_reader import StreamReader
from callboard.models.transport.encoding import Json
from callboard.models.view import Listener
from callboard.team.model import Api, VendorName


@dataclass(frozen=True, slots=True)
class Sdk:
    """A vendor's own client, and the settings that it reads."""

    name: VendorName
    """Of the vendor and its package."""
    client: str
    """The package's asynchronous client class."""
    url: str
    url_variable: str
    key_variable: str
    url_ending: str = ""
    """Added to a base URL that lacks it."""


@dataclass(frozen=True, slots=True)
class ApiSpec:
    sdk: Sdk
    path: str
    body: Callable[[ModelRequest], Json]
    reader: Callable[[ModelRequest, Listener], StreamReader]
    call_id: re.Pattern[str]
    """The ids that it accepts for old calls."""
    results_carry_attachments: bool = True
    reasoning_is_per_model: bool = False
    """Otherwise any model at the same server takes it back."""
    shows: Callable[[Attachment], bool] = lambda _: True
    """Whether it can carry an attachment. If not, a remark stands in."""
    user_speaks_first: bool = False


_OPENAI = Sdk("openai", "AsyncOpenAI", "https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY")
_ANTHROPIC = Sdk(
    "anthropic",
    "AsyncAnthropic",
    "https://api.anthropic.com",
    "ANTHROPIC_BASE_URL",
    "ANTHROPIC_API_KEY",
    "/v1",
)

APIS: Mapping[Api, ApiSpec] = {
    "responses": ApiSpec(
        _OPENAI, "/responses", responses_api.body, responses_api.ResponsesReader, re.compile(r".{1,64}")
    ),
    "chat": ApiSpec(
        _OPENAI,
        "/chat/completions",
        chat_api.body,
        chat_api.ChatReader,
        re.compile(r".{1,40}"),
        results_carry_attachments=False,
        shows=chat_api.shows,
    ),
    "messages": ApiSpec(
        _ANTHROPIC,
        "/messages",
        messages_body.body,
        messages_reader.MessagesReader,
        re.compile(r"[a-zA-Z0-9_-]{1,64}"),
        reasoning_is_per_model=True,
        shows=messages_body.shows,
        user_speaks_first=True,
    ),
}
