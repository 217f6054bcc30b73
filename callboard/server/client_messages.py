"""A request's messages, split into the history that the team should already have and the new message."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise, takewhile
from typing import Any, Self

from callboard.messages.errors import InvalidInput
from callboard.messages.transcript import Attachment, Entry
from callboard.models.openai.history import entries_from_messages
from callboard.server.requester import Requester

BETWEEN_MESSAGES = "\n\n"
MOST_MESSAGES = 10_000
_UNANSWERED_SEARCHED = 5


@dataclass(frozen=True)
class ClientMessages:
    earlier: Sequence[Any]
    """The history as the client sent it, which is the form that `Conversation.load` takes."""
    history: Sequence[Entry]
    text: str
    attachments: tuple[Attachment, ...]
    parts: Sequence[Entry] = ()
    """The user's messages that the new one was merged from."""

    @classmethod
    def read(cls, messages: Sequence[dict[str, Any]], requester: Requester) -> Self:
        entries = entries_from_messages(messages, "assistant")
        requester.check_attachments(file for entry in entries for file in entry.attachments)
        if not entries or entries[-1].role != "user":
            raise InvalidInput("The messages must end with one from the user.")
        *history, new = _merged(entries)
        end = max((n + 1 for n, message in enumerate(messages) if _is_answer(message)), default=0)
        parts = list(takewhile(lambda entry: entry.role == "user", reversed(entries)))[::-1]
        return cls(messages[:end], history, new.text, new.attachments, parts)

    def earlier_requests(self) -> Iterator[Self]:
        """What the client sent before, newest first, if it has added messages that got no answer."""
        for end in range(len(self.parts) - 1, 0, -1)[:_UNANSWERED_SEARCHED]:
            (message,) = _merged(self.parts[:end])
            yield replace(self, text=message.text, attachments=message.attachments)

    def digest(self, requester: Requester, scope: str, answer: str | None = None) -> str:
        """Names the history, or with the `answer`, the history that the client will send next."""
        said = [(entry.role, entry.text.strip(), entry.attachments) for entry in self.history]
        if answer is not None:
            said += [("user", self.text.strip(), self.attachments), ("assistant", answer.strip(), ())]
        return requester.digest("history", scope, said)

    def question_digest(self, requester: Requester, scope: str) -> str:
        """Names the history that the client will send next, all but its last answer."""
        asked = Entry(role="user", text=self.text, attachments=self.attachments)
        return replace(self, history=[*self.history, asked]).digest(requester, scope)

    def beyond(self, transcript: Iterable[Entry]) -> "ClientMessages":
        """For a known conversation: what it lacks of the history goes in front of the new message."""
        # By paragraph, since an answer may join several entries. A set, since both sides may be long.
        known = _paragraphs(transcript)
        lacking = [entry for entry in self.history if not _paragraphs([entry]) <= known]
        text = BETWEEN_MESSAGES.join([*(f"{entry.role}: {entry.text}" for entry in lacking), self.text])
        files = tuple(file for entry in lacking for file in entry.attachments)
        return ClientMessages((), (), text, files + self.attachments)


def text_of(content: object) -> str:
    """Of a tool's result, which may come in parts."""
    if isinstance(content, list):
        parts = (
            part.get("text") if isinstance(part, dict) else getattr(part, "text", None) for part in content
        )
        texts = list(parts)
    else:
        texts = [content or ""]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidInput("The result of a client's tool must be text.")
    return "\n".join(map(str, texts))


def _paragraphs(entries: Iterable[Entry]) -> set[tuple[str, ...]]:
    """Each paragraph, and each pair of neighbours."""
    parts = [part for entry in entries for part in entry.text.strip().split(BETWEEN_MESSAGES)]
    return {*zip(parts), *pairwise(parts)}


def _is_answer(message: dict[str, Any]) -> bool:
    return message.get("role") == "assistant" and bool(entries_from_messages([message], "assistant"))


def _merged(entries: Iterable[Entry]) -> list[Entry]:
    """Neighbours of one role as one entry, since a turn has one message and one answer."""
    runs = [list(run) for _, run in groupby(entries, lambda entry: entry.role)]
    return [
        Entry(
            role=run[0].role,
            text=BETWEEN_MESSAGES.join(entry.text for entry in run),
            attachments=tuple(file for entry in run for file in entry.attachments),
        )
        for run in runs
    ]
