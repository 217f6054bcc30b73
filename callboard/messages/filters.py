"""The ready-made filters, which users import from `callboard.filters`."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from callboard.messages import escaped_matches, exact_json
from callboard.messages.errors import TeamError
from callboard.messages.text_files import TextFile
from callboard.messages.transcript import Entry
from callboard.messages.values import Value

Filter = Callable[[tuple[Entry, ...]], Iterable[Entry] | Awaitable[Iterable[Entry]]]

_NESTER = "callboard"
_NEST_HEADING = "The conversation so far:\n"


def last(n: int) -> Filter:
    """The newest `n` entries, and the user's newest message if it is older than they are."""
    if not isinstance(n, int) or n < 1:
        raise TeamError(
            f"filters.last needs a whole number of at least 1, not {n!r}. For none, use nothing()."
        )
    return _Last(n)


def nest() -> Filter:
    """Everything before the user's newest message, as one note."""
    return _Nest()


def redact(pattern: str | re.Pattern[str], replacement: str = "[redacted]") -> Filter:
    """Replace a regular expression's matches in text, text files, names, links, and the task or input."""
    try:
        return Redact(re.compile(pattern), replacement)
    except (re.error, TypeError) as error:
        raise TeamError(f"filters.redact: {pattern!r} is not a regular expression: {error}.") from None


def nothing() -> Filter:
    """No entry at all. The receiver has only its task or input."""
    return _Nothing()


def _newest_request(entries: Sequence[Entry]) -> int:
    return next((i for i in reversed(range(len(entries))) if entries[i].role == "user"), len(entries))


@dataclass(frozen=True)
class _Last:
    n: int

    def __call__(self, entries: tuple[Entry, ...]) -> Sequence[Entry]:
        request = _newest_request(entries)
        tail = entries[-self.n :]
        return (entries[request], *tail) if request < len(entries) - self.n else tail

    def __repr__(self) -> str:
        return f"last({self.n})"


class _Nest:
    def __call__(self, entries: tuple[Entry, ...]) -> Sequence[Entry]:
        request = _newest_request(entries)
        earlier = entries[:request]
        if not earlier:
            return entries
        nested = Entry(
            role="note",
            author=_NESTER,
            text=_NEST_HEADING + "\n".join(map(self._line, earlier)),
            attachments=tuple(file for entry in earlier for file in entry.attachments),
            citations=tuple(cited for entry in earlier for cited in entry.with_text("").citations),
            replaces=tuple(entry.id for entry in earlier),
        )
        return (nested, *entries[request:])

    @staticmethod
    def _line(entry: Entry) -> str:
        if is_nested(entry):
            return entry.text.removeprefix(_NEST_HEADING)
        # Indented, so that nobody's text can pass for another speaker's line.
        return f"{entry.author}: " + "\n  ".join(entry.text.splitlines())

    def __repr__(self) -> str:
        return "nest()"


def is_nested(entry: Entry) -> bool:
    return entry.role == "note" and entry.author == _NESTER and entry.text.startswith(_NEST_HEADING)


def nested_parts(entry: Entry) -> list[str]:
    """Its heading, and then each of the entries that it holds."""
    return re.split(r"\n(?!  )", entry.text)


@dataclass(frozen=True)
class Redact:
    pattern: re.Pattern[str]
    replacement: str

    def __call__(self, entries: tuple[Entry, ...]) -> Sequence[Entry]:
        return [self._entry(entry) for entry in entries]

    def text(self, text: str) -> str:
        return escaped_matches.replaced(self.pattern, self.replacement, text)

    def json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(key): self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        # A card number may well arrive as a number.
        written = value if isinstance(value, str) else exact_json.dumps(value)
        redacted = self.text(written)
        return value if redacted == written else redacted

    def _entry(self, entry: Entry) -> Entry:
        entry = entry.with_text(self.text(entry.text))
        if not entry.attachments and not entry.citations:
            return entry
        labelled = {"attachments": entry.attachments, "citations": entry.citations}
        return entry.model_copy(
            update={name: tuple(map(self._labels, all)) for name, all in labelled.items()}
        )

    def _labels(self, reference: Value) -> Value:
        labels = {name: getattr(reference, name, None) for name in ("filename", "title", "url")}
        # A `data:` URL is the file itself. A stray match would corrupt any but a text.
        changed = {name: self.text(text) for name, text in labels.items() if text and text[:5] != "data:"}
        if (file := TextFile.at(labels["url"])) and (text := self.text(file.text)) != file.text:
            changed["url"] = file.url_with(text)
        return reference.model_copy(update=changed)

    def __repr__(self) -> str:
        # Without the pattern, which may be the secret itself.
        return "redact(…)"


def redacted_text(redactions: Sequence[Redact], text: str) -> str:
    for redaction in redactions:
        text = redaction.text(text)
    return text


class _Nothing:
    def __call__(self, entries: tuple[Entry, ...]) -> Sequence[Entry]:
        return ()

    def __repr__(self) -> str:
        return "nothing()"
