"""Every error that Callboard raises, and the form in which one crosses between processes."""

from typing import Self

from callboard.messages.values import Value, well_formed


class CallboardError(Exception):
    """The base of Callboard's errors. The message says what went wrong and what to do."""


class TeamError(CallboardError):
    """A team, agent, tool or model is declared wrongly."""


class TurnFailed(CallboardError):
    """The turn ended without an answer. The conversation takes the next message."""


class LimitReached(TurnFailed):
    """The turn used up one of its `Limits`."""


class Blocked(TurnFailed):
    """A guardrail stopped the turn. A guardrail raises this to give its reason."""


class ConversationClosed(CallboardError):
    """The conversation is closed and takes no more input."""


class Busy(CallboardError):
    """Refused for now: the conversation is taking a turn, or a queue is full."""


class InvalidInput(CallboardError, ValueError):
    """A request is malformed or past a stated limit. Nothing was changed."""


class NotFound(CallboardError, LookupError):
    """There is no such conversation, turn or approval."""


class Conflict(CallboardError):
    """The request contradicts what has already happened, such as an earlier decision."""


class StoreError(CallboardError):
    """The journal cannot be opened, read or written."""


class ClusterError(CallboardError):
    """Ray cannot be started or joined, or the team's actors cannot be reached."""


class Problem(Value):
    """An error as data."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: CallboardError) -> Self:
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == __name__)
        return cls(kind=public.__name__, message=well_formed(str(error)))

    def error(self) -> CallboardError:
        return _KINDS.get(self.kind, CallboardError)(self.message)


_KINDS = {kind.__name__: kind for kind in (*CallboardError.__subclasses__(), *TurnFailed.__subclasses__())}
