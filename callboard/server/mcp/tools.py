"""The two tools: one takes a turn, and one waits for a turn that staff had held up."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, aclosing, nullcontext, suppress
from importlib.metadata import version
from itertools import count
from typing import Any, Literal

import anyio
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from callboard.messages import bounds, exact_json
from callboard.messages.errors import CallboardError, InvalidInput, TurnFailed
from callboard.messages.waits import Approval
from callboard.runtime.conversation import Conversation
from callboard.runtime.runtime import Runtime
from callboard.server import turn_state
from callboard.server.errors import refusal_of
from callboard.server.requester import Requester
from callboard.server.turn_state import TurnState
from callboard.team.names import tool_name

Call = ServerRequestContext[Any, Any]
Result = types.CallToolResult | types.InputRequiredResult
Watch = Callable[[Call, Conversation, str], AbstractContextManager[bool]]
"""Is told of a call's turn. What it gives says whether the end of that call is to cancel the turn."""

WAIT = "wait_for_reply"
_VERSION = version("callboard")
_CANCEL_SECONDS = 10
_QUESTION = "approval"
_NO_FIELDS = {"type": "object", "properties": {}}


class Asking(BaseModel):
    model_config = ConfigDict(extra="forbid")

    message: str = Field(max_length=bounds.MESSAGE_CHARACTERS)
    conversation: str | None = Field(None, description="From an earlier result, to go on. Omit it to begin.")
    id: str | None = Field(None, description="Optional. A repeat under the same UUID starts nothing.")


class Waiting(BaseModel):
    model_config = ConfigDict(extra="forbid")

    conversation: str
    turn: str


class Answer(BaseModel):
    conversation: str
    turn: str
    status: Literal["done", "waiting", "cancelled", "failed"]
    text: str
    output: Any = None


def cancels_its_turn(call: Call, chat: Conversation, turn: str) -> AbstractContextManager[bool]:
    return nullcontext(True)


class TeamTools:
    def __init__(self, runtime: Runtime, requester: Requester, watch: Watch = cancels_its_turn) -> None:
        self._runtime = runtime
        self._requester = requester
        self._watch = watch
        self._ask = tool_name("ask", runtime.chart.name)

    def server(self) -> Server[Any]:
        name = self._runtime.chart.name
        return Server(name, version=_VERSION, on_list_tools=self._list, on_call_tool=self._call)

    async def _list(self, call: Call, params: object) -> types.ListToolsResult:
        chart = self._runtime.chart
        about = f"Send a message to the team {chart.name}, and get its answer. {chart.agents[0].description}"
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=name,
                    description=description,
                    input_schema=arguments.model_json_schema(),
                    output_schema=Answer.model_json_schema(),
                )
                for name, description, arguments in (
                    (self._ask, about.strip(), Asking),
                    (WAIT, "Get the answer of a turn whose status was 'waiting', if it has come.", Waiting),
                )
            ]
        )

    async def _call(self, call: Call, params: types.CallToolRequestParams) -> Result:
        if params.name not in (self._ask, WAIT):
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {params.name!r:.80}.")
        try:
            chat, turn = await (self._resume(params) if params.request_state else self._begin(params))
            with self._watch(call, chat, turn) as is_cancel:
                try:
                    result = await self._see_through(call, chat, turn, may_ask=_may_ask(params))
                except asyncio.CancelledError:
                    if params.name == self._ask and is_cancel:
                        with anyio.move_on_after(_CANCEL_SECONDS, shield=True), suppress(CallboardError):
                            await turn_state.cancel(chat, turn, self._requester)
                    raise
            return result
        except (CallboardError, ValidationError) as error:
            text = types.TextContent(text=refusal_of(error, self._requester).message)
            return types.CallToolResult(content=[text], is_error=True)

    async def _chat(self, id: str) -> Conversation:
        return await turn_state.named_conversation(self._runtime, self._requester, id)

    async def _begin(self, params: types.CallToolRequestParams) -> tuple[Conversation, str]:
        if params.name == WAIT:
            waiting = Waiting.model_validate(params.arguments or {})
            return await self._chat(waiting.conversation), bounds.check_id("turn", waiting.turn)
        asking = Asking.model_validate(params.arguments or {})
        chat = (
            await self._chat(asking.conversation)
            if asking.conversation
            else turn_state.new_conversation(self._runtime, self._requester, asking.id)
        )
        with anyio.CancelScope(shield=True):  # A cancel must find the turn that it is to end.
            turn = await chat.post(asking.message, id=asking.id or None, data=self._requester.data)
        return chat, turn

    async def _resume(self, params: types.CallToolRequestParams) -> tuple[Conversation, str]:
        """The state comes from the client, so it opens nothing that the client could not name anyway."""
        try:
            conversation, turn, approval = map(str, json.loads(params.request_state or ""))
        except (ValueError, TypeError):
            raise InvalidInput("requestState is not one that this server gave.") from None
        state = await TurnState.read(await self._chat(conversation), turn)
        asked = (one.approval for one in state.events if one.approval and one.approval.approver == "user")
        answer = (params.input_responses or {}).get(_QUESTION)
        if (found := next((one for one in asked if one.id == approval), None)) and answer:
            await self._decide(state.chat, found, answer)
        return state.chat, turn

    async def _decide(self, chat: Conversation, approval: Approval, answer: object) -> bool:
        """A question that the user has only dismissed stays open."""
        if not isinstance(answer, types.ElicitResult) or answer.action == "cancel":
            return False
        await chat.decide(approval.id, approve=answer.action == "accept", by=self._requester.name, wait=False)
        return True

    async def _see_through(self, call: Call, chat: Conversation, turn: str, *, may_ask: bool) -> Result:
        """The user's approvals go to the user, as elicitations. The calling model never decides one."""
        steps = count(1)
        while (state := await self._follow(call, chat, turn, steps)).question and may_ask and _elicits(call):
            question = state.remark(self._requester) or ""
            if call.protocol_version in MODERN_PROTOCOL_VERSIONS:
                form = types.ElicitRequestFormParams(message=question, requested_schema=_NO_FIELDS)
                return types.InputRequiredResult(
                    input_requests={_QUESTION: types.ElicitRequest(params=form)},
                    request_state=json.dumps([chat.id, turn, state.question.id]),
                )
            if not call.session.can_send_request:
                break
            answer = await call.session.elicit_form(question, _NO_FIELDS, call.request_id)
            if not await self._decide(chat, state.question, answer):
                break
        return self._result(state)

    async def _follow(self, call: Call, chat: Conversation, turn: str, steps: Iterator[int]) -> TurnState:
        if "progress_token" in (call.meta or {}):
            with suppress(TurnFailed):
                async with aclosing(chat.follow(turn)) as events:
                    async for event in events:
                        if (seen := self._requester.view(event)) and (text := turn_state.progress_in(seen)):
                            await call.session.report_progress(next(steps), message=text)
        return await turn_state.at_rest(chat, turn)

    def _result(self, state: TurnState) -> types.CallToolResult:
        reply = state.reply
        status = state.status if state.status in ("done", "cancelled", "failed") else "waiting"
        text = reply.text if reply and status == "done" else state.remark(self._requester) or ""
        if state.question:
            text = f"The user has yet to answer this in the team's own application: {text}"
        output = turn_state.output_of(reply) if reply else None  # The text has every digit.
        answer = Answer(
            conversation=state.chat.id,
            turn=state.id,
            status=status,
            text=text,
            output=None if exact_json.is_rounded_by_floats(output) else reply and reply.output,
        )
        place = answer.model_dump_json(include={"conversation", "turn", "status"})
        return types.CallToolResult(
            content=[types.TextContent(text=one) for one in (text, place) if one],
            structured_content=answer.model_dump(mode="json"),
            is_error=status in ("cancelled", "failed"),
        )


def _may_ask(params: types.CallToolRequestParams) -> bool:
    answer = (params.input_responses or {}).get(_QUESTION)
    return not (isinstance(answer, types.ElicitResult) and answer.action == "cancel")


def _elicits(call: Call) -> bool:
    asked = can.elicitation if (can := call.session.client_capabilities) else None
    return asked is not None and (asked.form is not None or asked.url is None)
