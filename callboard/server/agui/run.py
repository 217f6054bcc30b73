"""One run: new input or a resumption goes in, and whatever the client lacks comes out."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from ag_ui import core
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from callboard.messages.errors import CallboardError, Conflict, InvalidInput, NotFound
from callboard.messages.events import Event
from callboard.runtime.runtime import Runtime
from callboard.server.agui.interrupts import InterruptAnswer
from callboard.server.agui.thread import Thread, as_openai
from callboard.server.agui.translator import Translator, encode
from callboard.server.client_messages import MOST_MESSAGES, ClientMessages
from callboard.server.context import context_of, requester_of
from callboard.server.errors import refusal_of
from callboard.server.requester import Requester
from callboard.server.retries import retries_of, with_retries
from callboard.server.sse import EventStream, frame
from callboard.server.stored_events import replay


async def run_agent(request: Request) -> Response:
    run, requester = core.RunAgentInput.model_validate_json(await request.body()), requester_of(request)
    if len(run.messages) > MOST_MESSAGES:
        raise InvalidInput(f"A run may have up to {MOST_MESSAGES:,} messages.")
    runtime = context_of(request).runtime
    prompt = None if run.resume else _prompt(requester, run.messages)
    thread = await Thread.find(runtime, requester, run)
    frames = _frames(runtime, requester, run, thread, prompt)
    return EventStream(frames, {"x-callboard-conversation": thread.chat.id})


def _prompt(requester: Requester, messages: Sequence[core.Message]) -> ClientMessages:
    """Up to the user's last message. Whatever follows it is our own answer to it."""
    end = max((n + 1 for n, message in enumerate(messages) if message.role == "user"), default=0)
    return ClientMessages.read(as_openai(messages[:end]), requester)


async def _frames(
    runtime: Runtime,
    requester: Requester,
    run: core.RunAgentInput,
    thread: Thread,
    prompt: ClientMessages | None,
) -> AsyncGenerator[bytes]:
    ids = {"thread_id": run.thread_id, "run_id": run.run_id}
    yield encode(core.RunStartedEvent.model_validate({**ids, "protocol_version": core.PROTOCOL_VERSION}))
    try:
        if prompt:
            turn, events = thread.sent[-1], await _send(requester, run, thread, prompt)
        else:
            turn = await _resume(requester, thread, run.resume or ())
            events = replay(thread.chat, turn)
        translator = Translator(requester, run, thread.last_seq)
        for data in translator.catch_up(_missed(thread, turn)):
            yield data
        async with aclosing(with_retries(thread.chat, events)) as events:
            async for event in events:
                for data in translator.take(event):
                    yield data
    except (CallboardError, ValidationError) as error:
        yield frame(refusal_of(error, requester).for_agui())


async def _send(
    requester: Requester, run: core.RunAgentInput, thread: Thread, prompt: ClientMessages
) -> AsyncGenerator[Event]:
    turn, known = thread.sent[-1], thread.turns
    if turn not in known and any(map(requester.may_decide, thread.undecided)):
        raise Conflict("This thread has open interrupts. Answer them with `resume` before sending more.")
    if not thread.outlines and prompt.earlier and not await thread.chat.transcript():
        await thread.chat.load(prompt.earlier)
    # A message whose turn failed has no answer after it, and must not be sent again with the next.
    users = [n for n, message in enumerate(run.messages) if message.role == "user"]
    if taken := [n for n, earlier in zip(users[:-1], thread.sent, strict=False) if earlier in known]:
        # From the first message that began no turn here. Whatever lies between is told with the new one.
        prompt = _prompt(requester, run.messages[users[users.index(taken[-1]) + 1] :]).beyond(())
    return thread.chat.stream(prompt.text, id=turn, attachments=prompt.attachments)


async def _resume(requester: Requester, thread: Thread, entries: Sequence[core.ResumeEntry]) -> str:
    """Checks every answer before it acts on any. Gives the turn that goes on."""
    asked = thread.approvals
    answers = {entry.interrupt_id: InterruptAnswer.of(entry) for entry in entries}
    for id, answer in answers.items():
        if id not in asked or not (approval := asked[id].approval) or not requester.may_decide(approval):
            raise NotFound(f"This thread has no interrupt {id!r:.80}.")
        if answer.edited_args is not None:
            requester.need_staff("Editing a call's arguments")
    if left := [one.id for one in thread.undecided if requester.may_decide(one) and one.id not in answers]:
        raise InvalidInput(f"A resume must answer every open interrupt, and this one leaves out {left}.")
    for entry in entries:
        id, answer = entry.interrupt_id, answers[entry.interrupt_id]
        # Cancelling is how a client gets past an interrupt that someone else has decided.
        if entry.status == "resolved" or asked[id].type == "approval":
            await thread.chat.decide(
                id, approve=answer.approved, reason=answer.reason, arguments=answer.edited_args, wait=False
            )
    return asked[entries[0].interrupt_id].turn


def _missed(thread: Thread, current: str) -> list[Event]:
    """The events of the client's earlier turns that went on after a wait or a retry, with no run open."""
    waited = {turn.id for turn in thread.outlines.values() if turn.waited}
    turns = waited.intersection(thread.sent)
    if any(turn.is_retry for turn in thread.outlines.values()):
        turns.update(retry.id for turn in thread.sent for retry in retries_of(thread.outlines, turn))
    turns -= {current, *(retry.id for retry in retries_of(thread.outlines, current))}
    return [one for one in thread.interrupted if one.turn in turns and one.type not in ("done", "failed")]
