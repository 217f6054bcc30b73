"""Text as the terms of the search index.

They are made here, and not by each database, so that both find the same. A term is a hash of its word, so the
index holds no text, and no query can be mistaken for the database's own syntax.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise

MESSAGE_CHARACTERS = 50_000
MOST_WORDS = 50_000
"""Different ones, for each conversation."""

# Thai, Lao, kana and Han have no spaces between words. Their characters and pairs of them stand in.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"([{_UNSPACED}]+)|[^\W_{_UNSPACED}]+")


def terms(texts: Iterable[str], *, owner: str | None, status: str | None) -> list[str]:
    """For a conversation and for a query alike."""
    words = dict.fromkeys(chain.from_iterable(words_of(text[:MESSAGE_CHARACTERS]) for text in texts))
    labels = [f"{kind} {value}" for kind, value in (("owner", owner), ("status", status)) if value]
    return [
        hashlib.blake2s(word.encode(), digest_size=6).hexdigest()
        for word in chain(labels, islice(words, MOST_WORDS))
    ]


def words_of(text: str) -> Iterator[str]:
    """Without case and accents."""
    if not text.isascii():
        marked = unicodedata.normalize("NFKD", text)
        text = "".join(letter for letter in marked if not unicodedata.category(letter).startswith("M"))
    for found in _WORD.finditer(text.casefold()):
        yield from chain(found[0], map("".join, pairwise(found[0]))) if found[1] else [found[0]]
