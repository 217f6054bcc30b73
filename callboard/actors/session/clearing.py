"""Setting results aside: a large one before the model sees it, and old ones when the view is nearly full."""

from collections import defaultdict
from collections.abc import Iterable

from callboard.actors.job import JobContext
from callboard.actors.session.changes import Outdated, SetAside
from callboard.actors.tools.built_in import READER
from callboard.messages.steps import MadeRoom, Warned

CHARACTERS_PER_TOKEN = 4
_LARGE_WITHOUT_WINDOW = 100_000
_PREVIEW = 8_000
_WORTH_CLEARING = 400

SET_ASIDE = Warned(
    outcome="clipped", text="The model sees the ends of a large result, and can read the rest."
)


def default_limit(job: JobContext) -> int:
    window = job.model.context_window
    return window * CHARACTERS_PER_TOKEN // 8 if window else _LARGE_WITHOUT_WINDOW


def set_aside_large(job: JobContext) -> bool:
    """Before their first model call, so that the view of them never changes."""
    session, default = job.session, default_limit(job)
    previews: defaultdict[int, list[str]] = defaultdict(list)
    for key, new in session.unseen.items():
        limit = getattr(job.toolset.get(new.tool or ""), "max_result", None) or default
        is_page = new.tool is not None and new.tool == session.aside.reader
        if (new.size > limit or new.is_partial) and key not in session.aside.ids and not is_page:
            previews[min(limit, _PREVIEW)].append(key)
    for characters, keys in previews.items():
        set_aside(job, keys, characters)
    return bool(previews)


def clear_old(job: JobContext, kept: int) -> bool:
    """All at once but the newest `kept` characters, so that the next requests extend one another again."""
    session, keys = job.session, []
    for key, shown in reversed(list(session.clearable())):
        kept -= len(shown.text)
        is_worth_it = len(shown.text) > _WORTH_CLEARING or shown.attachments
        if kept < 0 and key not in session.unseen and is_worth_it and session.aside.shown.get(key) != 0:
            keys.append(key)
    return _clear(job, keys)


def clear_kept(job: JobContext, room: int) -> bool:
    """What tools keep stays until it fills half the `room`. Then the newest quarter does."""
    session, keys, size = job.session, [], 0
    for exchange, call in reversed(list(session.kept_results)):
        if call.result and call.result.is_kept:
            size += (length := len(call.result.text))
            if size > room / 4 and length > _WORTH_CLEARING and exchange is not session.exchange:
                keys.append(call.ref)
    return size > room / 2 and _clear(job, keys)


def withdraw_outdated(job: JobContext) -> None:
    """The model must not go on following a skill that has since been edited or removed."""
    if given := job.session.versioned:
        current = {version for one in job.agent.tools for version in (one.versions or {}).values()}
        if gone := tuple(version for version in given if version not in current):
            job.change(Outdated(versions=gone))


def _clear(job: JobContext, keys: list[str]) -> bool:
    """`keys` has the newest first."""
    if keys:
        set_aside(job, reversed(keys), 0)
        text = f"The model now sees ids in place of its older results ({len(keys)}), and can read them again."
        job.report(MadeRoom(outcome="cleared", text=text))
    return bool(keys)


def set_aside(job: JobContext, keys: Iterable[str], characters: int) -> None:
    reader = job.session.aside.reader or READER
    while not job.session.aside.reader and reader in job.toolset:  # The agent's own keeps its name.
        reader += "_"
    job.change(SetAside(keys=tuple(keys), characters=characters, reader=reader))
    job.toolset.offer_reader(job)
