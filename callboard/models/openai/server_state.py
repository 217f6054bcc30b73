"""Server-held history, which is only ever a cache of the view.

A cursor is issued only by a server that was seen to keep history, and a delta is sent only behind
a cursor that covers an exact prefix of the view.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote

from callboard.models.failures import TRANSIENT, AttemptFailed, Kind
from callboard.models.openai.responses_api import continues
from callboard.models.transport.encoding import Json
from callboard.models.transport.endpoint import EndpointClient
from callboard.models.view import Cursor, Output, Prompt, ViewItem
from callboard.team.model import Model, State

log = logging.getLogger(__name__)

_PROOF_SECONDS = 5.0


class ServerState:
    """One call's dealings with the history that a server holds."""

    def __init__(self, endpoint: EndpointClient, model: Model, prompt: Prompt) -> None:
        self._endpoint = endpoint
        self._model = model
        self._prompt = prompt
        self._origin = f"{model.state} {endpoint.address.site.url}"
        self._conversation: str | None = None
        self._has_given_up = False
        self.cursor = prompt.cursor if self._is_usable(prompt.cursor) else None

    @property
    def mode(self) -> State:
        is_kept = self._endpoint.vendor(self._model).keeps_history is not False
        return self._model.state if is_kept and not self._has_given_up else "local"

    def _is_usable(self, cursor: Cursor | None) -> bool:
        view = self._prompt.view
        if cursor is None or cursor.origin != self._origin or not 0 < cursor.held < len(view):
            return False
        # An output that the server did not make could repeat the ids of those that it holds.
        return not any(isinstance(item, Output) for item in view[cursor.held :])

    async def prepare(self) -> tuple[Json, Sequence[ViewItem]]:
        """The request's fields on history, and the part of the view that the server lacks."""
        if self.mode == "conversation":
            self._conversation = self.cursor.id if self.cursor else await self._new_conversation()
        if self.mode == "local":
            self.cursor = None
            return {"store": False}, self._prompt.view
        fields: Json = {"store": True}
        if self.mode == "conversation":
            fields["conversation"] = self._conversation
        elif self.cursor:
            fields["previous_response_id"] = self.cursor.id
        return fields, self._prompt.view[self.cursor.held :] if self.cursor else self._prompt.view

    async def next_cursor(self, response: Json) -> Cursor | None:
        """The cursor after a successful response, if the server can be trusted to hold it."""
        mode = self.mode
        if mode == "local":
            return None
        held_by = self._conversation if mode == "conversation" else response.get("id")
        ignored_conversation = mode == "conversation" and continues(response) != held_by
        if not isinstance(held_by, str) or response.get("store") is False or ignored_conversation:
            self.do_without()
            return None
        if not await self._is_proven(held_by):
            return None
        return Cursor(origin=self._origin, id=held_by, held=len(self._prompt.view) + 1, forks=mode == "chain")

    def give_up_if_lost(self, failure: AttemptFailed) -> bool:
        """If the server has lost even a conversation that it has just made, this call does without one."""
        if self.mode != "conversation" or not self._conversation:
            return False
        self._has_given_up = self._conversation in failure.wording
        return self._has_given_up

    def do_without(self) -> None:
        """Remember that this server keeps no history."""
        if self.mode != "local":
            vendor = self._endpoint.vendor(self._model)
            self._endpoint.dialects[self._model.name] = replace(vendor, keeps_history=False)
            log.warning(
                "%s does not keep history for state=%r, so each request will carry the whole conversation.",
                self._endpoint.address.site.url,
                self._model.state,
            )

    async def _new_conversation(self) -> str | None:
        try:
            created = await self._endpoint.fetch("/conversations", self._model, self._prompt.agent, body={})
        except AttemptFailed as failure:
            if failure.kind not in (Kind.NO_SUCH_API, Kind.REJECTED):
                raise
            created = {}
        if not isinstance(created.get("id"), str):
            self.do_without()
        return created.get("id")

    async def _is_proven(self, held_by: str) -> bool:
        """Some servers accept every field and store nothing. Reading back once tells them apart."""
        endpoint, proof = self._endpoint, (self._model.name, self._model.state)
        if endpoint.vendor(self._model).keeps_history or proof in endpoint.proven_states:
            return True
        # Calls that finish together share one check, and a slow check costs them only their cursors.
        with suppress(TimeoutError):
            async with asyncio.timeout(_PROOF_SECONDS), endpoint.proving:
                if proof not in endpoint.proven_states and self.mode != "local":
                    await self._prove(held_by)
        return proof in endpoint.proven_states

    async def _prove(self, held_by: str) -> None:
        is_chain, held_by = self._model.state == "chain", quote(held_by, safe="")
        path = f"/responses/{held_by}" if is_chain else f"/conversations/{held_by}/items?limit=1"
        try:
            stored = await self._endpoint.fetch(path, self._model, self._prompt.agent)
        except AttemptFailed as failure:
            if failure.kind in TRANSIENT:
                return
            stored = {}
        if stored.get("output" if is_chain else "data"):
            self._endpoint.proven_states.add((self._model.name, self._model.state))
        else:
            self.do_without()
