"""Reading `.env` files, whichever editor wrote them."""

import io
from pathlib import Path

from dotenv import load_dotenv

from callboard.cli.text import decoded
from callboard.messages.errors import CallboardError


def load_env(folder: Path) -> None:
    """Add the variables in the folder's `.env`, if it has one. Those that are already set stay."""
    file = folder / ".env"
    if not file.is_file():  # A virtual environment is often a folder of this name.
        return
    try:
        load_dotenv(stream=io.StringIO(decoded(file.read_bytes()), newline=None))
    except OSError as error:
        raise CallboardError(f"{file} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise CallboardError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None
