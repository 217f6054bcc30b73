"""Where a replay first went another way than its recording. Free text is not compared."""

import json
from collections.abc import Sequence
from typing import Any

from callboard.actors.tools.built_in import message_worker
from callboard.messages.usage import Usage
from callboard.replay.recording import RecordedTurn, Recording, TraceStep, call_text, canonical_json
from callboard.replay.replayed_chat import Played
from callboard.replay.report import Difference, ReplayedConversation, TurnPair
from callboard.team.team import Team
from callboard.team.workflow import Workflow

Contrast = tuple[str, str]
"""What happened before, and what after."""
_NOTHING_MORE = ("nothing more", "nothing more")


def compare(
    team: Team, before: Recording, after: Recording, played: Sequence[Played]
) -> ReplayedConversation:
    replayed = {turn.id: turn for turn in after.turns}
    pairs, difference = [], None
    for old, outcome in zip(before.turns, played, strict=True):
        new = replayed.get(outcome.id or "")
        if not difference and (contrast := _Comparer(team).turns(old, new, outcome.unrecorded)):
            difference = Difference(turn=old.id, before=contrast[0], after=contrast[1])
        pairs.append(
            TurnPair(
                turn=old.id,
                message=old.input.entry.text if old.input else "(the outcome of background work)",
                before=old.text,
                after=new.text if new else "",
                output_before=old.output,
                output_after=new.output if new else None,
            )
        )
    return ReplayedConversation(
        conversation=before.conversation,
        difference=difference,
        unrecorded=tuple(what for outcome in played for what in outcome.unrecorded),
        turns=tuple(pairs),
        usage_before=sum((turn.usage for turn in before.turns), Usage()),
        usage_after=sum((turn.usage for turn in after.turns), Usage()),
    )


class _Comparer:
    def __init__(self, team: Team) -> None:
        self._workflows = {name for name, agent in team.agents.items() if isinstance(agent, Workflow)}
        self._typed = {name for name, agent in team.agents.items() if agent.output}

    def turns(
        self, old: RecordedTurn, new: RecordedTurn | None, unrecorded: Sequence[str]
    ) -> Contrast | None:
        is_cut = old.status == "cut_short"
        if not new:
            return None if is_cut and old.work else (_ending(old), "this turn does not take place")
        old_steps, new_steps = old.steps, new.steps
        if old.work and old.work.was_cancelled:  # Its own steps are compared as far as both sides came.
            (old_work, old_steps), (new_work, new_steps) = _split_at_return(old), _split_at_return(new)
            if contrast := self._lanes(old_work, new_work, _NOTHING_MORE, (True, True)):
                return contrast
        endings = (_ending(old), _ending(new))
        if contrast := self._lanes(old_steps, new_steps, endings, (is_cut, is_cut and new.status != "done")):
            return contrast
        if unrecorded:
            return "no such thing was recorded", unrecorded[0]
        outcomes = [(one.status, one.code, one.agent, canonical_json(one.output)) for one in (old, new)]
        return None if is_cut or outcomes[0] == outcomes[1] else endings

    def _lanes(
        self, old: Sequence[TraceStep], new: Sequence[TraceStep], endings: Contrast, cut: tuple[bool, bool]
    ) -> Contrast | None:
        """`cut` says of each side whether it may lack its last steps."""
        left, old_may_lack, new_may_lack = list(new), *cut
        for step in old:
            if cut[0] and _is_cancel(step):
                break
            if not left or (cut[1] and _is_cancel(left[0])):
                return None if new_may_lack else (self._text(step), endings[1])
            twin = left.pop(self._place(step, left))
            if self._signature(step) != self._signature(twin):
                return self._text(step), self._text(twin)
            # How far a worker gets before it is cancelled is a matter of timing.
            inner = (True, True) if step.steps and _is_cancel(step.steps[-1]) else cut
            if contrast := self._lanes(step.steps, twin.steps, _NOTHING_MORE, inner):
                return contrast
            old_may_lack = cut[0] and not _ends_sooner(step, twin)
            new_may_lack = cut[1] and not _ends_sooner(twin, step)
        return (endings[0], self._text(left[0])) if left and not old_may_lack else None

    def _place(self, step: TraceStep, candidates: Sequence[TraceStep]) -> int:
        """A workflow's calls may come in any order, since its tasks go on as their results arrive."""
        if step.agent not in self._workflows or step.kind in ("handoff", "return"):
            return 0
        signature = self._signature(step)
        alike = [n for n, one in enumerate(candidates) if self._signature(one) == signature]
        return min(alike, key=lambda n: candidates[n].text != step.text, default=0)

    def _signature(self, step: TraceStep) -> tuple[str, ...]:
        arguments = step.arguments
        if arguments and step.name == message_worker.__name__:  # Its text is as free as a task.
            arguments = arguments | {"text": None}
        return step.kind, step.agent, step.name, canonical_json(arguments or self._output(step))

    def _output(self, step: TraceStep) -> Any:
        if (step.kind, step.name) != ("return", "done") or step.agent not in self._typed:
            return None
        try:
            return json.loads(step.text or "")
        except ValueError:  # It had no output type then.
            return step.text

    def _text(self, step: TraceStep) -> str:
        match step.kind:
            case "tool_call":
                return f"{step.agent} calls {call_text(step.name, step.arguments)}"
            case "approval":
                return f"{step.agent} asks for approval of {call_text(step.name, step.arguments)}"
            case "handoff":
                return f"{step.agent} hands off to {step.name}"
            case "assignment":
                return f"{step.agent} assigns work to {step.name}"
        if step.name == "done":
            return f"{step.agent} returns {'its answer' if self._output(step) is None else step.text}"
        return f"the assignment of {step.agent} ends as {step.name}: {step.text}"


def _is_cancel(step: TraceStep) -> bool:
    return (step.kind, step.name) == ("return", "cancelled")


def _ends_sooner(step: TraceStep, twin: TraceStep) -> bool:
    """Whether its response ends here while the twin's goes on, which no cut explains."""
    return step.ends_response is True and twin.ends_response is False


def _split_at_return(turn: RecordedTurn) -> tuple[list[TraceStep], list[TraceStep]]:
    """The steps of its background work, and those that the outcome led to."""
    if ends := [n + 1 for n, step in enumerate(turn.steps) if step.kind == "return"]:
        return turn.steps[: ends[0]], turn.steps[ends[0] :]
    return [], [step for step in turn.steps if step.kind != "approval"]


def _ending(turn: RecordedTurn) -> str:
    if turn.status == "done":
        output = "" if turn.output is None else f" {json.dumps(turn.output, ensure_ascii=False)}"
        return f"{turn.agent} answers{output}"
    return f"the turn fails: {turn.text}" if turn.text else "the turn gets no further"
