"""The `ctx` of a running workflow: it turns Python values into calls, and results into Python values."""

import asyncio
import functools
import hashlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from callboard.actors import prompts
from callboard.actors.drivers.workflow_run import WorkflowRun
from callboard.actors.session.changes import Resolved
from callboard.actors.tools.attachments import put_back
from callboard.messages import bounds
from callboard.messages.bounds import decode_data
from callboard.messages.errors import TeamError, ToolFailed, WorkerAsked, WorkerFailed
from callboard.messages.transcript import Entry
from callboard.messages.typed.carrying import adapter_of, as_json, parse, read
from callboard.messages.typed.exact_form import exact_form
from callboard.messages.values import well_formed
from callboard.team.agent import Agent
from callboard.team.edges import Edge, Handoff
from callboard.team.names import suggestion
from callboard.team.signatures import mismatches, name_of, return_type
from callboard.team.tools import Tool
from callboard.team.workflow_context import WorkflowContext

E = TypeVar("E", bound=Edge)


class RunContext(WorkflowContext):
    def __init__(self, run: WorkflowRun) -> None:
        self.conversation_id, self.owner = run.job.conversation, run.job.frame.owner
        self.tenant = run.job.frame.tenant
        self.chosen_handoff: tuple[Handoff, str, str | None] | None = None
        """With the arguments that a model would have given, and their exact form."""
        self.failed_calls: dict[BaseException, str] = {}
        self._run = run
        self._agent = run.job.agent

    async def assign(self, worker: Agent | str, task: str | BaseModel, *, session: str | None = None) -> Any:
        edge = self._edge(self._agent.workers, worker, "workers")
        if session is not None:
            bounds.check_id("session", session)
            if edge.background and not edge.supervise:
                raise TeamError(
                    f"A background assignment to {edge.target!r} cannot share a session. "
                    "That takes Worker(..., supervise=True)."
                )
        if edge.input and edge.supervise and session is not None and isinstance(task, str):
            arguments = _carried("The follow-up", task)  # It may be words, whatever the first task was.
        else:
            arguments = self._input(edge, task)
        call = await self._run.call(edge.tool_name, *arguments, session)
        result = call.result
        assert result
        if result.form == "asked":
            message = f"{edge.target!r} asks: {result.text}"
            raise WorkerAsked(message, worker=edge.target, question=result.text, session=call.session_name)
        if result.outcome != "ok":
            outcome: Any = "cancelled" if result.form == "cancelled" else "failed"
            message = f"The assignment to {edge.target!r} did not finish. {_cause(result)}"
            raise self._failed(
                result, WorkerFailed(message, worker=edge.target, outcome=outcome, code=result.code)
            )
        output = None if edge.background else (self._run.job.role.outputs or {}).get(edge.target)
        text = call.whole_text or result.text
        try:
            return read(adapter_of(output), text, result.exact) if output else text
        except ValidationError as error:  # The model was edited after the answer was given.
            message = f"The stored answer of {edge.target!r} no longer fits its output: {mismatches(error)}."
            raise WorkerFailed(message, worker=edge.target) from None

    async def call(self, tool: Callable[..., Any] | str, /, **arguments: Any) -> Any:
        found = self._tool(tool)
        call = await self._run.call(
            found.name, *_carried(f"The arguments of {found.name!r}", dict(sorted(arguments.items())))
        )
        result = call.result
        assert result
        if result.outcome != "ok":
            message = f"The call to {found.name!r} ended as {result.outcome!r}. {_cause(result)}"
            raise self._failed(result, ToolFailed(message, tool=found.name, outcome=result.outcome))
        adapter = _result_type(found)
        if call.whole_text:
            result = result.model_copy(update={"text": call.whole_text})
        try:
            if result.exact:
                text = result.text if result.form == "json" else json.dumps(result.text)
                return read(adapter, text, result.exact, call.attachments)
            if call.attachments:
                value = json.loads(result.text) if result.form == "json" else result.text
                return adapter.validate_python(put_back(value, call.attachments), strict=False, by_name=True)
            if result.form == "json":
                return parse(adapter, result.text, by_name=True)
            return adapter.validate_python(None if result.form == "none" else result.text)
        except ValidationError as error:
            message = f"The tool {found.name!r} ran, but gave another type than it says: {mismatches(error)}."
            raise ToolFailed(message, tool=found.name) from None

    async def sleep(self, seconds: float) -> None:
        await self._run.sleep(seconds)

    async def now(self) -> float:
        job, key = self._run.job, f"now {self._run.count('now')}"
        recorded = job.playback.now(job) if job.playback and key not in self._run.record.marks else None
        now = repr(recorded or time.time())
        self._run.mark(key, now)
        await asyncio.sleep(0)  # So that a loop that only watches the clock is found out.
        return float(self._run.record.marks.get(key, now))

    async def say(self, text: str) -> None:
        if not isinstance(text, str):
            raise TeamError(f"ctx.say takes text, not {type(text).__name__}.")
        bounds.check_size("The message", len(text), bounds.MESSAGE_CHARACTERS)
        digest = hashlib.sha256((text := well_formed(text)).encode()).hexdigest()[:16]
        if self._run.mark(mark := f"say {digest} {self._run.count('say', digest)}"):
            self._run.messages.append((mark, text))
        await asyncio.sleep(0)

    def patched(self, name: str) -> bool:
        key = f"patched {bounds.check_id('patch', name)}"
        # Asked only once in a run, so that a loop does not change sides halfway.
        if not self._run.count(key) and not self._run.is_replaying:
            self._run.mark(key)
        return key in self._run.record.marks

    def handoff(self, target: Agent | str, input: BaseModel | None = None) -> None:
        if self._run.job.assignment:
            raise TeamError(f"{self._agent} is working on an assignment, and a worker cannot hand off.")
        edge = self._edge(self._agent.handoffs, target, "handoffs")
        self.chosen_handoff = (
            edge,
            *(self._input(edge, input) if edge.input or input is not None else ("{}", None)),
        )

    @property
    def transcript(self) -> tuple[Entry, ...]:
        notes = (self._run.job.session.entries[id] for id in self._run.given_notes)
        return (*self._run.record.transcript, *sorted(notes, key=lambda note: note.position))

    @property
    def data(self) -> Mapping[str, Any]:
        return MappingProxyType(decode_data(self._run.data()))

    def _failed(self, result: Resolved, error: Exception) -> Exception:
        # A retry neither asks a person a second time, nor runs a tool that has done its work.
        if result.outcome != "denied" and result.form != "lost":
            self.failed_calls[error] = result.ref
        return error

    def _edge(self, edges: Sequence[E], target: Agent | str, option: str) -> E:
        name = target.name if isinstance(target, Agent) else target
        if edge := next((edge for edge in edges if edge.target == name), None):
            return edge
        hint = suggestion(str(name), [edge.target for edge in edges])
        raise TeamError(f"{self._agent} does not have {name!r} among its {option}=[...]. {hint}")

    def _input(self, edge: Edge, given: object) -> tuple[str, str | None]:
        what = f"The input for {edge.target!r}"
        if edge.input and isinstance(given, edge.input):
            return _carried(what, given)
        if not edge.input and isinstance(given, str) and not isinstance(edge, Handoff):
            return _carried(what, {"task": given})
        wanted = edge.input.__name__ if edge.input else "left out" if isinstance(edge, Handoff) else "text"
        raise TeamError(
            f"{what} must be {wanted}, not {type(given).__name__}. The edge's `input` decides that."
        )

    def _tool(self, wanted: Callable[..., Any] | str) -> Tool[..., Any]:
        tools = {name: one for name, one in self._run.job.toolset.items() if isinstance(one, Tool)}
        function = wanted.function if isinstance(wanted, Tool) else wanted
        name = (
            wanted
            if isinstance(wanted, str)
            else wanted.name
            if isinstance(wanted, Tool)
            else name_of(wanted)
        )
        if same := [tool for tool in tools.values() if tool.function == function]:
            return next((tool for tool in same if tool.name == name), same[0])
        if method := getattr(function, "__func__", None):
            # An actor has copies of the instances, so it may not be able to tell which one is meant.
            twins = [
                tool.name for tool in tools.values() if getattr(tool.function, "__func__", None) is method
            ]
            if len(twins) > 1:
                raise TeamError(
                    f"{self._agent} has {name!r} of several instances. Call one by name: {twins}."
                )
        if name in tools:  # A function of the main script may have reached this process as two copies.
            return tools[name]
        raise TeamError(
            f"{self._agent} does not have {name!r} among its tools=[...]. {suggestion(name, tools)}"
        )


def _carried(what: str, value: object) -> tuple[str, str | None]:
    """As JSON text, and in its exact form."""
    try:
        text, exact = as_json(value, refuse_secrets=True), exact_form(value)
    except (ValueError, RecursionError) as error:
        raise TeamError(f"{what} cannot be stored as JSON: {error}") from None
    bounds.check_size(what, len(text), bounds.MESSAGE_CHARACTERS)
    return text, exact


def _cause(result: Resolved) -> str:
    return result.text.removeprefix(prompts.error(""))


@functools.lru_cache(1_024)
def _result_type(tool: Tool[..., Any]) -> TypeAdapter[Any]:
    """A type that pydantic cannot build again, such as a data frame, comes as its JSON data."""
    if tool.background or tool.deferred:  # The function's own type is not that of the answer.
        return TypeAdapter(str if tool.background else tool.result or Any)
    try:
        return TypeAdapter(return_type(tool.function))
    except Exception:
        return TypeAdapter(Any)
