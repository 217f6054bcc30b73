"""A2A's methods, for one request, over the runtime's public API."""

import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import NoReturn

from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.events import Event as Update
from a2a.server.request_handlers import RequestHandler, validate_request_params
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length
from starlette.requests import Request

from callboard.messages.errors import CallboardError
from callboard.messages.files.values import File
from callboard.messages.values import new_id
from callboard.runtime.conversation import Conversation
from callboard.server import turn_files, turn_state
from callboard.server.a2a import listing, sending, tasks
from callboard.server.a2a.card import card_of
from callboard.server.context import context_of, requester_of
from callboard.server.errors import HttpRefusal, refusal_of
from callboard.server.middleware import address_of
from callboard.server.turn_state import TurnState

log = logging.getLogger("callboard")


def base_url(request: Request) -> str:
    """With the path at which the app is mounted."""
    return f"{request.url.scheme}://{request.url.netloc}{request.scope.get('root_path', '')}"


class TeamHandler(RequestHandler):
    def __init__(self, request: Request) -> None:
        self._request = request
        self._runtime = context_of(request).runtime
        self._requester = requester_of(request)
        self._written: dict[str, turn_files.Written] = {}

    @contextmanager
    def _as_a2a_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.A2AError:
            raise
        except (CallboardError, HttpRefusal) as error:
            refusal = refusal_of(error, self._requester)
            if refusal.status >= 500:
                raise errors.InternalError(refusal.message) from None
            is_untimely = refusal.kind in ("ConversationClosed", "Busy", "RateLimitExceeded")
            kind = errors.UnsupportedOperationError if is_untimely else errors.InvalidParamsError
            raise kind(refusal.message, data={"kind": refusal.kind}) from None
        except Exception:  # The SDK would tell the caller what it says.
            log.exception("An A2A request met a bug in Callboard")
            raise errors.InternalError from None

    async def _task(self, turn: TurnState, *, with_artifacts: bool = True) -> a2a.Task:
        task = tasks.task_of(turn, self._requester)
        task.artifacts.extend(await self._artifacts(turn) if with_artifacts else ())
        return task

    async def _artifacts(self, turn: TurnState) -> list[a2a.Artifact]:
        url = f"{base_url(self._request)}/api/conversations"
        return await tasks.artifacts_of(turn, await self._files(turn), url)

    async def _files(self, turn: TurnState) -> dict[str, File]:
        """This takes the whole journal, so it is read only if need be, and once for a list of tasks."""
        chart, chat, id = self._runtime.chart, turn.chat, turn.outline.joined or turn.id
        may_have_written = turn.outline.called_tools or turn.outline.is_note
        if not (chart.has_served_workspace and turn.status == "done" and may_have_written):
            return {}
        if id not in self._written.get(chat.id, ()):
            self._written[chat.id] = await turn_files.written_in(chat, chart.served_workspace)
        return self._written[chat.id].get(id, {})

    async def _take(self, params: a2a.SendMessageRequest) -> tuple[Conversation, str]:
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        return await sending.take(self._runtime, self._requester, params.message)

    @validate_request_params
    async def on_message_send(self, params: a2a.SendMessageRequest, context: ServerCallContext) -> a2a.Task:
        with self._as_a2a_errors():
            read = TurnState.read if params.configuration.return_immediately else turn_state.at_rest
            turn = await read(*await self._take(params))
            return apply_history_length(await self._task(turn), params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update]:
        with self._as_a2a_errors(), self._admitted():
            turn = await TurnState.read(*await self._take(params))
            yield apply_history_length(await self._task(turn), params.configuration)
            if not (turn.ending or turn.question):
                async with aclosing(self._updates(turn, until_question=True)) as updates:
                    async for update in updates:
                        yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update]:
        with self._as_a2a_errors(), self._admitted():
            if (turn := await sending.find_task(self._runtime, self._requester, params.id)).ending:
                raise errors.UnsupportedOperationError("The task has ended. Use GetTask.")
            yield await self._task(turn)
            async with aclosing(self._updates(turn, until_question=False)) as updates:
                async for update in updates:
                    yield update

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        """A stream stays open while staff are waited for, which may take days."""
        limit = context_of(self._request).stream_limit
        with limit.admitting(self._requester, address_of(self._request.scope)):
            yield

    async def _updates(self, turn: TurnState, *, until_question: bool) -> AsyncGenerator[Update]:
        """Text is streamed into the answer, which each new message of the team replaces."""
        task, context = tasks.task_id(turn), turn.chat.id
        told, append = tasks.status_of(turn, self._requester), False

        def status(new: a2a.TaskStatus) -> Update:
            return a2a.TaskStatusUpdateEvent(task_id=task, context_id=context, status=new)

        def artifact(new: a2a.Artifact, *, append: bool = False, is_whole: bool = False) -> Update:
            return a2a.TaskArtifactUpdateEvent(
                task_id=task, context_id=context, artifact=new, append=append, last_chunk=is_whole
            )

        draining = context_of(self._request).draining
        async with aclosing(turn.updates(self._requester, draining)) as updates:
            async for one in updates:
                if isinstance(one, TurnState):
                    for whole in await self._artifacts(one):
                        yield artifact(whole, is_whole=True)
                    now = tasks.status_of(one, self._requester)
                    if (now.state, now.message) != (told.state, told.message):
                        yield status(told := now)
                    if one.question and until_question:
                        return
                elif text := turn_state.progress_in(one):
                    if told.state != a2a.TaskState.TASK_STATE_INPUT_REQUIRED:
                        said = tasks.message_of(turn, new_id("progress"), text)
                        yield status(a2a.TaskStatus(state=a2a.TaskState.TASK_STATE_WORKING, message=said))
                elif one.assignment or one.is_progress:
                    continue
                elif one.type in ("text", "text_reset"):
                    draft = a2a.Artifact(artifact_id=tasks.ANSWER, parts=[a2a.Part(text=one.delta or "")])
                    yield artifact(draft, append=append and one.type == "text")
                    append = True
                elif one.type == "message":
                    append = False

    @validate_request_params
    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        with self._as_a2a_errors():
            validate_history_length(params)
            turn = await sending.find_task(self._runtime, self._requester, params.id)
            return apply_history_length(await self._task(turn), params)

    @validate_request_params
    async def on_list_tasks(
        self, params: a2a.ListTasksRequest, context: ServerCallContext
    ) -> a2a.ListTasksResponse:
        with self._as_a2a_errors():
            validate_history_length(params)
            turns, response = await listing.page_of(self._runtime, self._requester, params)
            for turn in turns:
                task = await self._task(turn, with_artifacts=params.include_artifacts)
                response.tasks.append(apply_history_length(task, params))
            return response

    @validate_request_params
    async def on_cancel_task(self, params: a2a.CancelTaskRequest, context: ServerCallContext) -> a2a.Task:
        with self._as_a2a_errors():
            if not (turn := await sending.find_task(self._runtime, self._requester, params.id)).ending:
                await turn_state.cancel(turn.chat, turn.id, self._requester)
                if (turn := await TurnState.read(turn.chat, turn.id)).status == "cancelled":
                    return await self._task(turn)
            raise errors.TaskNotCancelableError("The task has ended.")

    async def on_get_extended_agent_card(
        self, params: a2a.GetExtendedAgentCardRequest, context: ServerCallContext
    ) -> a2a.AgentCard:
        return card_of(self._runtime.chart, f"{base_url(self._request)}/a2a", extended=True)

    async def _no_push(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push
