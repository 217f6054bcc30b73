"""A batch's name without `--name`. Other folders' files give the same, so the output tells whose it is."""

import shlex
from pathlib import Path

from callboard.cli.options import those_given
from callboard.messages.errors import Conflict
from callboard.runtime.batches.items import conversation_prefix
from callboard.runtime.blocking import BlockingRuntime

_PAGE = 1_000


def default_name(rows: Path, out: Path) -> str:
    """Without the folders, so that a project can move and its finished rows do not run again."""
    return f"{rows.stem[:90]}-{out.stem[:90]}"


def claim(name: str, out: Path, runtime: BlockingRuntime, tenant: str | None) -> None:
    """Either guess about a new output file could do harm: skip new rows, or repeat finished ones."""
    if not out.exists():
        if _has_begun(name, runtime, tenant):
            raise Conflict(
                f"A batch named {name!r}, after files with these names, has already begun, and there is no "
                f"{out} to show that this is the same one.\n"
                "  To run these rows as a new batch, add --name with a new name.\n"
                f"  To go on with that batch and take its answers, add --name {shlex.quote(name)}."
            )
        out.touch()  # Before any row begins, so that the same command goes on after a kill.


def _has_begun(name: str, runtime: BlockingRuntime, tenant: str | None) -> bool:
    whose, prefix, before = those_given(tenant=tenant), conversation_prefix(name), None
    if any(row.usage.model_calls for row in runtime.usage(by=(), batch=name, **whose)):
        return True
    while page := runtime.conversations(before=before, limit=_PAGE, **whose):
        if any(one.id.startswith(prefix) for one in page):
            return True
        if runtime.chart.first in runtime.chart.with_model:  # It has done nothing without a model's call.
            break
        before = page[-1].updated_at
    return False
