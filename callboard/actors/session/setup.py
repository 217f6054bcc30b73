"""What a model call has besides its view. The part that comes from the team's code is stored only once."""

from typing import Any

from callboard.messages.codec import Codec
from callboard.messages.model_calls import OfferedTool
from callboard.messages.values import Value
from callboard.models.view import RequestForm


class Setup(Value):
    """Shared by all conversations, and never erased, so it holds nothing of any."""

    form: RequestForm | None = None
    instructions: str | None = None
    tools: tuple[OfferedTool, ...] = ()
    output_schema: dict[str, Any] | None = None


class PrivateSetup(Value):
    """The instructions that a function made, and the tools that a client declared."""

    instructions: str = ""
    tools: tuple[OfferedTool, ...] = ()


SETUP: Codec[Setup] = Codec(Setup)
