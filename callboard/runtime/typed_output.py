"""A structured answer is stored as data. The caller's process has the model that it was made from."""

import logging

from pydantic import ValidationError

from callboard.messages.events import Event
from callboard.messages.typed.carrying import adapter_of, as_json, read
from callboard.team.signatures import complaints, parse_answer
from callboard.team.team import Team

log = logging.getLogger("callboard")

_OUTDATED = (
    "The answer of turn %r in conversation %r no longer fits %s (%s), so reply.output is a dict. "
    "Give each new field a default."
)


def with_typed_output(event: Event, team: Team | None, conversation: str) -> Event:
    """Turn a structured answer back into its model, if this process has the team and it still fits."""
    reply, exact = event.reply, event.exact_output
    if not reply or reply.output is None:
        return event
    if team and (agent := team.agents.get(reply.agent)) and (model := agent.output):
        try:
            output = (
                read(adapter_of(model), as_json(reply.output), exact)
                if exact
                else parse_answer(model, reply.text)
            )
        except ValidationError as error:
            log.warning(_OUTDATED, reply.id, conversation, model.__name__, complaints(error))
        else:
            reply = reply.model_copy(update={"output": output})
    return event.model_copy(update={"reply": reply, "exact_output": None})
