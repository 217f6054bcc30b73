"""A few cheap calls that show what works with a model, and what its `Model` should say."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError

from callboard.messages.transcript import Attachment, Entry
from callboard.messages.usage import Usage
from callboard.models.client import ModelClient
from callboard.models.vendors import VENDORS, Vendor
from callboard.models.view import (
    Completion,
    ModelError,
    NullListener,
    OutputSpec,
    Prompt,
    Result,
    ToolSpec,
    ViewItem,
)
from callboard.team.model import Model
from callboard.team.signatures import parse_answer, schema_of

_GREETING = "Say hello, in one word."
_CENTS = 4217
_ORDER = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
_LOOK_UP = ToolSpec("look_up_order", "Look up what an order cost, in cents.", _ORDER)
_IMAGE = Attachment(  # A red square of 32 pixels. Some servers refuse smaller ones.
    kind="image",
    url="data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgCAIAAAD8GO2jAAAAJ0lEQVR42u3NsQkA"
    "AAjAsP7/tF7hIASyp6lTCQQCgUAgEAgEgi/BAjLD/C5w/SM9AAAAAElFTkSuQmCC",
)


class _Cost(BaseModel):
    cents: int


class _Unmet(Exception):
    """The server answered, but not as it must."""


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    problem: str | None = None
    is_needed: bool = True


class ModelProbe:
    """No tool runs, and no hosted tool is offered."""

    def __init__(self, client: ModelClient, model: Model) -> None:
        self._client = client
        self._model = replace(model, fallback=None, retries=replace(model.retries, attempts=2))
        self.usage = Usage()

    async def findings(
        self, tools: Mapping[str, Sequence[ToolSpec]], *, typed: bool
    ) -> AsyncIterator[Finding]:
        """`tools` are those of each agent that has any, and `typed` says that one has an output type."""
        checks: dict[str, Callable[[], Awaitable[object]]] = {"answers": self._answers}
        if self._model.state != "local":
            checks["keeps history"] = self._keeps_history
        if tools:
            checks["calls a tool and uses its result"] = self._uses_a_tool
        if typed:
            checks["gives a typed answer" + " after a tool" * bool(tools)] = partial(self._typed, bool(tools))
        for agent, specs in tools.items():
            checks[f"accepts the tools of {agent}"] = partial(self._answers, tools=specs)
        checks["accepts an image"] = partial(self._answers, _IMAGE)
        for name, check in checks.items():
            try:
                await check()
            except (ModelError, _Unmet) as error:
                yield Finding(name, str(error), is_needed=name != "accepts an image")
                if name == "answers":
                    return
            else:
                yield Finding(name)

    def advice(self) -> list[str]:
        """From what the calls have shown of the server."""
        model, endpoint = self._model, self._client.endpoint(self._model)
        assumed, learnt = endpoint.address.site.vendor, endpoint.vendor(model)
        advice = []
        if names := _vendors_like(assumed, learnt):
            advice.append(
                f"Set vendor={' or '.join(map(repr, names))}, to save each process a refused request."
            )
        if not self.usage.total_tokens:
            advice.append("The server reports no token counts, so Limits(tokens=...) has no effect.")
        if learnt.may_truncate and not model.context_window:
            advice.append(
                "Set context_window. Some servers cut a prompt that is too long, and do not say so."
            )
        return advice

    async def _ask(self, view: list[ViewItem], instructions: str = "", **prompt: Any) -> Completion:
        try:
            completion = await self._client.complete(
                self._model, Prompt("check", instructions, view, **prompt), NullListener()
            )
        except ModelError as error:
            self.usage += error.usage
            raise
        self.usage += completion.usage
        return completion

    async def _answers(self, *attachments: Attachment, tools: Sequence[ToolSpec] = ()) -> Completion:
        return await self._ask([Entry(role="user", text=_GREETING, attachments=attachments)], tools=tools)

    async def _keeps_history(self) -> None:
        if not (await self._answers()).cursor:
            raise _Unmet("Each request will carry the whole conversation. Set state='local'.")

    async def _uses_a_tool(self, output: OutputSpec | None = None) -> Completion:
        instructions = f"Use {_LOOK_UP.name} to look up an order, then say what it cost, in cents."
        view: list[ViewItem] = [Entry(role="user", text="What did order 1041 cost?")]
        first = await self._ask(view, instructions, tools=[_LOOK_UP], output=output)
        if not first.output.calls:
            raise _Unmet(
                "The model made no call. Check that it was trained for tools, and that the server parses "
                "them (llama.cpp: --jinja; vLLM: --enable-auto-tool-choice)."
            )
        view += [first.output, *(Result(call=one.id, text=f"{_CENTS} cents") for one in first.output.calls)]
        second = await self._ask(view, instructions, tools=[_LOOK_UP], output=output, must_fit=bool(output))
        if str(_CENTS) not in re.sub(r"[,.]", "", second.output.text):
            raise _Unmet("The model did not answer with the tool's result. Try a larger one.")
        return second

    async def _typed(self, with_tool: bool) -> None:
        output = OutputSpec("Cost", schema_of(_Cost))
        question = Entry(role="user", text=f"The order cost {_CENTS} cents. What did it cost?")
        answer = await (self._uses_a_tool(output) if with_tool else self._ask([question], output=output))
        try:
            parse_answer(_Cost, answer.output.text if answer.final is None else answer.final)
        except ValidationError:
            raise _Unmet(
                "The answer did not fit its schema, so the server does not enforce one on this API. "
                "Name the vendor, or try another api."
            ) from None


def _vendors_like(assumed: Vendor, learnt: Vendor) -> list[str]:
    """Those that have every trait that the server's errors gave away."""
    traits = [one.name for one in fields(Vendor) if getattr(learnt, one.name) != getattr(assumed, one.name)]
    traits = [name for name in traits if name != "keeps_history"]  # That has a check of its own.
    return [
        name
        for name, vendor in VENDORS.items()
        if traits and all(getattr(vendor, trait) == getattr(learnt, trait) for trait in traits)
    ]
