"""An approval as an interrupt, and the answer to one."""

from datetime import UTC, datetime
from typing import Any, Self

from ag_ui import core
from pydantic import BaseModel, Field

from callboard.messages.waits import Approval


class InterruptAnswer(BaseModel):
    approved: bool = Field(strict=True)
    reason: str | None = None
    edited_args: dict[str, Any] | None = Field(default=None, alias="editedArgs")

    @classmethod
    def of(cls, entry: core.ResumeEntry) -> Self:
        return cls(approved=False) if entry.status == "cancelled" else cls.model_validate(entry.payload)


_SCHEMA = InterruptAnswer.model_json_schema()


def interrupt_for(approval: Approval, *, call_was_shown: bool, subagent: str | None) -> core.Interrupt:
    expiry = approval.expires_at
    exact = {"exactArguments": approval.exact_arguments} if approval.exact_arguments else {}
    return core.Interrupt(
        id=approval.id,
        reason="tool_call" if call_was_shown else "confirmation",
        message=approval.reason or f"Allow {approval.agent} to run {approval.tool}?",
        tool_call_id=approval.call if call_was_shown else None,
        subagent_run_id=subagent,
        response_schema=_SCHEMA,
        expires_at=None if expiry is None else datetime.fromtimestamp(expiry, UTC).isoformat(),
        metadata={"agent": approval.agent, "tool": approval.tool, "arguments": approval.arguments} | exact,
    )
