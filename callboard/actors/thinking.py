"""Getting the model's next response, and mending a view that its server will not take."""

from callboard.actors import compaction, inbox, user_code, wording
from callboard.actors.asking import Silence, ask
from callboard.actors.desk import Desk
from callboard.actors.offer import Offer
from callboard.messages.errors import TurnFailed
from callboard.messages.values import well_formed
from callboard.models.view import Completion, ContextOverflow, Declined, InputRefused, Prompt

_COMPACTIONS = 2


async def think(desk: Desk, offer: Offer) -> Completion:
    agent, instructions = desk.agent, await _instructions(desk)
    if compaction.is_nearly_full(desk, instructions):
        await compaction.compact(desk)
    tools = [desk.equipment.spec(offered) for offered in offer.values()]
    listener = Silence() if agent.output_guardrails else desk.channel
    compactions = 0
    while True:
        view, cursor = desk.session.view(), desk.session.cursor
        prompt = Prompt(
            agent.name, instructions, view, tools, agent.hosted_tools, desk.equipment.output, cursor
        )
        try:
            return await ask(desk, desk.role.model, prompt, listener)
        except ContextOverflow:
            if (compactions := compactions + 1) > _COMPACTIONS or not await compaction.compact(desk):
                raise
        except InputRefused:
            if not _set_aside_refused_input(desk):
                raise
        except Declined:
            if agent.output_guardrails:  # Its words have passed no guardrail.
                raise TurnFailed(f"The model of agent {agent.name!r} refused to answer.") from None
            raise


def _set_aside_refused_input(desk: Desk) -> bool:
    """Keep what the server refuses from failing every later turn too. Says whether to try again now."""
    transcript = desk.session.transcript
    newest = next((entry for entry in reversed(transcript) if entry.role == "user"), None)
    unanswered = newest if newest and not desk.session.has_responded_since(newest) else None
    if any(entry.attachments for entry in transcript) and not (unanswered and unanswered.attachments):
        # Earlier attachments: a link has expired, or an upload was deleted.
        mended = list(transcript)
        for index, entry in enumerate(transcript):
            if entry.attachments:
                bare = entry.model_copy(
                    update={"attachments": (), "text": f"{entry.text}\n{wording.ATTACHMENTS_GONE}"}
                )
                mended[index] = inbox.replace_entry(desk, entry, bare)
        inbox.set_transcript(desk, mended)
        return True
    if unanswered:
        desk.unsaved.barred.append(unanswered.id)
        inbox.set_transcript(desk, [entry for entry in transcript if entry is not unanswered])
    return False


async def _instructions(desk: Desk) -> str:
    given = desk.agent.instructions
    text = given if isinstance(given, str) else await user_code.consult("instructions", given, desk.context())
    if not isinstance(text, str):
        raise TurnFailed(
            f"The instructions of agent {desk.agent.name!r} gave {type(text).__name__}, not text."
        )
    return well_formed(text)
