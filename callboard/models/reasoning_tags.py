"""Reasoning that a server leaves in the text, between tags such as `<think>`, ahead of the answer."""

import re

_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "<thought>": "</thought>", "[THINK]": "[/THINK]"}
_BLOCK = "|".join(rf"{re.escape(opening)}.*?({re.escape(closing)}|\Z)" for opening, closing in _TAGS.items())
_LEADING = re.compile(rf"(\s*({_BLOCK}))+\s*", re.DOTALL)
_UNOPENED = "\n</think>\n"


def without_reasoning(text: str) -> str:
    if leading := _LEADING.match(text):
        return text[leading.end() :]
    # Some chat templates put the opening tag into the prompt.
    before, closing, after = text.partition(_UNOPENED)
    return after.lstrip() if closing and "<think>" not in before else text


class ReasoningFilter:
    """Keeps the same reasoning out of a stream of deltas."""

    def __init__(self) -> None:
        self.is_past = False
        """Whether the answer has begun, so that deltas need no more filtering."""
        self._held = ""
        self._closing: str | None = None

    def feed(self, delta: str) -> str:
        self._held += delta
        while True:
            if self._closing:
                _, found, after = self._held.partition(self._closing)
                if not found:
                    self._held = self._held[-len(self._closing) :]
                    return ""
                self._held, self._closing = after, ""
            start = self._held.lstrip()
            if not (opening := next((tag for tag in _TAGS if start.startswith(tag)), None)):
                break
            self._closing = _TAGS[opening]
        if any(tag.startswith(start) for tag in _TAGS):
            return ""
        self.is_past = True
        return self._held if self._closing is None else start
