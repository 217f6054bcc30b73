"""Quotation marks in a batch's input never swallow a row, and numbers keep their digits."""

import csv

import pytest

from callboard import InvalidInput
from callboard.cli.batches.row_files import read_rows

REVIEWS = ['"Never again, my wife said', "The strap broke", 'I had ordered the 24"', '"Late" again', '"Fine"']


def texts(path):
    return [row.cells[0] for row in read_rows(path, ["text"])]


@pytest.mark.parametrize("line", ["{id}\t{text}", "{text}\t{id}", "{id}\t{text}\t"])
@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_plain_tsv_file_keeps_its_rows_and_its_marks(tmp_path, line, count):
    rows = [line.format(id=id, text=text) for id, text in [("id", "text"), *enumerate(REVIEWS[:count])]]
    (tmp_path / "rows.tsv").write_text("\n".join(rows))
    assert texts(tmp_path / "rows.tsv") == REVIEWS[:count]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("more", [[], ["Hi,\nthanks, Ann", "a\tb"]])
def test_a_file_that_a_spreadsheet_quoted_is_read_so(tmp_path, delimiter, more):
    with (tmp_path / "rows.txt").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(REVIEWS + more)])
    assert texts(tmp_path / "rows.txt") == REVIEWS + more


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", 'id,text\nT-1,"Never again\nT-2,It broke\nT-3,The 24"\n'),
        ("rows.txt", 'id|text\n1|"Never again\n2|The 24"\n'),
        ("rows.tsv", 'id\ttext\tnote\n1\t"Never again\n2\tThe 24"\n'),
        ("rows.tsv", 'text\n"Never again\nThe 24"\n'),
    ],
)
def test_marks_that_may_hide_rows_are_refused_with_the_line(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InvalidInput, match="mark on line 2"):
        texts(tmp_path / name)


def test_a_json_number_keeps_its_digits(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": 1.234567890123456789}\n{"text": {"a": [1e999, 2.5]}}\n')
    assert texts(tmp_path / "rows.jsonl") == ["1.234567890123456789", '{"a": [1e999, 2.5]}']
