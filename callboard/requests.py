"""The requests that `chat.ask` and `runtime.ask` take. Each names the type of its result."""

from callboard.messages.requests import *  # noqa: F403
