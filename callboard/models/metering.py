"""What a model call has cost so far. What its server has not counted is estimated, and marked so."""

from itertools import takewhile

from callboard.messages.usage import Usage, rounded
from callboard.models.request import ModelRequest
from callboard.models.stream_reader import StreamReader
from callboard.models.view import Output, Prompt, Reminder, View, ViewItem, text_length
from callboard.team.model import Model
from callboard.team.prices import listing_of, priced

_BYTES_PER_TOKEN = 4
_TOKENS_PER_ATTACHMENT = 1_000
_BYTES_PER_SCHEMA = 200
_SAMPLE = 1_000
_NOTHING_COUNTED = Usage(model_calls=1)

InputRates = dict[str, float | None]
"""Dollars for a token, by model. A look in the price table before each request would be too slow."""

_MARGIN = 1_000
"""For a server of which nothing is known, and which may count in another way."""
_MOST_CHARACTERS_PER_TOKEN = 5


class Meter:
    def __init__(self, model: Model, prompt: Prompt, rates: InputRates) -> None:
        self._ended: Usage | None = None
        self.cache_writes = 0
        self.size = 0
        """How much of the window the newest request and its response take."""
        self._model = model
        self._prompt = prompt
        self._rates = rates
        self._input_tokens = _input_tokens(prompt)

    @property
    def usage(self) -> Usage:
        """Of the attempts that have ended."""
        model = self._model
        return self._ended or Usage(model_calls=1, cost=0.0 if model.price or listing_of(model) else None)

    def begin(self, reader: StreamReader) -> None:
        """From here on the attempt counts, even if its job is stopped or dies."""
        if tell := self._prompt.on_usage:
            tokens, rate = self._input_tokens, self._input_rate()
            cost = None if rate is None else rounded(tokens * rate)
            sent = Usage(model_calls=1, input_tokens=tokens, estimated_calls=1, cost=cost)
            tell(self._model.name, self._with(sent))
            reader.on_progress = lambda so_far: tell(self._model.name, self._with(self._estimate(so_far)))

    def end(self, reader: StreamReader, *, was_at_work: bool) -> None:
        """After each request, also one that paused, since a long prompt has a rate of its own.

        `was_at_work` is False if the server turned the request away.
        """
        counts = reader.usage  # A server may give -1 for what it does not know.
        is_counted = counts and counts.input_tokens > 0 and counts.output_tokens >= 0
        if counts and is_counted and (reader.has_final_counts or not reader.written):
            used = priced(self._model, counts, reader.reported)
        elif was_at_work or reader.written:
            used = self._estimate(reader)
        else:
            return
        self._ended = self._with(used)
        self.cache_writes += reader.reported.cache_writes
        self.size = (reader.prompt_tokens or used.input_tokens) + used.output_tokens

    def pause(self) -> None:
        """After an attempt that failed, so that what was said of it is put right."""
        if tell := self._prompt.on_usage:
            tell(self._model.name, self.usage)

    def _with(self, attempt: Usage) -> Usage:
        """However many attempts it takes, it is one call."""
        if not self._ended:
            return attempt
        total = self._ended + attempt
        return total.model_copy(update={"model_calls": 1, "estimated_calls": min(total.estimated_calls, 1)})

    def _estimate(self, reader: StreamReader) -> Usage:
        known = reader.usage or _NOTHING_COUNTED
        counts = {
            "input_tokens": max(known.input_tokens, 0) or self._input_tokens,
            "output_tokens": max(known.output_tokens, _tokens(reader.written)),
            "estimated_calls": 1,
        }
        return priced(self._model, known.model_copy(update=counts), reader.reported)

    def _input_rate(self) -> float | None:
        model = self._model
        if model.price:
            return model.price.input / 1e6
        if model.name not in self._rates:
            cost = priced(model, Usage(input_tokens=_SAMPLE)).cost
            self._rates[model.name] = None if cost is None else cost / _SAMPLE
        return self._rates[model.name]


def estimated_tokens(text: str, attachments: int = 0) -> int:
    return _tokens(_bytes(text)) + attachments * _TOKENS_PER_ATTACHMENT


def _input_tokens(prompt: Prompt) -> int:
    tools = sum([_bytes(tool.description) + _BYTES_PER_SCHEMA for tool in prompt.tools])
    return _tokens(_bytes(prompt.instructions) + tools + View.of(prompt.view).total(_size))


def _size(item: ViewItem) -> int:
    if isinstance(item, Output):
        return _bytes(item.text) + sum([_bytes(call.arguments) for call in item.calls])
    attachments = 0 if isinstance(item, Reminder) else len(item.attachments)
    return _bytes(item.text) + attachments * _TOKENS_PER_ATTACHMENT * _BYTES_PER_TOKEN


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _tokens(size: int) -> int:
    return -(-size // _BYTES_PER_TOKEN)


def was_cut(request: ModelRequest, counted: int) -> bool:
    """Whether the server counted fewer tokens than any tokenizer would make of the prompt."""
    if not (counted and request.vendor.may_truncate):
        return False
    prompt, sent = request.prompt, request.view
    if request.model.vendor != "ollama":
        most = counted + _MARGIN
        if len(prompt.instructions) + sent.total(text_length) <= 2 * most:
            return False
        return _fewest_tokens(prompt.instructions) + sent.total(_fewest_in) > most
    # A small cut shows only against the count of the prompt before.
    added = takewhile(lambda item: not isinstance(item, Output), reversed(prompt.view))
    grown = prompt.counted and prompt.counted + sum(map(_surely_in, added))
    return counted < max(grown, _surely(prompt.instructions) + sent.total(_surely_in))


def _fewest_in(item: ViewItem) -> int:
    return _fewest_tokens(item.text)


def _surely_in(item: ViewItem) -> int:
    return _surely(item.text)


def _surely(text: str) -> int:
    return max(min(_fewest_tokens(text), len(text) // _MOST_CHARACTERS_PER_TOKEN), 0)


def _fewest_tokens(text: str) -> int:
    words = text.count(" ") - 2 * text.count("  ")
    # For scripts that are written without spaces: a token seldom holds over four of their characters.
    return words if text.isascii() else max(words, (len(text.encode()) - len(text)) // 8)
