"""Reading `.env` files, whichever editor wrote them."""

import codecs
import io
from pathlib import Path

from dotenv import load_dotenv

from callboard.messages.errors import CallboardError


def load_env(folder: Path) -> None:
    """Add the variables in the folder's `.env`, if it has one. Those that are already set stay."""
    file = folder / ".env"
    if not file.is_file():  # A virtual environment is often a folder of this name.
        return
    try:
        data = file.read_bytes()
        # Windows PowerShell writes UTF-16, and Notepad puts a mark before UTF-8.
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
        load_dotenv(stream=io.StringIO(text, newline=None))
    except OSError as error:
        raise CallboardError(f"{file} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise CallboardError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None
