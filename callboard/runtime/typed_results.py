"""A result from outside is checked against its model, which knows more than its JSON Schema says."""

import json

from pydantic import BaseModel, ValidationError

from callboard.messages.errors import InvalidInput
from callboard.messages.json_schema import complaint_about
from callboard.messages.waits import Pending
from callboard.team.signatures import complaints, schema_of
from callboard.team.team import Team

ResultTypes = dict[tuple[str, str | None], type[BaseModel]]
"""By agent and tool."""


def result_types(team: Team | None) -> ResultTypes:
    agents = team.agents.values() if team else ()
    return {(agent.name, one.name): one.result for agent in agents for one in agent.tools if one.result}


def check_result(types: ResultTypes, pending: Pending, result: str) -> None:
    """If the tool has been edited since the call, only the supervisor's check of the stored schema counts."""
    model = types.get((pending.agent, pending.tool))
    if model and (schema := schema_of(model)) == pending.result_schema:
        try:
            model.model_validate_json(result, by_name=True)
        except ValidationError as error:
            complaint = complaint_about(schema, json.loads(result)) or complaints(error)
            raise InvalidInput(
                f"The result does not fit the tool {pending.tool!r}: {complaint:.500}."
            ) from None
