"""Everything that Callboard itself says to a model."""

import re
from collections.abc import Iterable, Mapping

from callboard.messages.large_texts import END

NOT_RUN = "Not run: the turn ended before this call could start."
ENDED_FIRST = "The work was stopped before that was stored."
CANCELLED = "Not run: the call was cancelled before it could start."
SECOND_HANDOFF = "Not performed: only one transfer can take place, and an earlier one was chosen."
EXPIRED = "Not run: nobody approved the call in time."
ATTACHMENTS_GONE = "[The attachments of this message can no longer be read.]"
MESSAGE_WITHHELD = "[This message cannot be shown.]"
OUTDATED = "[This has changed, and no longer holds. Make the call again if you need it.]"
OUTDATED_IN_SUMMARY = "\n[Skills have changed since. What this summary says of them may no longer hold.]"
GO_ON = "No user is waiting to reply. Go on with the work, or transfer the conversation if your part is done."
ANSWER_AGAIN = "This came before your answer was passed on. Act on it, and then give your whole answer again."
MESSAGE_CAME_FIRST = "Not asked: a message for you came first. Read it, and ask again if you still need to."
SECOND_QUESTION = "Not asked: only one question can be open at a time."
NO_MORE_QUESTIONS = "Not asked: you have used up your questions. Decide yourself, and say what you assumed."
UNANSWERED = "No answer came to this question."
SUMMARISER = (
    "You condense the record of a conversation for an assistant that will carry it on. Keep what the user "
    "wants, every name, number and id, what tools were called and how they ended, and what is still open. "
    "Reply with the summary alone."
)


def handoff_description(target: str, about: str) -> str:
    return f"Transfer the conversation to {target}. {about}".strip()


def worker_description(target: str, about: str) -> str:
    return f"Give {target} a task and get its result back. {about}".strip()


def in_background(description: str) -> str:
    return f"{description} It goes on in the background, and its outcome comes later, as a note.".strip()


def unanswered(person: str) -> str:
    return f"{person} did not answer in time."


def reminder(receiver: str) -> str:
    """Follows a handoff when the view would not otherwise end on the user's words.

    Chosen with benchmarks/reminder.py. Wordings that mention the transfer make a small model transfer again.
    """
    return f"You are {receiver}. Continue helping the user."


def handoff_input(sender: str, input: str) -> str:
    return f"{sender} has passed the conversation to you with this input: {input}"


def task(text: str) -> str:
    return f"Your task: {text}"


def correction(text: str) -> str:
    return f"A message about your task: {text}"


def answered_question(question: str, answer: str) -> str:
    return f"You asked your assigner: {question}\nThe answer: {answer}"


def worker_asks(handle: str, question: str) -> str:
    return f"{handle} asks: {question}\nIt waits until you answer with message_worker."


def repeated(remedy: str) -> str:
    return error(f"An earlier run has made this call for the same message, so it would be repeated. {remedy}")


def worker_stopped(handle: str, cause: str, *, is_workflow: bool) -> str:
    advice = (
        "It is a program. A message would start it from the top, and it would repeat what it has done."
        if is_workflow
        else "It remembers its work, and message_worker continues it."
    )
    return error(f"{handle} did not finish. {cause}\n{advice}")


def workers(handles: Mapping[str, str]) -> str:
    """After a summary, which might drop them. Only the newest have their task."""
    names = list(handles)
    lines = [*names[:-20], *(f"{name}, given {handles[name]:.200}" for name in names[-20:])]
    return "\n".join(["\n\nYour workers, for message_worker and check_worker:", *lines]) if lines else ""


def transferred(target: str) -> str:
    return f"Transferred to {target}."


def shared_result(tool: str, arguments: str, result: str) -> str:
    return f"{tool}({arguments}) returned: {result}"


def shared_answer(worker: str, answer: str) -> str:
    return f"{worker} answered: {answer}"


def error(text: str) -> str:
    return f"Error: {text}"


def collided(key: str, result: str) -> str:
    return error(
        f"the tool ran, but ctx.data[{key!r}] was changed in another way meanwhile, so nothing that it wrote "
        f"to ctx.data was kept. Any other effect stands. It returned: {result}"
    )


def files_refused(workspaces: list[str], why: str, result: str) -> str:
    return error(
        f"the tool ran, but nothing that it wrote to {' or '.join(map(repr, workspaces))} was kept. {why} "
        f"Any other effect stands. It returned: {result}"
    )


def tools_found(names: Iterable[str]) -> str:
    listed = ", ".join(names)
    return f"You can now call: {listed}." if listed else "No tool has those words. Try others."


def no_such_tool(name: str, offered: Iterable[str]) -> str:
    return error(f"there is no tool named {name!r}. Available: {', '.join(offered) or 'none'}.")


def unknown(cause: str) -> str:
    return f"The outcome of this call is unknown: {cause}. It may or may not have taken effect."


def result_withheld(outcome: str) -> str:
    return f"[This call ended with the outcome {outcome!r}, but its result cannot be shown.]"


def denied(reason: str | None) -> str:
    return "Not run: a person denied the call." + (f" Their reason: {reason}" if reason else "")


def with_changed_arguments(arguments: str, result: str) -> str:
    return f"The arguments were changed to {arguments} before the call ran. {result}"


def repair(mismatches: str, schema: str) -> str:
    return f"Your answer does not fit ({mismatches}). Reply with JSON alone, in this schema: {schema}"


def summary(text: str) -> str:
    return f"Summary of the earlier conversation:\n{text}"


def clipped(text: str, longest: int) -> str:
    """Both ends are kept, since a log's point is at its end and a document's at its start."""
    half = longest // 2
    remark = f"[Clipped: {len(text) - 2 * half:,} of {len(text):,} characters are left out here.]"
    return f"{text[:half]}\n{remark}\n{text[-half:]}"


def in_part(text: str, size: int, longest: int, id: str, reader: str) -> str:
    """The remark counts towards `longest`, unless that leaves hardly anything."""
    half = min(max((longest - 200) // 2, min(longest // 2, 100), 1), END)
    remark = (
        f"[Clipped: {size - 2 * half:,} of {size:,} characters are left out here. The whole is kept as {id}: "
        f"read or search it with {reader}.]"
    )
    return f"{text[:half]}\n{remark}\n{text[-half:]}"


def cleared(text: str, size: int, attachments: int, id: str, reader: str) -> str:
    """It must not read like a failure, or the model would make the call again."""
    attached = f", {attachments} attached" if attachments else ""
    return f"{text[:100]}… [Shortened for room. {reader} has it all as {id}: {size:,} characters{attached}.]"


def result_blocked(note: str) -> str:
    """It keeps only what Callboard wrote before the result: whose that is, and how the work ended."""
    if found := re.match(
        r"The background (?:call|assignment) to \S+ \([^()\n]*\) [a-z ]+: |\S+ answered: ", note
    ):
        return found[0] + MESSAGE_WITHHELD
    found = re.match(r"([\w-]+)\(", note)
    return shared_result(found[1], "…", MESSAGE_WITHHELD) if found else MESSAGE_WITHHELD


def tool_of_outcome(note: str) -> str | None:
    """The tool, if the supervisor wrote this note about a background call."""
    found = re.match(r"The background call to (\S+) ", note)
    return found[1] if found else None
