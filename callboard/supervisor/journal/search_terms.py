"""Text as the terms of the search index.

They are made here, and not by each database, so that both find the same. A term is a hash of its word, so the
index holds no text, and no query can be mistaken for the database's own syntax.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

# Thai, Lao, Burmese, Khmer, kana and Han have no spaces between words, and neither have emoji.
# Their characters and pairs of them stand in.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
    "\u2600-\u27bf\U0001f300-\U0001f3fa\U0001f400-\U0001faff"
)
_WORD = re.compile(rf"([{_UNSPACED}]+)|[^\W_{_UNSPACED}]+")
_INVISIBLE = "\u00ad\u2060"
"""A soft hyphen and a word joiner stand inside a word, and nobody types them into a search."""


def terms(texts: Iterable[str], *, owner: str | None, status: str | None) -> list[str]:
    """For a conversation and for a query alike."""
    words = dict.fromkeys(chain.from_iterable(map(words_of, texts)))
    labels = [f"{kind} {value}" for kind, value in (("owner", owner), ("status", status)) if value]
    return [hashlib.blake2s(word.encode(), digest_size=6).hexdigest() for word in chain(labels, words)]


def words_of(text: str) -> Iterator[str]:
    """Without case and accents."""
    if not text.isascii():
        marked = unicodedata.normalize("NFKD", text)
        marks = (letter for letter in set(marked) if unicodedata.category(letter).startswith("M"))
        text = marked.translate(dict.fromkeys(map(ord, chain(marks, _INVISIBLE))))
    for found in _WORD.finditer(text.casefold()):
        yield from chain(found[0], map("".join, pairwise(found[0]))) if found[1] else [found[0]]
