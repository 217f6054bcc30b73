"""The way from an agent to its models."""

import asyncio
import logging
from collections import OrderedDict
from dataclasses import replace

import openai  # noqa: F401 (a spare process imports it ahead of its first call)

from callboard.messages.usage import Usage
from callboard.models.call import RetryingCall
from callboard.models.diagnosis import explain
from callboard.models.failures import OUTAGES, AttemptFailed
from callboard.models.transport.address import Address, address_of
from callboard.models.transport.endpoint import EndpointClient
from callboard.models.transport.http import Sender
from callboard.models.view import Completion, Limiter, Listener, ModelError, Prompt
from callboard.team.model import Model
from callboard.team.prices import listing_of

log = logging.getLogger(__name__)
_ENDPOINTS = 5_000
"""Of so many servers and keys, the most recently used, it remembers what it has learnt."""


class ModelClient:
    """Serves any number of calls at once, on one event loop. Keeps nothing of a conversation."""

    def __init__(self, limiter: Limiter | None = None) -> None:
        self._limiter = limiter
        self._sender: Sender | None = None
        self._endpoints: OrderedDict[Address, EndpointClient] = OrderedDict()
        self._looked_up: set[str] = set()

    async def complete(self, model: Model, prompt: Prompt, listener: Listener) -> Completion:
        """A whole response, or a `ModelError` with all streamed text withdrawn."""
        if prompt.hosted_tools and model.api == "chat":
            kinds = ", ".join(str(tool.get("type")) for tool in prompt.hosted_tools)
            raise ModelError(
                f"Agent {prompt.agent!r} has hosted tools ({kinds}), which Chat Completions does not offer. "
                f"Give model {model.name!r} api='responses', or remove them.",
                code="rejected",
            )
        endpoint = self.endpoint(model)
        if model.name not in self._looked_up:
            await asyncio.to_thread(listing_of, model)  # The replica must go on answering its heartbeat.
            self._looked_up.add(model.name)
        call = RetryingCall(endpoint, model, prompt, listener, self._limiter)
        try:
            return await call.run()
        except AttemptFailed as failure:
            first = explain(failure, model, endpoint.address, call.meter.usage)
            first.form = call.form
            if model.fallback is None or failure.kind not in OUTAGES:
                raise first from None
        log.warning("Falling back to model %r. %s", model.fallback.name, first)
        prompt = replace(prompt, cursor=None) if call.spoilt_cursor else prompt
        try:
            completion = await self.complete(model.fallback, prompt, listener)
        except ModelError as second:
            second.args = (f"{first} Its fallback failed too: {second}",)
            second.model = second.model or model.fallback.name
            second.usage = second.usage.model_copy(update={"model_calls": 1})
            second.usage, second.by_model = _after(first, second)
            raise
        usage, by_model = _after(first, completion)
        return replace(completion, usage=usage, by_model=by_model)

    def endpoint(self, model: Model) -> EndpointClient:
        address = address_of(model)
        if endpoint := self._endpoints.get(address):
            self._endpoints.move_to_end(address)
            return endpoint
        if len(self._endpoints) >= _ENDPOINTS:
            self._endpoints.popitem(last=False)
        self._sender = self._sender or Sender()
        return self._endpoints.setdefault(address, EndpointClient(address, self._sender))

    async def close(self) -> None:
        sender, self._sender = self._sender, None
        self._endpoints.clear()
        if sender:
            await sender.close()


def _after(first: ModelError, then: Completion | ModelError) -> tuple[Usage, dict[str, Usage] | None]:
    """The usage of a call that fell back: in all, and by model. The call counts for the last model."""
    if not first.usage.total_tokens:  # Then that model's price does not matter.
        return then.usage, then.by_model
    wasted = first.usage.model_copy(update={"model_calls": 0})
    by_model = dict(then.by_model or {then.model: then.usage})
    by_model[first.model] = by_model.get(first.model, Usage()) + wasted
    return then.usage + wasted, by_model
