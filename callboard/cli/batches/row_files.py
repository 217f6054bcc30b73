"""The rows of a CSV or JSON Lines file, as people save them. The file is read as it goes, never whole."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice, pairwise, tee
from pathlib import Path
from typing import Any, Literal

from callboard.cli.text import counted
from callboard.cli.text_input import file_lines
from callboard.messages.errors import InvalidInput

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"
"""As the delimiter of a file with one column, so that a comma in its text stays text."""
_HEADER_LINES = 20
"""A title may stand above the header."""
_USUAL_COLUMNS = ("message", "text", "prompt")
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: Sequence[str]
    """One for each column that was asked for. Only quotation marks keep the space around one."""


def read_rows(path: Path, columns: Sequence[str | None]) -> Iterator[Row]:
    """A column of None is the message's, where it was not named: the only one, or one with a usual name."""
    if not path.is_file():
        raise InvalidInput(f"There is no file {path}." if not path.exists() else f"{path} is not a file.")
    with suppress(OSError), path.open("rb") as raw:  # Reading the lines reports an OSError.
        if raw.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise InvalidInput(f"{path} is a spreadsheet or an archive. Save it as CSV in UTF-8.")
    first = next((line.lstrip() for line in file_lines(path) if line.strip()), "")
    if not first:
        raise InvalidInput(f"{path} is empty.")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or first.startswith("{")
    return _json_rows(path, columns) if is_json else _csv_rows(path, columns)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _places(names: Sequence[str], column: str | None) -> list[int]:
    """Where the column may be. An exact name wins over one in another letter case."""
    if column is None:
        named = [place for place, name in enumerate(names) if name.strip()]
        usual = (_places(names, name) for name in _USUAL_COLUMNS)
        return next(filter(None, usual), named if len(named) == 1 else [])
    exact = [place for place, name in enumerate(names) if name == column]
    return exact or [place for place, name in enumerate(names) if _plain(name) == _plain(column)]


def _find(where: str, names: Sequence[str], columns: Sequence[str | None]) -> list[int]:
    for column in columns:
        if len(places := _places(names, column)) > 1:
            raise InvalidInput(f"{where} has the column {names[places[0]]!r} twice. Rename one.")
        if not places:
            listed = ", ".join(repr(name[:40]) for name in names[:30] if name.strip()) or "none"
            if column is None:
                raise InvalidInput(
                    f"{where} has the columns {listed}. Name the message's with --column, or use --template."
                )
            raise InvalidInput(f"{where} has no column {column!r}. It has {listed}.")
    return [_places(names, column)[0] for column in columns]


def _json_rows(path: Path, columns: Sequence[str | None]) -> Iterator[Row]:
    for number, line in enumerate(file_lines(path), 1):
        if not line.strip():
            continue
        where, advice = f"Line {number} of {path}", "JSON Lines has one whole object on each line."
        try:
            # Files that were concatenated each bring a byte order mark.
            value = json.loads(line.strip().removeprefix("\ufeff"), parse_float=_Number)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{where} is not JSON ({getattr(error, 'msg', error)}). {advice}") from None
        fields = {"message": value} if isinstance(value, str) else value
        if not isinstance(fields, dict):
            raise InvalidInput(f"{where} is not an object. {advice}")
        values = list(fields.values())
        yield Row(number, [_as_text(values[place]) for place in _find(where, list(fields), columns)])


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else _as_json(value)


@dataclass(frozen=True)
class _Number:
    written: str


def _as_json(value: Any) -> str:
    if isinstance(value, _Number):  # Spelled as Python would, unless that loses a digit.
        short = repr(float(value.written))
        return short if Decimal(short) == Decimal(value.written) else value.written
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(key)}: {_as_json(one)}" for key, one in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _cells(
    path: Path, delimiter: str, skipped: int = 0, *, quoted: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it begins."""
    csv.field_size_limit(_LONGEST_CELL)
    lines, written = tee(line.removeprefix("\ufeff") for line in islice(file_lines(path), skipped, None))
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting)
    line = skipped + 1
    try:
        for cells in reader:
            row = "".join(islice(written, skipped + reader.line_num + 1 - line))
            if any(map(str.strip, cells)):
                yield line, [_trimmed(cell, row if quoted else "") for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(
            f"The row on line {line} of {path} has a quotation mark that is not closed, or text after the "
            f'closing one ({error}). Inside a quoted cell, write "" for each.'
        ) from None


def _trimmed(cell: str, row: str) -> str:
    """`csv` does not say which cells were quoted, so the row as written is asked."""
    bare = cell.strip()
    return cell if bare != cell and '"' + cell.replace('"', '""') + '"' in row else bare


def _header(path: Path, columns: Sequence[str | None]) -> tuple[int, str, list[str]]:
    """Its line, the delimiter and the names. It is the first row that has the columns, or else the first."""
    rows: list[tuple[int, str, list[str]]] = []
    for delimiter in _DELIMITERS:  # Not `csv.Sniffer`, which titles and the commas in messages mislead.
        with suppress(InvalidInput):  # If this is the right delimiter, reading the rows raises it again.
            for line, cells in islice(_cells(path, delimiter), _HEADER_LINES):
                names = [cell.strip() for cell in cells]
                rows += [] if re.fullmatch("sep=.?", names[0]) else [(line, delimiter, names)]
    # A name may hold another delimiter, even more often than the line holds its own.
    fitting = {
        row[:2]
        for row, below in pairwise(rows)
        if _is_header_for(row, *below[1:]) and _has_columns(row[2], columns)
    }
    rows.sort(key=lambda row: (row[0], row[:2] not in fitting, -len(row[2])))
    likeliest = {line: (line, delimiter, cells) for line, delimiter, cells in reversed(rows)}
    if not likeliest:
        next(_cells(path, ","), None)
        raise InvalidInput(f"{path} has no header.")
    ordered = [likeliest[line] for line in sorted(likeliest)]
    for place, (line, delimiter, names) in enumerate(ordered):
        # Below a row of the same shape, a cell that says "text" is more likely data than a name.
        if not any(columns) and any(_is_header_for(above, delimiter, names) for above in ordered[:place]):
            continue
        # Only the first line can be a lone name. Further down, it would be one of the messages.
        is_wide = sum(map(bool, names)) > 1
        if (is_wide or line == ordered[0][0] or all(columns)) and _has_columns(names, columns):
            return line, delimiter, names
    return ordered[0]


def _has_columns(names: Sequence[str], columns: Sequence[str | None]) -> bool:
    wanted = ([column] if column else _USUAL_COLUMNS for column in columns)
    return all(any(_places(names, name) for name in choices) for choices in wanted)


def _is_header_for(above: tuple[int, str, list[str]], delimiter: str, cells: list[str]) -> bool:
    _, its_delimiter, names = above
    return its_delimiter == delimiter and len(names) == len(cells) and sum(map(bool, names)) > 1


def _has_no_quoting(path: Path, delimiter: str, header: int, width: int) -> bool:
    """Spreadsheets quote a TSV file's cells as CSV does. Most other programs write `"` as plain text."""
    is_plain = False
    for _, cells in _cells(path, delimiter, header - 1, quoted=False):
        if len(cells) < width or any(cells[width:]):
            return False
        # Each line is a whole row here, and a writer that quotes would have escaped this quotation mark.
        is_plain |= any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    if is_plain and width == 1:  # With one column, part of a quoted cell also looks like a whole row.
        with suppress(InvalidInput):
            return not any("\n" in cells[0].strip() for _, cells in _cells(path, delimiter, header - 1))
    return is_plain


def _may_hide_rows(cells: list[str], delimiter: str) -> bool:
    """Whether each further line of a cell begins with an id like the row's own."""
    shape = re.sub(r"\d+", "0", cells[0])
    for cell in cells[1:] if "0" in shape else ():
        starts = [line.partition(delimiter) for line in cell.split("\n")[1:] if line.strip()]
        if starts and all(
            found and re.sub(r"\d+", "0", start.strip()) == shape for start, found, _ in starts
        ):
            return True
    return False


def _csv_rows(path: Path, columns: Sequence[str | None]) -> Iterator[Row]:
    header, delimiter, names = _header(path, columns)
    if len(names) == 1 and None in columns and not any(_places(names, name) for name in _USUAL_COLUMNS):
        raise InvalidInput(
            f"Line {header} of {path} is {names[0][:60]!r}. If that is the header, name it with --column. "
            "If it is not, add a header such as 'message'."
        )
    places = _find(f"The header on line {header} of {path}", names, columns)
    delimiter = delimiter if len(names) > 1 else _ONE_COLUMN
    may_be_plain = delimiter == "\t" or (delimiter == _ONE_COLUMN and path.suffix.lower() != ".csv")
    quoted = not (may_be_plain and _has_no_quoting(path, delimiter, header, len(names)))
    least = max(place for place, name in enumerate(names, 1) if name)
    for line, cells in islice(_cells(path, delimiter, header - 1, quoted=quoted), 1, None):
        bare = [cell.strip() for cell in cells]
        if _may_hide_rows(bare, delimiter) or (may_be_plain and len(names) == 1 and "\n" in bare[0]):
            raise InvalidInput(
                f"A quotation mark on line {line} of {path} makes one cell of several lines that look like "
                'rows. If they are rows, put that cell in quotation marks and write "" for each inside it. '
                "If they are one cell, save the file as JSON Lines."
            )
        if any(bare[len(names) :]):
            raise InvalidInput(
                f"Line {line} of {path} has {len(cells)} cells, and the header has {len(names)}. A cell "
                f"that holds {delimiter!r} or a line break needs quotation marks around it."
            )
        if len(cells) < least:  # Any of them may be the one that is missing.
            raise InvalidInput(
                f"Line {line} of {path} has {counted(len(cells), 'cell')}, and the header has {least}. An "
                f"empty cell needs its {delimiter!r} too, and one with a line break needs quotation marks."
            )
        if bare != names and sorted(bare) == sorted(names):
            raise InvalidInput(
                f"Line {line} of {path} is the header in another order. Give all rows one order."
            )
        if bare != names or len(names) == 1:  # Files that were concatenated each bring a header.
            yield Row(line, [cells[place] for place in places])
