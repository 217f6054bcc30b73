"""Text as the terms of the search index.

They are made here, and not by each database, so that both find the same. A term is a hash of its word, so the
index holds no text, and no query can be mistaken for the database's own syntax.
"""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise

# Thai, Lao, Burmese, Khmer, kana and Han have no spaces between words, and neither have emoji.
# Their characters and pairs of them stand in.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
    "\u2600-\u27bf\U0001f300-\U0001f3fa\U0001f400-\U0001faff"
)
_IGNORED = re.compile(
    "(?<![иИуУіІ])[\u0306\u0308]"  # With these marks, those are other letters: й, ў, ї.
    "|[\u0300-\u0305\u0307\u0309-\u036f\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe20-\ufe2f"
    # Hebrew, Arabic and Syriac are mostly written without their vowels.
    "\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u0610-\u061a\u064b-\u065f\u0670"
    "\u06d6-\u06ed\u0730-\u074a"
    # A soft hyphen, a word joiner and a variation selector cannot be seen, and nobody types them.
    "\u00ad\u2060\u180b-\u180d\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
"""Accents and their like. Any other mark, such as a vowel sign, a tone or voicing, makes another word."""
_LETTER = rf"[^\W_{_UNSPACED}]"
_ASCII_WORD = re.compile("[a-z0-9]+")
_BEGINNING = range(3, 21)
"""The lengths at which the beginning of a word finds it. A hash has no beginning, so each is a term."""
_WORDS_WITH_BEGINNINGS = 10_000
"""Of one conversation. A pasted log must not fill the index."""


@functools.cache
def _word() -> re.Pattern[str]:
    """Python counts no mark as part of a word, and has no class for marks."""
    marks = "".join(one for one in map(chr, range(0x300, 0x1F000)) if unicodedata.category(one)[0] == "M")
    return re.compile(rf"([{_UNSPACED}]+)|{_LETTER}+(?:(?![\0-\x7f])[{marks}]+{_LETTER}*)*")


def terms(
    texts: Iterable[str], *, owner: str | None, status: str | None, is_stored: bool = False
) -> list[str]:
    """For a query, or with `is_stored` for a conversation, which has the beginnings of its words too."""
    words = dict.fromkeys(chain.from_iterable(map(words_of, texts)))
    if is_stored:
        words |= dict.fromkeys(chain.from_iterable(map(beginnings_of, islice(words, _WORDS_WITH_BEGINNINGS))))
    labels = [f"{kind} {value}" for kind, value in (("owner", owner), ("status", status)) if value]
    return [hashlib.blake2s(word.encode(), digest_size=6).hexdigest() for word in chain(labels, words)]


def beginnings_of(word: str) -> list[str]:
    return [word[:length] for length in _BEGINNING if length < len(word)]


def runs_in(text: str) -> Iterator[re.Match[str]]:
    """Each word as it is written. Group 1 is set for a run of a script without spaces."""
    return _word().finditer(text)


def words_of(text: str) -> Iterator[str]:
    """Without case and accents."""
    if text.isascii():
        yield from _ASCII_WORD.findall(text.lower())
        return
    plain = _IGNORED.sub("", unicodedata.normalize("NFKD", text))
    for found in _word().finditer(unicodedata.normalize("NFC", plain.casefold())):
        yield from chain(found[0], map("".join, pairwise(found[0]))) if found[1] else [found[0]]
