"""Reads the annotations of either API."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from callboard.messages.transcript import Citation
from callboard.messages.values import well_formed_json

_KINDS = ("file_citation", "container_file_citation", "file_path", "url_citation")


def citations_from(annotations: Iterable[Mapping[str, Any]] | None, offset: int = 0) -> Iterator[Citation]:
    """`offset` is where the annotated part begins in the whole text. Unknown kinds are passed over."""
    for annotation in annotations or ():
        if (kind := annotation.get("type")) not in _KINDS:
            continue
        # Chat Completions nests the fields under the kind's name.
        fields = well_formed_json(dict(annotation.get(kind) or annotation))
        start, end = (
            fields.get("index") if fields.get(name) is None else fields[name]
            for name in ("start_index", "end_index")
        )
        yield Citation(
            kind=kind,
            start=None if start is None else start + offset,
            end=None if end is None else end + offset,
            **{name: fields.get(name) for name in ("file_id", "container_id", "filename", "url", "title")},
        )
