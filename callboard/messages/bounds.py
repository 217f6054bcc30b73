"""Fixed limits on what is accepted. Input past one is refused at once."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from callboard.messages.errors import Busy, InvalidInput
from callboard.messages.transcript import Entry
from callboard.messages.typed import data_values
from callboard.messages.values import Data, well_formed

ID_CHARACTERS = 200
MESSAGE_CHARACTERS = 1_000_000
ATTACHMENT_CHARACTERS = 32_000_000
RESULT_CHARACTERS = 50 * 2**20
RESULT_ITEMS = 5_000_000
DATA_CHARACTERS = 256_000
QUEUED_MESSAGES = 32
BACKGROUND_WORK = 32
TIMERS = 100
"""Notes that are yet to be taken. This and the two above are for each conversation."""
QUESTIONS = 10
"""That a worker may ask its assigner before it gives an answer."""
UNPROMPTED_TURNS = 50
"""After so many turns that no user and no application began, no more can be set going."""
UNCUT_TOKENS = 250
"""A limit cuts no response that is shorter, since its request is paid for already."""
COMPENSATION_SECONDS = 30.0
"""For the `finally` blocks of a workflow that is cancelled."""
LONGEST_DELAY = 100 * 365 * 86_400
CLIENT_TOOLS = 128
SEARCH_CHARACTERS = 500
RUNNING_TURNS = 10_000
"""For each supervisor shard."""
UNLISTED = "callboard:"
"""An id that starts with this is reserved and never listed. Format 1 kept bookmarks under such ids."""
NO_TOOLS = "callboard:no-tools"
"""In a conversation whose data has this key, an agent can only answer in words."""


def check_id(kind: str, id: object) -> str:
    if not isinstance(id, str) or not 0 < len(id) <= ID_CHARACTERS or not id.isprintable():
        raise InvalidInput(
            f"The {kind} id must be text of 1 to {ID_CHARACTERS} printable characters, not {id!r:.80}."
        )
    return id


def check_name(what: str, name: object) -> str:
    """Of an owner or of a person. A missing one must never stand for everyone."""
    if not isinstance(name, str) or not name.strip() or len(name) > ID_CHARACTERS or not name.isprintable():
        raise InvalidInput(
            f"{what} must be text of 1 to {ID_CHARACTERS} printable characters, not {name!r:.80}."
        )
    return name


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise InvalidInput(f"{what} has {size:,} characters, and the limit is {limit:,}.")


def check_note(text: object, delay: object) -> tuple[str, float]:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"A note must be text that is not empty, not {text!r:.80}.")
    check_size("The note", len(text), MESSAGE_CHARACTERS)
    delay = delay.total_seconds() if isinstance(delay, timedelta) else delay
    if isinstance(delay, bool) or not isinstance(delay, int | float) or not 0 <= delay <= LONGEST_DELAY:
        raise InvalidInput(f"delay must be a number of seconds from 0 up to 100 years, not {delay!r:.80}.")
    return well_formed(text), float(delay)


def check_timers(timers: int) -> None:
    if timers >= TIMERS:
        raise Busy(f"A conversation may have only {TIMERS} notes that are yet to be taken. Cancel one first.")


def check_unprompted(turns: int) -> None:
    if turns >= UNPROMPTED_TURNS:
        raise Busy(
            f"{UNPROMPTED_TURNS} turns have started one another with no user, which is the limit. "
            "No more can be set going until the user writes."
        )


def check_entry(entry: Entry, text_limit: int = MESSAGE_CHARACTERS) -> None:
    check_size("The message", len(entry.text), text_limit)
    attached = sum(len(value or "") for file in entry.attachments for _, value in file)
    check_size("The message's attached data", attached, ATTACHMENT_CHARACTERS)


def check_data(data: Data) -> None:
    check_size("The conversation's data", size_of(data), DATA_CHARACTERS)


def size_of(data: Data) -> int:
    return sum(len(key) + len(value) for key, value in data.items())


def encode_data(values: Mapping[str, object], limit: int = DATA_CHARACTERS) -> Data:
    """Write each value as text, or say which one cannot be."""
    if not isinstance(values, Mapping):
        raise InvalidInput(f"A conversation's data is a mapping, not {type(values).__name__}.")
    data = {}
    for key, value in values.items():
        check_id("data", key)
        try:
            data[key] = data_values.dumps(value)
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidInput(f"data[{key!r}] cannot be stored as JSON: {error}") from None
    check_size("The conversation's data", size_of(data), limit)
    return data


def decode_data(data: Data) -> dict[str, Any]:
    return {key: data_values.loads(text) for key, text in data.items()}
