"""Which model an agent uses, where it is served, and who keeps its history."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from callboard.messages.errors import TeamError


@dataclass(frozen=True)
class Model:
    """A model at an endpoint. Holds the name of a key's variable, never the key."""

    name: str
    _: KW_ONLY
    api: Literal["responses", "chat"] = "responses"
    state: Literal["local", "chain", "conversation"] = "local"
    base_url: str | None = None
    api_key_env: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of each request, such as `temperature`."""
    fallback: "Model | None" = None
    """Takes a call when this model's endpoint stays down."""
    context_window: int | None = None
    """In tokens. When given, an agent's view is summarised before it fills the window."""
    max_concurrent: int | None = None
    requests_per_minute: int | None = None

    def __post_init__(self) -> None:
        if self.api == "chat" and self.state != "local":
            raise TeamError(
                f"Model {self.name!r}: the Chat Completions API keeps no history, so state={self.state!r} "
                "cannot work. Use api='responses' or state='local'."
            )
