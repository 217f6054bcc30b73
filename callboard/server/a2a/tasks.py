"""A turn, as an A2A task."""

from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

from a2a import types as a2a
from a2a.types import TaskState
from a2a.utils.errors import TaskNotFoundError
from google.protobuf.json_format import ParseDict
from google.protobuf.struct_pb2 import Value
from google.protobuf.timestamp_pb2 import Timestamp

from callboard.actors.a2a.parts import JSON
from callboard.messages import exact_json
from callboard.messages.events import Reply
from callboard.messages.files.values import File
from callboard.messages.transcript import media_type_of
from callboard.server import turn_files
from callboard.server.requester import Requester
from callboard.server.turn_state import Status, TurnState, output_of

ANSWER = "answer"
INLINE_BYTES = 4_000_000
"""Of a task's files. The others are links."""
_MOST_FILES = 100
_HOW_TO_ANSWER = "Answer yes to approve. Any other answer declines."
_STATES: dict[Status, TaskState] = {
    "queued": TaskState.TASK_STATE_SUBMITTED,
    "working": TaskState.TASK_STATE_WORKING,
    "waiting": TaskState.TASK_STATE_WORKING,  # For staff, so the caller has nothing to answer.
    "asking": TaskState.TASK_STATE_INPUT_REQUIRED,
    "done": TaskState.TASK_STATE_COMPLETED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
    "failed": TaskState.TASK_STATE_FAILED,
}


def task_id(turn: TurnState) -> str:
    return f"{quote(turn.chat.id, safe='')}:{quote(turn.id, safe='')}"


def place_of(task: str) -> tuple[str, str]:
    """The conversation and the turn."""
    conversation, _, turn = task.partition(":")
    if not (conversation and turn):
        raise TaskNotFoundError
    return unquote(conversation), unquote(turn)


def message_of(turn: TurnState, id: str, text: str, *, is_users: bool = False) -> a2a.Message:
    role = a2a.Role.ROLE_USER if is_users else a2a.Role.ROLE_AGENT
    parts = [a2a.Part(text=text)]
    return a2a.Message(message_id=id, context_id=turn.chat.id, task_id=task_id(turn), role=role, parts=parts)


def state_of(turn: TurnState) -> TaskState:
    is_blocked = turn.ending and turn.ending.error and turn.ending.error.code == "blocked"
    return TaskState.TASK_STATE_REJECTED if is_blocked else _STATES[turn.status]


def time_of(turn: TurnState) -> float:
    last = turn.ending or (turn.events[-1] if turn.events else None)
    return (last and last.at) or 0


def status_of(turn: TurnState, requester: Requester) -> a2a.TaskStatus:
    status = a2a.TaskStatus(state=state_of(turn))
    if at := time_of(turn):
        status.timestamp.CopyFrom(Timestamp(seconds=int(at), nanos=int(at % 1 * 1000) * 1_000_000))
    if (remark := turn.remark(requester)) and turn.question:
        status.message.CopyFrom(message_of(turn, turn.question.id, f"{remark} {_HOW_TO_ANSWER}"))
    elif remark:
        status.message.CopyFrom(message_of(turn, f"{turn.id}.{turn.status}", remark))
    return status


def task_of(turn: TurnState, requester: Requester) -> a2a.Task:
    """Without its artifacts."""
    history = _history(turn, requester)
    return a2a.Task(
        id=task_id(turn), context_id=turn.chat.id, status=status_of(turn, requester), history=history
    )


def _history(turn: TurnState, requester: Requester) -> Iterator[a2a.Message]:
    is_first = not turn.outline.joined
    for event in filter(None, map(requester.view, turn.events)):
        if event.entry and event.type == "input":
            yield message_of(turn, turn.id if is_first else event.entry.id, event.entry.text, is_users=True)
            is_first = False
        elif event.entry and event.type == "message" and not (event.assignment or event.is_progress):
            yield message_of(turn, event.entry.id, event.entry.text)


async def artifacts_of(turn: TurnState, written: Mapping[str, File], files_url: str) -> list[a2a.Artifact]:
    if not (turn.reply and turn.status == "done"):
        return []
    answer = a2a.Artifact(artifact_id=ANSWER, name=ANSWER, parts=_answer(turn.reply))
    files = await _files(turn, written, files_url)
    return files if files and not turn.reply.text.strip() else [answer, *files]


def _answer(reply: Reply) -> list[a2a.Part]:
    if reply.output is None:
        return [a2a.Part(text=reply.text)]
    output = output_of(reply)
    text = a2a.Part(text=exact_json.dumps(output), media_type=JSON)
    if exact_json.is_rounded_by_floats(output):  # A data part has only floats.
        return [text]
    return [a2a.Part(data=ParseDict(reply.output, Value()), media_type=JSON), text]


async def _files(turn: TurnState, found: Mapping[str, File], files_url: str) -> list[a2a.Artifact]:
    written, room, small = list(found)[:_MOST_FILES], INLINE_BYTES, {}
    for path in written:
        if found[path].size <= room:
            room -= found[path].size
            small[path] = found[path]
    contents = {path: content async for path, content in turn_files.contents(turn.chat, small)}
    version = f"?turn={quote(turn.outline.joined or turn.id, safe='')}"
    artifacts = []
    for path in written:
        part = a2a.Part(filename=path, media_type=media_type_of(path))
        if path in contents:
            part.raw = contents[path]
        else:
            part.url = f"{files_url}/{quote(turn.chat.id, safe='')}/files/{quote(path)}{version}"
        artifacts.append(a2a.Artifact(artifact_id=f"file:{path}", name=path, parts=[part]))
    return artifacts
