"""Checking a result from outside against its model, which knows more than its JSON Schema says."""

import json

from pydantic import ValidationError

from callboard.actors import user_code
from callboard.actors.credentials import masked
from callboard.messages.agent_frames import CheckResult, ResultChecked
from callboard.messages.json_schema import schema_error
from callboard.messages.typed.carrying import adapter_of, read
from callboard.messages.values import well_formed
from callboard.team.agent import Agent
from callboard.team.signatures import mismatches, schema_of


async def check_result(agent: Agent, wanted: CheckResult) -> ResultChecked:
    """If the tool has been edited since the call, only the supervisor's check of the stored schema counts."""
    model = next((tool.result for tool in agent.tools if tool.name == wanted.tool), None)
    mismatch = None
    if model and schema_of(model) == wanted.result_schema:
        try:
            await user_code.call(read, adapter_of(model), wanted.result, wanted.exact)
        except ValidationError as error:
            mismatch = schema_error(wanted.result_schema, json.loads(wanted.result))
            mismatch = well_formed(mismatch or masked(mismatches(error)))
        except Exception as error:  # A validator of the user's may raise anything.
            mismatch = user_code.describe(error)
    return ResultChecked(id=wanted.id, mismatch=mismatch)
