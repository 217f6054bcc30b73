"""How an agent takes in the answers to its calls: returns, alarms, verdicts, resolutions and receipts."""

import json
from collections.abc import Sequence
from typing import assert_never

from callboard.actors import dialogue, prompts, transfers
from callboard.actors.job import JobContext
from callboard.actors.screening import screen_answer
from callboard.actors.session.exchanges import CallState
from callboard.actors.tools import arguments, outcomes
from callboard.messages.envelopes import (
    AlarmBody,
    Answer,
    CorrectionBody,
    Envelope,
    MergeBody,
    ReceiptBody,
    ResolutionBody,
    ReturnBody,
    VerdictBody,
)


async def take_arrivals(job: JobContext) -> None:
    arrivals, job.arrivals = job.arrivals, []
    # Screened first, since a guardrail that breaks must leave them all in the inbox.
    corrections = [
        await dialogue.screen_correction(job, one) for one in arrivals if isinstance(one.body, CorrectionBody)
    ]
    await take(job, arrivals)
    for correction in corrections:
        job.change(correction)


async def take(job: JobContext, envelopes: Sequence[Envelope]) -> None:
    """Counts them all as taken, so the caller must deal with those that are no answers."""
    envelopes = [await screen_answer(job, envelope) for envelope in envelopes]
    job.unsaved.taken += len(envelopes)
    exchange = job.session.exchange
    for envelope in envelopes:
        # A workflow may have cancelled the call while its answer was on the way.
        if isinstance(body := envelope.body, Answer) and exchange and (call := exchange.find(body.call)):
            _take(job, call, body, envelope.sender)


def _take(job: JobContext, call: CallState, answer: Answer, sender: str) -> None:
    match answer:
        case ReturnBody():
            _take_return(job, call, answer, sender)
        case VerdictBody():
            _take_verdict(job, call, answer)
        case ResolutionBody() if call.stage == "questioned":
            _take_persons_answer(job, call, answer)
        case ResolutionBody():
            outcomes.resolve(job, call, answer)
        case ReceiptBody():  # Code is given the id of the work, and a model is told more.
            text = (job.session.run and answer.started) or answer.text
            job.answer(call, answer.outcome, text, handle=answer.handle)
        case MergeBody():
            outcomes.merged(job, call, answer.collision)
        case AlarmBody():
            job.answer(call, "ok", "")
        case _:
            assert_never(answer)


def _take_persons_answer(job: JobContext, call: CallState, answer: ResolutionBody) -> None:
    if answer.outcome == "ok":
        job.answer(call, "ok", json.loads(answer.text) or "", handoff=answer.handoff)
    else:
        job.answer(
            call, "error" if answer.outcome == "error" else "unknown", answer.text, handoff=answer.handoff
        )


def _take_return(job: JobContext, call: CallState, back: ReturnBody, worker: str) -> None:
    handle = None if job.session.run else back.handle  # Code takes the text as it is.
    if back.outcome == "asked":
        text = prompts.worker_asks(handle, back.text) if handle else back.text
        job.answer(call, "ok", text, form="asked", handle=handle)
    elif back.outcome != "done":
        text = prompts.error(back.text)
        if handle:
            text = prompts.worker_stopped(handle, back.text, is_workflow=worker in job.role.workflows)
        job.answer(call, "error", text, form=back.outcome, code=back.code, handle=handle)
    else:
        note = None
        if any(edge.share_result for edge in job.agent.workers if edge.target == worker):
            shared = transfers.note_of(job, call, prompts.shared_answer(worker, back.text))
            note = job.keep(shared.model_copy(update={"omitted": back.omitted}))
        text = prompts.shared_answer(handle, back.text) if handle else back.text
        job.answer(call, "ok", text, note, omitted=back.omitted, exact=back.exact, handle=handle)


def _take_verdict(job: JobContext, call: CallState, verdict: VerdictBody) -> None:
    if verdict.outcome == "approved":
        job.stage(
            call, "approved", pinned=arguments.approved_by(call, "user" if verdict.is_users else "staff")
        )
        if verdict.arguments:  # Apart from the pin, as an edit is yet to be checked.
            job.stage(call, "approved", verdict.arguments)
    elif call.key:
        job.answer(call, "unknown", prompts.unknown("it had begun, and a second attempt was not approved"))
    else:
        job.answer(
            call,
            "denied",
            prompts.EXPIRED if verdict.outcome == "expired" else prompts.denied(verdict.reason),
        )
