"""A batch's output: JSON Lines that has each row once, however often the batch is stopped and run again."""

import hashlib
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TextIO

import filelock

from callboard.cli.text import as_json
from callboard.messages.errors import InvalidInput, TurnFailed
from callboard.runtime.batches.batch import KeyReused
from callboard.runtime.batches.items import Outcome, conversation_prefix, first_run_of

_LINE_START = b'{"index": '


class ResultFile:
    """Lines of earlier runs stay in place until this run has met their rows. Their copy here is on disk."""

    def __init__(self, path: Path, batch: str, db: sqlite3.Connection) -> None:
        self._path, self._batch, self._db = path, batch, db
        self._file: TextIO | None = None
        self._has_stale_lines = False
        db.execute("CREATE TABLE lines (id TEXT PRIMARY KEY, line TEXT, is_met INTEGER)")
        if path.exists():
            self._keep_finished()

    def _keep_finished(self) -> None:
        """The others are run again. A kill may have cut the last line short."""
        with self._path.open("rb") as earlier:
            for number, line in enumerate(earlier, 1):
                if not line.strip() or (not line.endswith(b"\n") and _LINE_START.startswith(line[:10])):
                    continue
                try:
                    result = json.loads(line)
                    id, is_done = result["conversation"], result["status"] == "done"
                except (ValueError, TypeError, KeyError):
                    raise self._taken(f"has something other than a batch's result on line {number}") from None
                if id and not str(id).startswith(conversation_prefix(self._batch)):
                    raise self._taken(f"has the results of another batch than {self._batch!r}")
                if is_done:
                    self._keep(first_run_of(str(id)), as_json(result), is_met=False)

    def _taken(self, how: str) -> InvalidInput:
        return InvalidInput(f"{self._path} {how}, and is left as it is. Name another file with --out.")

    def _keep(self, id: str, line: str, *, is_met: bool) -> None:
        self._db.execute("INSERT OR REPLACE INTO lines VALUES (?, ?, ?)", (id, line, is_met))

    def write(self, outcome: Outcome) -> None:
        self._file = self._file or self.rewrite()
        id, line = first_run_of(outcome.conversation or str(outcome.index)), _line(outcome)
        earlier = self._db.execute("SELECT line FROM lines WHERE id = ?", (id,)).fetchone()
        if earlier and isinstance(outcome.error, KeyReused):  # Nothing ran, so the key's answer still stands.
            line = as_json(json.loads(earlier[0]) | {"index": outcome.index})
        self._keep(id, line, is_met=True)
        if earlier == (line,):
            return
        self._has_stale_lines |= bool(earlier)  # As when rows above it were added or removed.
        if not earlier:
            print(line, file=self._file, flush=True)

    def finish(self) -> int:
        """After the last row. Drops the lines of rows that the input no longer has, and counts them."""
        gone = self._db.execute("DELETE FROM lines WHERE NOT is_met").rowcount
        self._has_stale_lines |= bool(gone) or not self._file
        return gone

    def rewrite(self) -> TextIO:
        draft = self._path.with_name(f".{self._path.name}.new")
        with draft.open("w", encoding="utf-8") as file:
            if self._path.exists():
                shutil.copymode(self._path, draft)
            file.writelines(f"{line}\n" for (line,) in self._db.execute("SELECT line FROM lines"))
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(self._path).open("a", encoding="utf-8")

    def close(self) -> None:
        if self._file:
            self._file.close()
        if self._has_stale_lines:
            self.rewrite().close()


@contextmanager
def result_file(given: Path, batch: str) -> Iterator[ResultFile]:
    path = given.resolve()
    if not (path.is_file() or (path.parent.is_dir() and not path.exists())):
        raise InvalidInput(f"--out must be a file in a folder that exists, and {given} is not.")
    if not os.access(path.parent, os.W_OK):
        raise InvalidInput(f"{given} cannot be written, because its folder is read-only.")
    lock = Path(tempfile.gettempdir(), f"callboard-{hashlib.sha256(bytes(path)).hexdigest()[:24]}.lock")
    try:
        with (
            filelock.FileLock(lock, blocking=False),
            closing(sqlite3.connect("")) as db,
            closing(ResultFile(path, batch, db)) as results,
        ):
            yield results
    except filelock.Timeout:
        raise InvalidInput(f"Another batch is writing {given}. Wait for it, or stop it.") from None
    except (OSError, sqlite3.Error) as error:
        raise InvalidInput(
            f"{given} cannot be written ({error}). The store has the results, so run the command again."
        ) from None


def _line(outcome: Outcome) -> str:
    reply, error = outcome.reply, outcome.error
    result = {
        "index": outcome.index,
        "key": outcome.key,
        "status": reply.status if reply else "failed",
        "text": reply.text if reply else None,
        "output": reply.model_dump(mode="json", by_alias=True, include={"output"})["output"]
        if reply
        else None,
        "error": str(error) if error else None,
        "code": error.code if isinstance(error, TurnFailed) else None,
        "conversation": outcome.conversation,
        "usage": outcome.usage.model_dump(),
    }
    return as_json(result)
