"""Noticing a server that cuts a prompt to fit its window and says nothing, as Ollama does."""

from itertools import takewhile

from callboard.models.request import ModelRequest
from callboard.models.view import Output

_MARGIN = 1_000
"""For a server of which nothing is known, and which may count in another way."""
_MOST_CHARACTERS_PER_TOKEN = 5


def was_cut(request: ModelRequest, counted: int) -> bool:
    """Whether the server counted fewer tokens than any tokenizer would make of the prompt."""
    if not (counted and request.vendor.may_truncate):
        return False
    prompt, texts = request.prompt, _texts(request)
    if request.model.vendor != "ollama":
        most = counted + _MARGIN
        return sum(map(len, texts)) > 2 * most and sum(map(_fewest_tokens, texts)) > most
    # A small cut shows only against the count of the prompt before.
    added = takewhile(lambda item: not isinstance(item, Output), reversed(prompt.view))
    grown = prompt.counted and prompt.counted + sum(_surely(item.text) for item in added)
    return counted < max(grown, sum(map(_surely, texts)))


def _texts(request: ModelRequest) -> list[str]:
    return [request.prompt.instructions, *[message.text for message in request.messages]]


def _surely(text: str) -> int:
    return max(min(_fewest_tokens(text), len(text) // _MOST_CHARACTERS_PER_TOKEN), 0)


def _fewest_tokens(text: str) -> int:
    words = text.count(" ") - 2 * text.count("  ")
    # For scripts that are written without spaces: a token seldom holds over four of their characters.
    return words if text.isascii() else max(words, (len(text.encode()) - len(text)) // 8)
