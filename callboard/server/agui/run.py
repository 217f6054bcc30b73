"""One run: new input or a resumption goes in, and whatever the client lacks comes out."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from ag_ui import core
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from callboard.messages.errors import CallboardError, Conflict, InvalidInput, NotFound
from callboard.messages.events import Event
from callboard.requests import Place
from callboard.runtime.runtime import Runtime
from callboard.server.agui.thread import Thread, as_openai, finish_move
from callboard.server.agui.translator import InterruptAnswer, Translator, encode
from callboard.server.client_messages import MOST_MESSAGES, ClientMessages, text_of
from callboard.server.client_tools import ClientResult, ClientTools, stream_with, takes_client_tools
from callboard.server.context import context_of, requester_of
from callboard.server.errors import refusal_of
from callboard.server.json_body import read_json
from callboard.server.requester import Requester
from callboard.server.retries import with_retries
from callboard.server.sse import EventStream, frame


async def run_agent(request: Request) -> Response:
    run = core.RunAgentInput.model_validate(await read_json(request))
    requester = requester_of(request)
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
        tools = _client_tools(run) if takes_client_tools(runtime.chart) else None
        if prompt:
            if thread.move:  # A client that hangs up must not leave both branches going.
                first = await _send(requester, run, thread, prompt, tools)
                await asyncio.shield(_move(runtime, requester, thread.move, first))
            turn, events = thread.sent[-1], await _send(requester, run, thread, prompt, tools)
        else:
            turn = await _resume(requester, thread, run.resume or ())
            events = thread.chat.follow(turn)
        async with aclosing(with_retries(thread.chat, events)) as events:
            async for data in _translated(Translator(requester, run, thread.last_seq), thread, turn, events):
                yield data
    except (CallboardError, ValidationError) as error:
        yield frame(refusal_of(error, requester).for_agui())


async def _move(runtime: Runtime, requester: Requester, move: Place, events: AsyncGenerator[Event]) -> None:
    async with aclosing(events):
        await anext(events)  # The message is stored, so sending it again only follows its turn.
    await finish_move(runtime, requester, move)


async def _translated(
    translator: Translator, thread: Thread, turn: str, events: AsyncGenerator[Event]
) -> AsyncGenerator[bytes]:
    """The turn's events, with those that the client has missed in their places."""
    missed, was_queued = deque(thread.missed(turn)), False
    async for event in events:
        if was_queued:  # What ran ahead of it is news too.
            missed = deque((await Thread.read(thread.chat, thread.sent)).missed(turn))
        was_queued, is_last = event.type == "queued", event.type in ("done", "failed")
        while missed and (is_last or (missed[0].seq or 0) < (event.seq or 0)):
            for data in translator.catch_up(missed.popleft()):
                yield data
        for data in translator.take(event):
            yield data


async def _send(
    requester: Requester,
    run: core.RunAgentInput,
    thread: Thread,
    prompt: ClientMessages,
    tools: ClientTools | None,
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
    return stream_with(
        tools, thread.chat, prompt.text, id=turn, attachments=prompt.attachments, data=requester.data
    )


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
                id,
                approve=answer.approved,
                reason=answer.reason,
                arguments=answer.edited_args,
                by=requester.name,
                wait=False,
            )
    return asked[entries[0].interrupt_id].turn


def _client_tools(run: core.RunAgentInput) -> ClientTools:
    results = {
        message.tool_call_id: ClientResult(error=message.error)
        if message.error
        else ClientResult(text_of(message.content))
        for message in run.messages
        if isinstance(message, core.ToolMessage)
    }
    return ClientTools([one.model_dump() for one in run.tools or ()], results)
