"""A conversation as JSON data."""

from collections.abc import Iterable
from typing import Any

from callboard.messages import exact_json
from callboard.messages.events import Assignment, Event, Summary
from callboard.messages.steps import Data
from callboard.messages.transcript import Entry


def exported(
    summary: Summary,
    transcript: Iterable[Entry],
    data: Data,
    events: Iterable[Event],
    assignments: Iterable[Assignment],
) -> dict[str, Any]:
    return {
        **summary.model_dump(mode="json"),
        "transcript": [entry.model_dump(mode="json", exclude_none=True) for entry in transcript],
        "data": {key: exact_json.loads(value) for key, value in data.items()},
        "events": [
            event.model_dump(mode="json", exclude_none=True, exclude={"exact_output"}) for event in events
        ],
        "assignments": [assignment.model_dump(mode="json") for assignment in assignments],
    }
