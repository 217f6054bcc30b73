"""A running call may stop to ask for input. It is then made again with the answer, from the journal alone."""

import json
from dataclasses import dataclass
from typing import Any, Literal, Self

from callboard.messages.envelopes import ResolutionBody


class InputNeeded(Exception):
    """Raised by a tool of Callboard's own. `state` is all that it will know when it is called again."""

    def __init__(self, message: str, schema: dict[str, Any], state: Any) -> None:
        super().__init__("The call waits for input.")
        self.message, self.schema, self.state = message, schema, json.dumps(state)


@dataclass(frozen=True, slots=True)
class InputGiven:
    state: Any
    outcome: Literal["ok", "error", "expired"]
    value: Any

    @staticmethod
    def packed(state: str, answer: ResolutionBody) -> str:
        return json.dumps([state, answer.outcome, answer.text if answer.outcome == "ok" else "null"])

    @classmethod
    def unpacked(cls, text: str) -> Self:
        state, outcome, value = json.loads(text)
        return cls(json.loads(state), outcome, json.loads(value))
