"""One call to one model, over as many attempts as it takes.

A failed attempt is repaired, retried or final. A repair removes a likely cause, and none can be made
twice; a retry waits and counts against the model's `retries`. So every call ends.
"""

import asyncio
import logging
import re
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace

from callboard.messages.usage import Usage
from callboard.models.failures import OUTAGES, AttemptFailed, Kind, detail_of
from callboard.models.openai import chat_api, responses_api
from callboard.models.openai.server_state import ServerState
from callboard.models.rendering import FRESH_START, Message, render, replays_unchanged
from callboard.models.stream_reader import ParsedResponse, StreamReader
from callboard.models.transport.encoding import Json, dump
from callboard.models.transport.endpoint import EndpointClient
from callboard.models.transport.retries import wait_after
from callboard.models.vendors import adapted
from callboard.models.view import Completion, Cursor, Limiter, Listener, Output, Prompt
from callboard.team.model import Model

log = logging.getLogger(__name__)

_NATIVE_WENT_STALE = re.compile(r"encrypted|container", re.IGNORECASE)
_NATIVE_SUSPECTED = re.compile(r"encrypted|container|reasoning|signature|extra_content|item|input\[", re.I)


class RetryingCall:
    def __init__(
        self,
        endpoint: EndpointClient,
        model: Model,
        prompt: Prompt,
        listener: Listener,
        limiter: Limiter | None,
    ) -> None:
        self._endpoint = endpoint
        self._model = model
        self._prompt = prompt
        self._listener = listener
        self._limiter = limiter if model.max_concurrent or model.requests_per_minute else None
        self._origin = f"{model.api} {endpoint.address.site.url}"
        self._state = ServerState(endpoint, model, prompt)
        self._vendor = endpoint.vendor(model)
        self._may_replay = True
        self._has_replayed = False
        self._has_reconnected = False
        self.usage = Usage(model_calls=1)
        self.spoilt_cursor = False
        """Whether a failed attempt has left the prompt's cursor void."""

    async def run(self) -> Completion:
        """Raises the last attempt's `AttemptFailed`."""
        endpoint, model = self._endpoint, self._model
        # With a fallback at hand, callers need not sit through the retries of a model known to be down.
        is_down = model.fallback is not None and model.name in endpoint.models_down
        failures = 0
        while True:
            try:
                async with self._admission():
                    completion = await self._attempt()
            except AttemptFailed as failure:
                if self._repair(failure):
                    self._log("Sending again at once", failure)
                    continue
                failures += 1
                wait = wait_after(failure, failures, model.retries, has_answered=endpoint.has_answered)
                if wait is None or (is_down and failure.kind in OUTAGES):
                    if failure.kind in OUTAGES:
                        endpoint.models_down.add(model.name)
                    raise
                self._log(f"Trying again in {wait:.3f} s", failure)
                await asyncio.sleep(wait)
            else:
                endpoint.models_down.discard(model.name)
                return completion

    def _admission(self) -> AbstractAsyncContextManager[None]:
        return self._limiter(self._endpoint.address.site.url, self._model) if self._limiter else nullcontext()

    async def _attempt(self) -> Completion:
        await self._endpoint.pace()
        self._vendor = self._endpoint.vendor(self._model)
        answer, cursor = await (self._ask_chat() if self._model.api == "chat" else self._ask_responses())
        native = answer.native if self._may_replay else {**answer.native, FRESH_START: True}
        output = Output(
            text=answer.text,
            citations=answer.citations,
            calls=answer.calls,
            native=dump(native).decode() if native else None,
            origin=self._origin if native else None,
        )
        return Completion(output, self.usage, self._model.name, cursor)

    async def _ask_chat(self) -> tuple[ParsedResponse, None]:
        messages = render(self._prompt.view, self._vendor, "chat", self._replayed_origin())
        body = chat_api.request(self._model, self._prompt, messages, self._vendor)
        return await self._exchange(chat_api.PATH, body, messages, chat_api.ChatReader(self._listener)), None

    async def _ask_responses(self) -> tuple[ParsedResponse, Cursor | None]:
        model, vendor = self._model, self._vendor
        fields, unsent = await self._state.prepare()
        cursor = self._state.cursor
        messages = render(unsent, vendor, "responses", self._replayed_origin(), is_delta=cursor is not None)
        body = responses_api.request(model, self._prompt, messages, vendor, fields)
        reader = responses_api.ResponsesReader(
            self._listener,
            relies_on=cursor.id if cursor else None,
            unreported_limit=None if vendor.reports_cutoff else model.settings.get("max_output_tokens"),
        )
        answer = await self._exchange(responses_api.PATH, body, messages, reader)
        if reader.lacks_encrypted_reasoning:
            # Not asked for from the start, because models that do not reason refuse the request.
            self._endpoint.dialects[model.name] = replace(
                self._endpoint.vendor(model), encrypts_on_request=True
            )
        if not fields["store"] or reader.renamed_calls or not replays_unchanged(answer.calls, "responses"):
            return answer, None
        return answer, await self._state.next_cursor(reader.response)

    def _replayed_origin(self) -> str | None:
        return self._origin if self._may_replay else None

    async def _exchange(
        self, path: str, body: Json, messages: list[Message], reader: StreamReader
    ) -> ParsedResponse:
        self._has_replayed = any(message.native for message in messages)
        try:
            await self._endpoint.stream(path, body, self._model, self._prompt.agent, reader)
            return reader.answer()
        except AttemptFailed:
            reader.withdraw()
            raise
        finally:
            if reader.usage:
                self.usage += reader.usage

    def _repair(self, failure: AttemptFailed) -> bool:
        """Change what the next attempt sends. True if that may remove the failure's cause."""
        cursor = self._state.cursor
        is_refusal = failure.kind in (Kind.REJECTED, Kind.NO_SUCH_API, Kind.HISTORY_IGNORED)
        # A failed request may have added to a conversation, whereas a chain only forks.
        if cursor and (is_refusal or not cursor.forks):
            self._state.cursor = None
            self.spoilt_cursor = True
        if failure.kind is Kind.HISTORY_IGNORED:
            self._state.do_without()
        if failure.kind is Kind.HUNG_UP and not self._has_reconnected:
            # Usually a pooled connection that the server had closed: llama.cpp does after every stream.
            self._has_reconnected = True
            return True
        if self._learn(failure):
            return True
        if cursor and (is_refusal or "conversation_locked" in failure.complaint):
            self._may_replay = self._may_replay and not _NATIVE_WENT_STALE.search(failure.complaint)
            return True
        if is_refusal and self._state.give_up_if_lost(failure):
            return True
        if is_refusal and self._has_replayed and self._may_replay:
            self._may_replay = not _NATIVE_SUSPECTED.search(failure.complaint)
            return not self._may_replay
        return False

    def _learn(self, failure: AttemptFailed) -> bool:
        # Compared with the dialect that this attempt used, as another call may have learnt the same since.
        lesson = adapted(self._vendor, failure.complaint)
        if lesson == self._vendor:
            return False
        if lesson.keeps_history is False:
            self._state.do_without()
        known = self._endpoint.vendor(self._model)
        self._endpoint.dialects[self._model.name] = adapted(known, failure.complaint)
        return True

    def _log(self, action: str, failure: AttemptFailed) -> None:
        if log.isEnabledFor(logging.INFO):
            detail = detail_of(failure, self._endpoint.address)
            log.info("%s, as a call to model %r failed: %s", action, self._model.name, detail)
