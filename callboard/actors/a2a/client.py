"""One A2A agent, as a replica calls it. A stream only says when to look: `GetTask` says how a task ended."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Literal, cast

import httpx2
from a2a import types as a2a
from a2a.client import A2ACardResolver, Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientError
from a2a.types import TaskState
from a2a.utils import errors

from callboard.actors.a2a import parts
from callboard.actors.a2a.http import QUIET_SECONDS, TooLarge, at_origin, open_http
from callboard.messages.errors import FailureCode, TurnFailed
from callboard.messages.transcript import Attachment
from callboard.team.remote import Remote, token_of

OUTAGE_SECONDS = 60.0
"""For so long a task is asked about in vain before its job fails."""
FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_ID_CHARACTERS = 2_000
_SHORTEST_SECRET = 8
_GAVE_UP_WAITING = (408, 424, 499)
_CODES: dict[int, FailureCode] = {401: "auth", 403: "auth", 429: "rate_limit"}

State = Literal["working", "done", "asked", "failed", "cancelled", "rejected", "needs_sign_in"]
_STATES: dict[int, State] = {
    TaskState.TASK_STATE_COMPLETED: "done",
    TaskState.TASK_STATE_INPUT_REQUIRED: "asked",
    TaskState.TASK_STATE_FAILED: "failed",
    TaskState.TASK_STATE_CANCELED: "cancelled",
    TaskState.TASK_STATE_REJECTED: "rejected",
    TaskState.TASK_STATE_AUTH_REQUIRED: "needs_sign_in",
}


class NotReached(TurnFailed):
    """The agent did not get the message."""


class Refused(TurnFailed):
    """The agent got the message, and started nothing."""


class Lost(TurnFailed):
    """Nothing more can be learnt of the message or its task."""


@dataclass(frozen=True, slots=True)
class TaskView:
    id: str | None
    """None if the agent has answered without a task."""
    context: str | None
    state: State
    text: str
    question: str | None = None
    """Tells one question from the next."""
    messages: frozenset[str] = frozenset()


class A2AClient:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._http = open_http(remote)
        self._clients: tuple[Client, Client | None] | None = None
        """One that never streams, and one that does if the agent can."""

    async def close(self) -> None:
        await self._http.aclose()

    async def connect(self) -> tuple[Client, Client | None]:
        if not self._clients:
            token_of(self._remote)
            try:
                async with asyncio.timeout(QUIET_SECONDS):
                    card = await self._card()
                plain, streaming = (self._client(card, streams) for streams in (False, True))
            except Exception as error:
                raise NotReached(
                    self._explain("has no card that can be used", error), code=_code(error)
                ) from None
            self._clients = plain, streaming if card.capabilities.streaming else None
        return self._clients

    async def _card(self) -> a2a.AgentCard:
        url = self._remote.url
        resolver = A2ACardResolver(self._http, *((url, "") if url.endswith(".json") else (url,)))
        card = await resolver.get_agent_card()
        for interface in card.supported_interfaces:
            interface.url = at_origin(self._remote, interface.url if "//" in interface.url else url)
        return card

    def _client(self, card: a2a.AgentCard, streams: bool) -> Client:
        config = ClientConfig(
            streaming=streams,
            httpx_client=self._http,
            supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
            use_client_preference=True,
        )
        return ClientFactory(config).create(card)

    async def send(
        self, id: str, text: str, files: Sequence[Attachment], context: str | None, task: str | None
    ) -> TaskView:
        """Returns as soon as the agent has named its task."""
        client, _ = await self.connect()
        message = a2a.Message(
            message_id=id,
            role=a2a.Role.ROLE_USER,
            context_id=context,
            task_id=task,
            parts=[*([a2a.Part(text=text)] if text else []), *map(parts.part_of, files)],
        )
        at_once = a2a.SendMessageConfiguration(return_immediately=True)
        request = a2a.SendMessageRequest(message=message, configuration=at_once)
        try:
            (answer,) = [one async for one in client.send_message(request)]
        except Exception as error:
            raise self._failure_to_send(error) from None
        if answer.HasField("task"):
            return self._view(answer.task)
        return TaskView(None, self._id(answer.message.context_id), "done", self._text(answer.message.parts))

    def _failure_to_send(self, error: Exception) -> TurnFailed:
        status = _status(error) or 0
        is_turned_away = 300 <= status < 500 and status not in _GAVE_UP_WAITING
        if isinstance(error, errors.A2AError) and not isinstance(
            error, A2AClientError | errors.InternalError | errors.InvalidAgentResponseError
        ):
            return Refused(self._explain("refused the message", error), code="rejected")
        if is_turned_away or isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            self._clients = None  # It may have moved.
            return NotReached(self._explain("did not get the message", error), code=_code(error))
        return Lost(self._explain("may or may not have got the message, so the outcome is unknown", error))

    async def get(self, task: str) -> TaskView:
        """Waits out an outage."""
        loop, pause = asyncio.get_running_loop(), FIRST_PAUSE
        deadline = loop.time() + OUTAGE_SECONDS
        while True:
            try:
                client, _ = await self.connect()
                async with asyncio.timeout(QUIET_SECONDS):
                    found = await client.get_task(a2a.GetTaskRequest(id=task))
            except errors.TaskNotFoundError as error:
                raise Lost(self._explain("has lost the task, so the outcome is unknown", error)) from None
            except TooLarge as error:
                raise TurnFailed(self._explain("cannot be read", error)) from None
            except Exception as error:
                if _code(error) == "auth" or loop.time() > deadline:
                    said = self._explain("cannot be asked about its task, whose outcome is unknown", error)
                    raise TurnFailed(said, code=_code(error)) from None
                await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
            else:
                return self._view(found)

    async def follow(self, task: str, answered: str | None, on_progress: Callable[[str], None]) -> TaskView:
        """Until the task ends, or asks another question than the one that was `answered`."""
        pause = FIRST_PAUSE
        while True:
            with suppress(Exception):  # However the stream ends, the task is asked about.
                await self._listen(task, answered, on_progress)
            if is_news(view := await self.get(task), answered):
                return view
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    async def _listen(self, task: str, answered: str | None, on_progress: Callable[[str], None]) -> None:
        if not (client := (await self.connect())[1]):
            return
        events = client.subscribe(a2a.SubscribeToTaskRequest(id=task), context=ClientCallContext())
        # Pings would keep a read from timing out, on a server that has forgotten this stream.
        async with (
            aclosing(cast("AsyncGenerator[a2a.StreamResponse]", events)),
            asyncio.timeout(QUIET_SECONDS) as quiet,
        ):
            async for event in events:
                quiet.reschedule(asyncio.get_running_loop().time() + QUIET_SECONDS)
                status = event.task.status if event.HasField("task") else event.status_update.status
                if status.state not in _STATES:
                    if text := self._text(status.message.parts):
                        on_progress(text)
                elif not answered or _question(status) != answered:
                    return

    async def cancel(self, task: str) -> None:
        client, _ = await self.connect()
        try:
            await client.cancel_task(a2a.CancelTaskRequest(id=task))
        except errors.TaskNotFoundError:
            pass
        except Exception as error:
            # Servers differ in how they say that it has ended meanwhile.
            with suppress(Exception):
                status = (await client.get_task(a2a.GetTaskRequest(id=task))).status
                if _STATES.get(status.state) in ("done", "failed", "cancelled", "rejected"):
                    return
            raise TurnFailed(self._explain("did not cancel its task, which may go on", error)) from None

    def _view(self, task: a2a.Task) -> TaskView:
        if not task.id:
            raise Lost(f"{self._remote} has not named its task, so the outcome is unknown.")
        state, text = _STATES.get(task.status.state, "working"), ""
        if state == "done":
            text = "\n\n".join(filter(None, (self._text(one.parts) for one in task.artifacts)))
        if state != "working" and not text:
            own = [one for one in task.history if one.role == a2a.Role.ROLE_AGENT][-1:]
            text = self._text(task.status.message.parts or (own[0].parts if own else ()))
        messages = frozenset(one.message_id for one in task.history)
        return TaskView(
            self._id(task.id), self._id(task.context_id), state, text, _question(task.status), messages
        )

    def _id(self, id: str) -> str | None:
        if len(id) > _ID_CHARACTERS or self._without_token(id) != id:
            raise Lost(f"{self._remote} gave an id that cannot be stored, so the outcome is unknown.")
        return id or None

    def _text(self, given: Sequence[a2a.Part]) -> str:
        try:
            return self._without_token(parts.text_of(given))
        except ValueError as error:
            raise TurnFailed(self._explain("cannot be read", error)) from None

    def _without_token(self, text: str) -> str:
        with suppress(TurnFailed):
            if len(token := token_of(self._remote) or "") >= _SHORTEST_SECRET:
                return text.replace(token, "[hidden]")
        return text

    def _explain(self, what: str, error: Exception) -> str:
        if status := _status(error):
            why = f"HTTP {status}" + (". Check token_env" if status in (401, 403) else "")
        else:
            why = self._without_token(str(error) or type(error).__name__)[:500].rstrip(". ")
        return f"{self._remote} at {self._remote.url} {what}: {why}."


def is_news(view: TaskView, answered: str | None) -> bool:
    """For a moment after an answer, a task may still show the question."""
    return view.state != "working" and not (answered and view.question == answered)


def _question(status: a2a.TaskStatus) -> str | None:
    if status.state != TaskState.TASK_STATE_INPUT_REQUIRED:
        return None
    texts = [part.text for part in status.message.parts]
    named = status.message.message_id or status.timestamp.ToNanoseconds()
    return hashlib.sha256(repr((named, texts)).encode()).hexdigest()[:16]


def _status(error: Exception) -> int | None:
    cause = error.__cause__
    return cause.response.status_code if isinstance(cause, httpx2.HTTPStatusError) else None


def _code(error: Exception) -> FailureCode:
    return error.code if isinstance(error, TurnFailed) else _CODES.get(_status(error) or 0, "unavailable")
