"""One call to one model, over as many attempts as it takes.

A failed attempt is repaired, retried or final. A repair removes a likely cause, and none can be made
twice; a retry waits and counts against the model's `retries`. So every call ends.
"""

import asyncio
import logging
from dataclasses import replace

from callboard.models import wordings
from callboard.models.apis import APIS
from callboard.models.diagnosis import detail_of
from callboard.models.failures import OUTAGES, AttemptFailed, Kind
from callboard.models.metering import Meter, was_cut
from callboard.models.openai.server_state import ServerState
from callboard.models.rendering import ANSWER_NOW, FRESH_START, render, replays_unchanged
from callboard.models.request import ModelRequest
from callboard.models.stream_reader import ParsedResponse, StreamReader
from callboard.models.tool_schemas import OfferedTools
from callboard.models.transport.encoding import dump
from callboard.models.transport.endpoint import EndpointClient, slows_everyone, token_of, wait_after
from callboard.models.vendors import adapted
from callboard.models.view import (
    Completion,
    Limiter,
    Listener,
    Output,
    Prompt,
    Reminder,
    RequestForm,
    Result,
    View,
)
from callboard.team.model import Model

log = logging.getLogger(__name__)

_REFUSALS = (Kind.REJECTED, Kind.BAD_ATTACHMENT, Kind.NO_SUCH_API, Kind.HISTORY_IGNORED)
_AT_WORK = (Kind.BROKEN, Kind.EMPTY, Kind.CUT_OFF, Kind.DECLINED, Kind.MALFORMED_CALL)
"""The failures of a server that had taken the request on, and so charges for it."""
_CUT = (
    "it counted far fewer tokens than it was sent, so it has cut the prompt. For Ollama, raise "
    "OLLAMA_CONTEXT_LENGTH. If the server only counts in another way, name its Model(vendor=...)"
)
_MOST_REFUSED_SCHEMAS = 1_000
_MOST_SCHEMA_REPAIRS = 16
_BATCH_PATIENCE = 100
"""How many 429s a batch's call sits out before they count against its `retries`."""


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
        self._api = APIS[model.api]
        self._prompt = prompt
        self._listener = listener
        self._limiter = limiter
        maker = f" {model.name}" if self._api.reasoning_is_per_model else ""
        self._origin = f"{model.api} {endpoint.address.site.url}{maker}"
        self._state = ServerState(endpoint, model, prompt)
        self._vendor = endpoint.vendor(model)
        self._may_replay = True
        self._has_replayed = False
        self._has_reconnected = False
        self._is_nudged = False
        self._last: ModelRequest | None = None
        self._schemas_refused = 0
        self._tries_without_schema = False
        self._version = 0
        """Counts the changes to the request, each of which needs an idempotency key of its own."""
        self.meter = Meter(model, prompt, endpoint.input_rates)
        self.spoilt_cursor = False
        """Whether a failed attempt has left the prompt's cursor void."""
        self.form: RequestForm | None = None

    async def run(self) -> Completion:
        """Raises the last attempt's `AttemptFailed`."""
        endpoint, model = self._endpoint, self._model
        # With a fallback at hand, callers need not sit through the retries of a model known to be down.
        is_down = model.fallback is not None and model.name in endpoint.models_down
        failures = 0
        patience = _BATCH_PATIENCE if self._limiter and self._prompt.rank != "live" else 0
        while True:
            try:
                completion = await self._limited_attempt()
            except AttemptFailed as failure:
                if self._repair(failure):
                    # After a hang-up the request is the same, and the server may be at work on it.
                    self._version += failure.kind is not Kind.HUNG_UP
                    self._log("Sending again at once", failure)
                    continue
                if patience and slows_everyone(failure, model):
                    patience -= 1
                    self._version += failure.is_cached
                    continue  # The limiter holds the next attempt back.
                failures += 1
                wait = wait_after(failure, failures, model.retries, has_answered=endpoint.has_answered)
                if wait is None or (is_down and failure.kind in OUTAGES):
                    if failure.kind in OUTAGES:
                        endpoint.models_down.add(model.name)
                    raise
                self._version += failure.is_cached
                self._log(f"Trying again in {wait:.3f} s", failure)
                await asyncio.sleep(wait)
                if self._prompt.on_waited:
                    self._prompt.on_waited(wait)
            else:
                endpoint.models_down.discard(model.name)
                return completion

    async def _limited_attempt(self) -> Completion:
        if not self._limiter:
            return await self._attempt()
        address, model = self._endpoint.address, self._model
        # A declared provider's tokens are all for one account, however often they change.
        token = await token_of(model) if model.token_provider and self._prompt.is_model_chosen else None
        credential = address.fingerprint(token) if token else self._endpoint.credential
        async with self._limiter(address.site.url, model, self._prompt, credential) as slow_down:
            try:
                return await self._attempt()
            except AttemptFailed as failure:
                if slows_everyone(failure, self._model):
                    slow_down(failure.retry_after)
                raise

    async def _attempt(self) -> Completion:
        endpoint, model = self._endpoint, self._model
        await endpoint.ready()
        request = self._last = await self._request()
        reader = self._api.reader(request, self._listener)
        body = first = self._api.body(request)
        self.form = self._form_of(request)
        self.meter.begin(reader)
        try:
            while True:
                await endpoint.stream(self._api.path, body, model, self._prompt.agent, reader, self._key())
                if not (rest := reader.continuation(first)):
                    break
                self.meter.end(reader, was_at_work=True)
                reader.resume()
                self.meter.begin(reader)
                body, self._version = rest, self._version + 1
            if was_cut(request, reader.prompt_tokens):
                raise AttemptFailed(Kind.OVERFLOW, _CUT)
            answer = reader.answer()
        except AttemptFailed as failure:
            reader.withdraw()
            self.meter.end(reader, was_at_work=failure.kind in _AT_WORK)
            self.meter.pause()
            raise
        self.meter.end(reader, was_at_work=True)
        return await self._completion(request, reader, answer)

    async def _request(self) -> ModelRequest:
        model, prompt, vendor = self._model, self._prompt, self._endpoint.vendor(self._model)
        state, unsent = await self._state.prepare()
        cursor, self._vendor = self._state.cursor, vendor
        if self._tries_without_schema:
            vendor = replace(vendor, schema_apis=())
        if prompt.must_fit and model.api in vendor.schema_apis and not vendor.schema_beside_tools:
            prompt = replace(prompt, tools=(), hosted_tools=())
        plain_names = vendor.plain_parameter_names or model.api == "messages"
        tools = OfferedTools(prompt.tools, self._endpoint.refused_schemas, plain_names=plain_names)
        view = View([*unsent, Reminder(text=ANSWER_NOW)]) if self._is_nudged else View.of(unsent)
        origin = self._origin if self._may_replay else None
        history = render(view, self._vendor, self._api, origin, is_delta=cursor is not None)
        self._has_replayed = bool(history.replayed)
        return ModelRequest(model, vendor, prompt, view, history, state, cursor, tools)

    def _form_of(self, request: ModelRequest) -> RequestForm:
        vendor = request.vendor
        return RequestForm(
            model=self._model.name,
            api=self._model.api,
            cue_role=vendor.cue_role,
            alternates=vendor.alternates,
            user_may_follow_tool=vendor.user_may_follow_tool,
            nine_character_call_ids=vendor.nine_character_call_ids,
            is_nudged=self._is_nudged,
            offers_tools=request.prompt is self._prompt,
            schema_demand=request.schema_demand,
            origin=self._origin if self._may_replay else None,
        )

    def _key(self) -> str | None:
        """Hosted vendors get none: it buys nothing there, and one that kept a failure would repeat it."""
        is_wanted = self._prompt.key and not self._endpoint.address.site.is_hosted
        return f"{self._prompt.key}-{self._version}" if is_wanted else None

    async def _completion(
        self, request: ModelRequest, reader: StreamReader, answer: ParsedResponse
    ) -> Completion:
        endpoint, model = self._endpoint, self._model
        if reader.correction:
            endpoint.dialects[model.name] = replace(endpoint.vendor(model), **reader.correction)
        if self._tries_without_schema:
            endpoint.dialects[model.name] = replace(endpoint.vendor(model), schema_apis=())
        native = answer.native if self._may_replay else {**answer.native, FRESH_START: True}
        output = Output(
            text=answer.text,
            citations=answer.citations,
            calls=tuple(map(request.tools.as_declared, answer.calls)),
            native=dump(native).decode() if native else None,
            origin=self._origin if native else None,
        )
        cursor = None
        if answer.stored and not self._is_nudged and replays_unchanged(answer.calls, self._api):
            cursor = await self._state.next_cursor(answer.stored)
        return Completion(
            output,
            self.meter.usage,
            model.name,
            cursor,
            answer.final,
            answer.phase,
            form=self.form,
            counted=reader.prompt_tokens,
            size=self.meter.size,
            cache_writes=self.meter.cache_writes,
            answered_by=model,
        )

    def _repair(self, failure: AttemptFailed) -> bool:
        """Change what the next attempt sends. True if that may remove the failure's cause."""
        if failure.kind is Kind.TURN_FAILED:
            return False
        cursor = self._state.cursor
        is_refusal = failure.kind in _REFUSALS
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
        if failure.kind is Kind.EMPTY and not self._is_nudged and isinstance(self._prompt.view[-1], Result):
            # Some models have nothing to add to a tool's result, however often they get the same request.
            self._is_nudged = True
            return True
        if self._learn(failure) or (failure.kind is Kind.REJECTED and self._avoid_schema(failure)):
            return True
        if cursor and (is_refusal or "conversation_locked" in failure.wording):
            self._may_replay = self._may_replay and not wordings.NATIVE_STALE.search(failure.wording)
            return True
        if is_refusal and self._state.give_up_if_lost(failure):
            return True
        if is_refusal and self._has_replayed and self._may_replay:
            self._may_replay = not wordings.NATIVE_SUSPECTED.search(failure.wording)
            return not self._may_replay
        return False

    def _learn(self, failure: AttemptFailed) -> bool:
        # Compared with the dialect that this attempt used, as another call may have learnt the same since.
        corrected = adapted(self._vendor, failure.wording)
        if corrected == self._vendor:
            return False
        if corrected.keeps_history is False:
            self._state.do_without()
        known = self._endpoint.vendor(self._model)
        self._endpoint.dialects[self._model.name] = adapted(known, failure.wording)
        return True

    def _avoid_schema(self, failure: AttemptFailed) -> bool:
        """Put a schema that the server may have refused into words. Values are checked here in any case."""
        if not (request := self._last):
            return False
        if digest := request.tools.blamed_in(failure.wording):
            if digest in request.tools.in_words or self._schemas_refused == _MOST_SCHEMA_REPAIRS:
                return False
            if len(self._endpoint.refused_schemas) >= _MOST_REFUSED_SCHEMAS:
                self._endpoint.refused_schemas.clear()
            self._endpoint.refused_schemas.add(digest)
            self._schemas_refused += 1
            return True
        is_suspect = request.prompt.output and not request.schema_demand and not self._tries_without_schema
        if is_suspect and wordings.SCHEMA_SUSPECTED.search(failure.wording):
            self._tries_without_schema = True
            return True
        return False

    def _log(self, action: str, failure: AttemptFailed) -> None:
        if log.isEnabledFor(logging.INFO):
            detail = detail_of(failure, self._endpoint.address)
            log.info("%s, as a call to model %r failed: %s", action, self._model.name, detail)
