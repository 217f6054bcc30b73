"""The way from an agent to its models."""

import logging
from dataclasses import replace

from callboard.messages.usage import Usage
from callboard.models.call import RetryingCall
from callboard.models.failures import OUTAGES, AttemptFailed, explain
from callboard.models.transport.address import Address, address_of
from callboard.models.transport.endpoint import EndpointClient
from callboard.models.view import Completion, Limiter, Listener, ModelError, Prompt
from callboard.team.model import Model

log = logging.getLogger(__name__)


class ModelClient:
    """Serves any number of calls at once, on one event loop. Keeps nothing of a conversation."""

    def __init__(self, limiter: Limiter | None = None) -> None:
        self._limiter = limiter
        self._endpoints: dict[Address, EndpointClient] = {}

    async def complete(self, model: Model, prompt: Prompt, listener: Listener) -> Completion:
        """A whole response, or a `ModelError` with all streamed text withdrawn."""
        endpoint = self._endpoint(model, prompt)
        call = RetryingCall(endpoint, model, prompt, listener, self._limiter)
        try:
            return await call.run()
        except AttemptFailed as failure:
            error = explain(failure, model, endpoint.address)
            error.usage = call.usage
            fallback = model.fallback if failure.kind in OUTAGES else None
        if fallback is None:
            raise error
        log.warning("Falling back to model %r. %s", fallback.name, error)
        prompt = replace(prompt, cursor=None) if call.spoilt_cursor else prompt
        return await self._fall_back(fallback, prompt, listener, error)

    async def close(self) -> None:
        while self._endpoints:
            await self._endpoints.popitem()[1].close()

    async def _fall_back(
        self, fallback: Model, prompt: Prompt, listener: Listener, first: ModelError
    ) -> Completion:
        try:
            completion = await self.complete(fallback, prompt, listener)
        except ModelError as second:
            error = type(second)(f"{first} Its fallback failed too: {second}")
            error.usage = _as_one_call(first.usage + second.usage)
            raise error from None
        return replace(completion, usage=_as_one_call(first.usage + completion.usage))

    def _endpoint(self, model: Model, prompt: Prompt) -> EndpointClient:
        if prompt.hosted_tools and model.api == "chat":
            kinds = ", ".join(str(tool.get("type")) for tool in prompt.hosted_tools)
            raise ModelError(
                f"Agent {prompt.agent!r} has hosted tools ({kinds}), which only the Responses API offers. "
                f"Give model {model.name!r} api='responses', or remove them."
            )
        address = address_of(model)
        if (endpoint := self._endpoints.get(address)) is None:
            endpoint = self._endpoints[address] = EndpointClient(address)
        return endpoint


def _as_one_call(usage: Usage) -> Usage:
    return usage.model_copy(update={"model_calls": 1})
