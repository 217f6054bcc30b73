"""Noticing a server that cuts a prompt to fit its window and says nothing, as Ollama does."""

from collections.abc import Sequence

_MARGIN = 1_000


def was_truncated(texts: Sequence[str], counted_tokens: int) -> bool:
    """Whether the server counted clearly fewer tokens than any tokenizer would make of these texts."""
    most = counted_tokens + _MARGIN
    return counted_tokens > 0 and sum(map(len, texts)) > 2 * most and sum(map(_fewest_tokens, texts)) > most


def _fewest_tokens(text: str) -> int:
    words = text.count(" ") - 2 * text.count("  ")
    # For scripts that are written without spaces: a token seldom holds over four of their characters.
    return words if text.isascii() else max(words, (len(text.encode()) - len(text)) // 8)
