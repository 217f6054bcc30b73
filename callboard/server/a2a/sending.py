"""Taking a message: it begins a turn, or answers a turn's question. Repeating it does nothing more."""

from collections.abc import Sequence

from a2a import types as a2a
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError, UnsupportedOperationError

from callboard.actors.a2a import parts
from callboard.messages import bounds
from callboard.messages.errors import InvalidInput, NotFound
from callboard.requests import Place
from callboard.runtime.conversation import Conversation
from callboard.runtime.runtime import Runtime
from callboard.server import bookmarks
from callboard.server.a2a import tasks
from callboard.server.requester import Requester
from callboard.server.turn_state import TurnState, named_conversation, new_conversation

_YES = ("yes", "approve", '{"approve": true}')
_MOST_FILES = 100


async def find_task(runtime: Runtime, requester: Requester, id: str) -> TurnState:
    conversation, turn = tasks.place_of(id)
    try:
        return await TurnState.read(await named_conversation(runtime, requester, conversation), turn)
    except (NotFound, InvalidInput):
        raise TaskNotFoundError from None


async def take(runtime: Runtime, requester: Requester, message: a2a.Message) -> tuple[Conversation, str]:
    """Gives the turn once the message is stored."""
    if message.role != a2a.Role.ROLE_USER:
        raise InvalidParamsError("A message to this agent has the role ROLE_USER.")
    id = bounds.check_id("message", message.message_id)
    if message.task_id:
        turn = await find_task(runtime, requester, message.task_id)
        await _answer(runtime, requester, turn, message)
        return turn.chat, turn.id
    files = [parts.attachment_of(one) for one in message.parts if one.WhichOneof("content") in ("raw", "url")]
    if len(files) > _MOST_FILES:
        raise InvalidInput(f"A message may have up to {_MOST_FILES} files.")
    requester.check_attachments(files)
    try:
        chat = (
            await named_conversation(runtime, requester, message.context_id)
            if message.context_id
            else new_conversation(runtime, requester, id)
        )
    except NotFound:
        raise InvalidParamsError("There is no such context. Leave contextId out to begin one.") from None
    return chat, await chat.post(_text(message.parts), id=id, attachments=files, data=requester.data)


async def _answer(runtime: Runtime, requester: Requester, turn: TurnState, message: a2a.Message) -> None:
    if message.context_id not in ("", turn.chat.id):
        raise InvalidParamsError("That task belongs to another context.")
    # A repeated "yes" must find the question that it answered, and not approve the next.
    digest = requester.digest("a2a answer", turn.chat.id, turn.id, message.message_id)
    if earlier := await bookmarks.find(runtime, digest):
        approval = earlier.question or ""
    elif turn.question:
        await bookmarks.mark(runtime, digest, Place(turn.chat.id, turn.id, approval := turn.question.id))
    else:
        state = "has ended" if turn.ending else "has no question"
        raise UnsupportedOperationError(f"The task {state}. Send the message with its contextId alone.")
    text = _text(message.parts)
    approve = text.strip().lower().rstrip(".!") in _YES
    await turn.chat.decide(
        approval, approve=approve, reason=None if approve else text, by=requester.name, wait=False
    )


def _text(given: Sequence[a2a.Part]) -> str:
    try:
        texts = [parts.json_of(one) if one.HasField("data") else one.text for one in given]
    except ValueError as error:
        raise InvalidInput(f"Send that JSON as text: {error}.") from None
    return "\n\n".join(filter(None, texts))
