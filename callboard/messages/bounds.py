"""Fixed limits on what is accepted. Input past one is refused at once."""

from collections.abc import Mapping

from pydantic_core import PydanticSerializationError, to_json

from callboard.messages.errors import InvalidInput
from callboard.messages.steps import Data
from callboard.messages.transcript import Entry
from callboard.messages.values import well_formed_json

ID_CHARACTERS = 200
MESSAGE_CHARACTERS = 1_000_000
ATTACHMENT_CHARACTERS = 32_000_000
RESULT_CHARACTERS = 1_000_000
DATA_CHARACTERS = 256_000
QUEUED_MESSAGES = 32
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


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise InvalidInput(f"{what} has {size:,} characters, and the limit is {limit:,}.")


def check_entry(entry: Entry, text_limit: int = MESSAGE_CHARACTERS) -> None:
    check_size("The message", len(entry.text), text_limit)
    attached = sum(len(value or "") for file in entry.attachments for _, value in file)
    check_size("The message's attached data", attached, ATTACHMENT_CHARACTERS)


def check_data(data: Data) -> None:
    check_size("The conversation's data", size_of(data), DATA_CHARACTERS)


def size_of(data: Data) -> int:
    return sum(len(key) + len(value) for key, value in data.items())


def encode_data(values: Mapping[str, object], limit: int = DATA_CHARACTERS) -> Data:
    """Write each value as JSON, or say which one cannot be."""
    if not isinstance(values, Mapping):
        raise InvalidInput(f"A conversation's data is a mapping, not {type(values).__name__}.")
    data = {}
    for key, value in values.items():
        try:
            data[check_id("data", key)] = to_json(well_formed_json(value)).decode()
        except (PydanticSerializationError, RecursionError) as error:
            raise InvalidInput(f"data[{key!r}] cannot be stored as JSON: {error}") from None
    check_size("The conversation's data", size_of(data), limit)
    return data
