"""Ranking tools for a query: BM25 over their stemmed names, descriptions and parameters."""

import re
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from callboard.messages.values import well_formed
from callboard.team.tools import Tool

RESULTS = 5
_WEIGHTS = "5, 2, 1"
"""Of a word in the name, the description and the parameters."""
_QUERY_WORDS = 64
_OVERVIEW = 700
_CAMEL = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")
_FILLERS = frozenset(re.findall(r"\w+", "a an and for from i in is it me my of on or that the this to with"))


class ToolIndex:
    def __init__(self, tools: Sequence[Tool[..., Any]]) -> None:
        self._tools = tools
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    def __del__(self) -> None:
        if self._database:
            self._database.close()

    def overview(self) -> str:
        """What there is to find, in a few lines however many tools there are."""
        if len(names := ", ".join(one.name for one in self._tools)) <= _OVERVIEW:
            return f"They are: {names}."
        counts = Counter(word for one in self._tools for word in dict.fromkeys(_words(one.name)))
        common = ", ".join(word for word, _ in counts.most_common() if word not in _FILLERS)
        return (
            f"There are {len(self._tools):,}. Words in their names: {common[:_OVERVIEW].rpartition(',')[0]}."
        )

    def search(self, query: str) -> list[str]:
        """The best few names. It blocks."""
        spelled = set(re.findall(r"[\w-]+", query))
        named = [
            one.name for one in self._tools if one.name in spelled and (len(spelled) == 1 or "_" in one.name)
        ]
        words = list(dict.fromkeys(_words(query)))
        if not (words := ([word for word in words if word not in _FILLERS] or words)[:_QUERY_WORDS]):
            return named[:RESULTS]
        with self._lock:
            self._database = self._database or self._build()
            rows = self._database.execute(
                f"SELECT rowid FROM tools(?) ORDER BY bm25(tools, {_WEIGHTS}), rowid LIMIT ?",
                (" OR ".join(f'"{word}"' for word in words), RESULTS),
            ).fetchall()
        return list(dict.fromkeys([*named, *(self._tools[row].name for (row,) in rows)]))[:RESULTS]

    def _build(self) -> sqlite3.Connection:
        database = sqlite3.connect(":memory:", check_same_thread=False)
        database.execute("CREATE VIRTUAL TABLE tools USING fts5(name, about, takes, tokenize=porter)")
        for number, one in enumerate(self._tools):
            texts = (one.name, one.description, " ".join(_texts(one.parameters.schema)))
            row = (number, *(" ".join(_words(text)) for text in texts))
            database.execute("INSERT INTO tools (rowid, name, about, takes) VALUES (?, ?, ?, ?)", row)
        return database


def _words(text: str) -> list[str]:
    """Identifiers are taken apart, and scripts without spaces are cut into pairs of characters."""
    text = _UNSPACED.sub(lambda run: f" {' '.join(run[0][at : at + 2] for at in range(len(run[0])))} ", text)
    return re.findall(r"[^\W_]+", _CAMEL.sub(" ", well_formed(text)).lower())


def _texts(schema: Any) -> Iterator[str]:
    """The names, descriptions and choices of a schema's parameters, at any depth."""
    if isinstance(schema, list):
        yield from (text for one in schema for text in _texts(one))
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key == "description" and isinstance(value, str):
            yield value
        elif key in ("properties", "enum") and isinstance(value, dict | list):
            yield from (one for one in value if isinstance(one, str))
        yield from _texts(value)
