"""The driver that asks staff for each step."""

from callboard.actors import prompts, transfers
from callboard.actors.drivers.speech import say
from callboard.actors.job import JobContext
from callboard.actors.session import changes as c
from callboard.actors.tools.arguments import arguments_of, with_exact
from callboard.messages.cleaning import common_prefix
from callboard.messages.errors import Diverged, TurnFailed
from callboard.messages.steps import Deferred, Finish, HandOver
from callboard.messages.values import new_id
from callboard.messages.waits import Pending
from callboard.team.edges import Handoff
from callboard.team.person import Person

_QUESTION = "person.answer"
"""The name of the call, which no tool can have."""
_PREVIEW = 2_000


class PersonDriver:
    def __init__(self, person: Person) -> None:
        self._person = person

    def has_news(self, job: JobContext) -> bool:
        # The answer comes before the handoff that goes with it. A workflow's calls must not go on here.
        return job.session.run is not None or _answer_in(job) is not None

    async def next_step(self, job: JobContext) -> Finish | HandOver | None:
        if job.session.run:
            raise Diverged(f"{job.agent.name!r} was a workflow when this turn began, and is now a person.")
        if not (answer := _answer_in(job)):
            await self._ask(job)
            return None
        target, late = answer.handoff, prompts.unanswered(job.agent.name)
        if answer.outcome == "unknown":
            if not (target := next(iter(_targets(job)), None)):
                raise TurnFailed(late, code="unavailable")
            say(job, late, role="note")
        elif answer.outcome == "error" and not target:
            raise TurnFailed(f"{job.agent.name} could not answer: {answer.text}")
        elif answer.outcome == "error":
            say(job, answer.text, role="note")
        elif answer.text.strip():
            say(job, answer.text)
        for edge in job.agent.handoffs:
            if edge.target == target:
                return HandOver(envelope=await transfers.handoff(job, edge, None))
        return Finish(text=answer.text if answer.outcome == "ok" else "")

    async def _ask(self, job: JobContext) -> None:
        await job.refresh_toolset()
        session, ref = job.session, new_id("call")
        task = job.assignment and getattr(job.assignment.body, "task", None)
        asked = (entry.text for entry in reversed(session.transcript) if entry.role != "assistant")
        pending = Pending(
            id=new_id("pending"),
            conversation=job.conversation,
            agent=job.agent.name,
            **with_exact(arguments_of(session.input) if session.input else {"task": task} if task else {}),
            call=ref,
            message=(task or next(asked, ""))[:_PREVIEW],
            handoffs=_targets(job),
        )
        shown = [entry.id for entry in session.transcript]
        keep = common_prefix(session.shown, shown)
        job.change(c.CallOpened(ref=ref, name=_QUESTION))
        job.change(c.Staged(ref=ref, stage="questioned"))
        job.report(
            Deferred(pending=pending, expires=self._person.expires, keep=keep, shown=tuple(shown[keep:]))
        )

    async def close(self) -> None:
        pass


def _answer_in(job: JobContext) -> c.Resolved | None:
    calls = job.session.exchange.calls if job.session.exchange else ()
    return next((call.result for call in calls if call.call.name == _QUESTION), None)


def _targets(job: JobContext) -> tuple[str, ...]:
    return tuple(edge.target for edge in job.toolset.values() if isinstance(edge, Handoff))
