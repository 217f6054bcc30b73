"""The spans of model calls and tools. What was said is in them only if the settings ask for it."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from callboard.actors.job import JobContext
from callboard.actors.session.exchanges import CallState
from callboard.messages.envelopes import Outcome
from callboard.messages.transcript import Entry
from callboard.models.view import Completion, Output, Prompt, Result, ViewItem
from callboard.team.model import Model, base_url_problem

_PROVIDERS = {"gemini": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai", "azure": "azure.ai.openai"}
"""The conventions' names for our vendors, where they differ."""


def _provider(model: Model) -> str:
    """Of a server that is not known, the conventions want the maker of its API."""
    from callboard.models.apis import APIS  # A program that only calls a team never loads these.
    from callboard.models.vendors import vendor_of_host

    sdk = APIS[model.api].sdk
    url = model.base_url or os.environ.get(sdk.url_variable, "").strip()
    hosted = None if base_url_problem(url) else vendor_of_host(urlsplit(url).hostname or "")
    vendor = hosted or (model.vendor if model.vendor != "generic" else None) or sdk.name
    return _PROVIDERS.get(vendor, vendor)


def _common(job: JobContext, operation: str) -> dict[str, Any]:
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.agent.name": job.agent.name,
        "gen_ai.conversation.id": job.conversation,
    }


@contextmanager
def model_call(job: JobContext, model: Model, prompt: Prompt) -> Iterator[Callable[[Completion], None]]:
    """Gives a function that adds the response to the span."""
    if not (tracer := job.replica.tracer):
        yield _ignore
        return
    attributes = _common(job, "chat") | {
        "gen_ai.provider.name": _provider(model),
        "gen_ai.request.model": model.name,
    }

    def describe(completion: Completion) -> None:
        usage, reason = completion.usage, "tool_call" if completion.output.calls else "stop"
        span.set_attributes(
            {
                "gen_ai.provider.name": _provider(completion.answered_by or model),
                "gen_ai.response.model": completion.model,
                "gen_ai.response.finish_reasons": [reason],
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
                "gen_ai.usage.cache_creation.input_tokens": completion.cache_writes,
                "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            }
        )
        if usage.cost is not None:
            span.set_attribute("callboard.cost", usage.cost)
        if tracer.with_content:
            message = _message(completion.output) | {"finish_reason": reason}
            span.set_attribute("gen_ai.output.messages", json.dumps([message]))

    with tracer.span(job.frame.origin, job.id, f"chat {model.name}", attributes, client=True) as span:
        if tracer.with_content:
            span.set_attribute("gen_ai.system_instructions", json.dumps([_text(prompt.instructions)]))
            span.set_attribute("gen_ai.input.messages", json.dumps([_message(item) for item in prompt.view]))
        yield describe


@contextmanager
def tool_call(job: JobContext, call: CallState) -> Iterator[Callable[[Outcome, str], None]]:
    """Gives a function that adds the result to the span."""
    if not (tracer := job.replica.tracer):
        yield _ignore
        return
    from callboard.telemetry.tracer import fail

    name = call.call.name
    attributes = _common(job, "execute_tool") | {
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call.call.id,
        "gen_ai.tool.type": "function",
    }

    def describe(outcome: Outcome, text: str) -> None:
        if outcome != "ok":
            fail(span, outcome)
        if tracer.with_content:
            span.set_attributes(
                {"gen_ai.tool.call.arguments": call.arguments, "gen_ai.tool.call.result": text}
            )

    with tracer.span(job.frame.origin, job.id, f"execute_tool {name}", attributes, client=False) as span:
        yield describe


def _ignore(*_: object) -> None:
    pass


def _text(content: str) -> dict[str, Any]:
    return {"type": "text", "content": content}


def _message(item: ViewItem) -> dict[str, Any]:
    if isinstance(item, Result):
        return {
            "role": "tool",
            "parts": [{"type": "tool_call_response", "id": item.call, "response": item.text}],
        }
    by_model = isinstance(item, Output) or (isinstance(item, Entry) and item.role == "assistant")
    return {"role": "assistant" if by_model else "user", "parts": list(_parts(item))}


def _parts(item: ViewItem) -> Iterator[dict[str, Any]]:
    if item.text:
        yield _text(item.text)
    for call in item.calls if isinstance(item, Output) else ():
        yield {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
