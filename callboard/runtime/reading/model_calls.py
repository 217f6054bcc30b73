"""A conversation's model calls, worked out from its records. No request is stored."""

import asyncio
import copy
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from callboard.actors.session import changes as c
from callboard.actors.session import compaction
from callboard.actors.session.session import Session
from callboard.actors.session.setup import SETUP, PrivateSetup, Setup
from callboard.journal import records as r
from callboard.messages import requests as q
from callboard.messages.errors import InvalidInput
from callboard.messages.model_calls import ModelItem, RecordedCall, RequestedCall
from callboard.messages.transcript import Entry
from callboard.models import rendering
from callboard.models.apis import APIS, ApiSpec
from callboard.models.request import with_demand
from callboard.models.transport.encoding import load
from callboard.models.vendors import Vendor
from callboard.models.view import FunctionCall, Reminder, RequestForm, View, ViewItem
from callboard.runtime.conversation import Conversation
from callboard.runtime.reading.stored_sessions import StoredSessions, whole_records

_OF_THE_SETUP = ("model", "instructions", "tools", "output_schema")


async def fetch_calls(chat: Conversation, start: int, limit: int | None) -> tuple[RecordedCall, ...]:
    if not all(type(number) is int and number >= 0 for number in (start, limit or 0)):
        raise InvalidInput(f"start and limit are whole numbers of at least 0, not {start!r} and {limit!r}.")
    records = await whole_records(chat)
    setups = await chat.ask(q.GetSetups(digests=await asyncio.to_thread(_digests_in, records)))
    return await asyncio.to_thread(lambda: tuple(_calls(chat.id, records, setups, start, limit)))


def _digests_in(records: Iterable[r.Record]) -> tuple[str, ...]:
    steps = (record.progress for record in records if isinstance(record, r.Saved) and record.progress.usage)
    changes = chain.from_iterable(c.CHANGES.unpack(step.log) for step in steps)
    return tuple({change.setup for change in changes if isinstance(change, c.Prompted) and change.setup})


def _calls(
    conversation: str, records: Sequence[r.Record], packed: Mapping[str, bytes], start: int, limit: int | None
) -> Iterator[RecordedCall]:
    setups = {digest: SETUP.unpack(data) for digest, data in packed.items()}
    stored, number = StoredSessions(conversation), -1
    for record in stored.records(records):
        if not isinstance(record, r.Saved):
            continue
        time.sleep(0)  # Lets the event loop's thread run now, and not after Python's usual 5 ms.
        usage = record.progress.usage  # A step has at most one call, since each needs a permit.
        number += bool(usage)
        if limit is not None and number >= start + limit:
            return
        found: dict[str, Any] = {"not_recorded": (*_OF_THE_SETUP, "items", "response", "seconds")}
        for session, change in stored.changes(record):
            if not usage or number < start:
                continue
            if isinstance(change, c.Prompted):
                found = _request(session, change, setups)
            elif isinstance(change, c.Responded):
                if "items" not in found:
                    missing = (*_OF_THE_SETUP, "seconds")
                    found = {"items": _items(session.view(), None), "not_recorded": missing}
                found["response"] = _response(session, change)
        if usage and number >= start:
            job, state = stored.state.open_job(record.job), stored.state
            found |= {"turn": state.tree_of(job).id, "agent": job.agent, "assignment": job.assignment_id}
            items = found.pop("items", None)  # To validate them would take as long as there are.
            yield RecordedCall(number=number, at=state.now, usage=usage, **found).model_copy(
                update={"items": items}
            )


def _request(session: Session, change: c.Prompted, setups: Mapping[str, Setup]) -> dict[str, Any]:
    setup = setups.get(change.setup or session.setup)
    form = setup.form if setup else None
    found: dict[str, Any] = {
        "seconds": change.ms / 1_000,
        "waited": (change.waited_ms or 0) / 1_000,
        "error": change.error,
    }
    view: Sequence[ViewItem] = session.view()
    if change.summarised:
        view = [Entry(role="user", text=change.summarised.whole(compaction.as_text(session)))]
        summary = None if change.summary is None else ModelItem(role="assistant", text=change.summary)
        found |= {"purpose": "summary", "response": summary}
    elif change.trial:
        trial = copy.deepcopy(session, {id(session.entries): session.entries})
        for remedy in c.CHANGES.unpack(change.trial):
            trial.apply(remedy)
        view = trial.view()
    found["items"] = _items(view, form)
    if not setup:
        return found | {"not_recorded": _OF_THE_SETUP}
    text = "" if change.summarised else change.private_setup(session.private_setup)
    private = PrivateSetup.model_validate_json(text or "{}")
    instructions = private.instructions if setup.instructions is None else setup.instructions
    return found | {
        "model": form.model if form else None,
        "instructions": with_demand(instructions, form.schema_demand if form else ""),
        "tools": (*setup.tools, *private.tools) if not form or form.offers_tools else (),
        "output_schema": setup.output_schema,
    }


def _items(view: Sequence[ViewItem], form: RequestForm | None) -> tuple[ModelItem, ...]:
    """By the code that made the request. Without its form, as for a server of which nothing is known."""
    vendor, api = Vendor(), APIS[form.api if form else "responses"]
    if form:
        vendor = replace(
            vendor,
            cue_role=form.cue_role,
            alternates=form.alternates,
            user_may_follow_tool=form.user_may_follow_tool,
            nine_character_call_ids=form.nine_character_call_ids,
        )
        view = [*view, Reminder(text=rendering.ANSWER_NOW)] if form.is_nudged else view
    history = rendering.render(View.of(view), vendor, api, form.origin if form else None)
    # The calls of a session share the objects for what they have in common.
    settled: list[ModelItem] = history.fold(
        ModelItem, list, lambda done, more: done.extend(_item(one, api) for one in more)
    )
    items = (*settled, *(_item(message, api) for message in history.rest))
    if api.user_speaks_first and items[0].role == "assistant":
        return _item(rendering.Message("user", rendering.OPENING), api), *items
    return items


def _item(message: rendering.Message, api: ApiSpec) -> ModelItem:
    attachments = message.attachments if message.role != "tool" or api.results_carry_attachments else ()
    remarks = [rendering.unshown(one) for one in attachments if not api.shows(one)]
    return ModelItem(
        role="user" if api.user_speaks_first and message.role in ("system", "developer") else message.role,
        text="\n".join([message.text, *remarks]),
        attachments=tuple(filter(api.shows, attachments)),
        calls=_requested(message.calls),
        answers=message.answers or None,
        provider_data=message.native,
    )


def _response(session: Session, change: c.Responded) -> ModelItem:
    output = change.output
    return ModelItem(
        role="assistant",
        text=session.entries[change.entry].text if change.entry else output.text,
        calls=_requested(output.calls),
        provider_data=load(output.native) if output.native and not output.edited else None,
    )


def _requested(calls: Iterable[FunctionCall]) -> tuple[RequestedCall, ...]:
    return tuple(RequestedCall(id=call.id, name=call.name, arguments=call.arguments) for call in calls)
