"""Text from users, models and tools is only ever text: it cannot move the cursor or colour the terminal."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from callboard.messages import exact_json
from callboard.messages.events import Event
from callboard.messages.usage import Usage
from callboard.messages.waits import Approval, Pending

# Control characters, lone surrogates, and the overrides that reorder what a person is asked to approve.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """Spells out what a terminal would act on. Line breaks and tabs stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, longest: int | None = None) -> str:
    line = " ".join(plain(text).split())
    return line if longest is None or len(line) <= longest else line[: longest - 1] + "…"


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Not a table that fits the terminal: it would cut the ids, which are there to be copied."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def as_json(value: Any, indent: int | None = None) -> str:
    """JSON that is safe to print, and still means the same."""
    text = exact_json.dumps(value, indent=indent)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def arguments_in(call: Approval | Pending | Event) -> Mapping[str, Any] | None:
    """With all the digits of their numbers."""
    return dict(exact_json.loads(call.exact_arguments)) if call.exact_arguments else call.arguments


def call_text(tool: str | None, arguments: Mapping[str, Any] | None) -> str:
    given = ", ".join(f"{one_line(name)}={as_json(value)}" for name, value in (arguments or {}).items())
    return f"{one_line(tool or '')}({given})"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def usage_text(usage: Usage) -> str:
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    return (
        f"{counted(usage.model_calls, 'model call')}, "
        f"{counted(usage.input_tokens, 'token')} in{cached}, {usage.output_tokens:,} out"
        + (f", {dollars(usage.cost)}" if usage.cost else "")
        + (f" (estimated for {counted(usage.estimated_calls, 'call')})" if usage.estimated_calls else "")
    )


def marked(figure: str, usage: Usage) -> str:
    """A count of tokens or a cost, with a tilde if part of it is an estimate."""
    return f"~{figure}" if usage.estimated_calls and figure != "-" else figure


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.2f}s"


def dollars(cost: float | None) -> str:
    """One call often costs less than a cent, so small amounts get more digits."""
    if cost is None:
        return "-"
    return f"${cost:,.{2 if cost >= 1 or not cost else 4 if cost >= 0.001 else 6}f}"


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup and leaves wrapping to the terminal."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def pending_text(pending: Pending) -> str:
    """Follows the member's name."""
    if pending.tool is None:
        return f"is to answer: {one_line(pending.message or '')}"
    reference = f", with the reference {one_line(pending.reference)}" if pending.reference else ""
    return f"waits for the result of {call_text(pending.tool, arguments_in(pending))}{reference}"
