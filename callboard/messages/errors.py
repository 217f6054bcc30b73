"""Every error that Callboard raises, and the form in which one crosses between processes."""

from typing import Literal, Self, get_args

from callboard.messages.usage import Usage
from callboard.messages.values import Value, well_formed

FailureCode = Literal[
    "unavailable",
    "rate_limit",
    "quota",
    "auth",
    "rejected",
    "refused",
    "overflow",
    "incomplete",
    "bad_answer",
    "limit",
    "tenant_quota",
    "blocked",
    "diverged",
    "error",
]


class CallboardError(Exception):
    """The base of Callboard's errors. The message says what went wrong and what to do."""


class TeamError(CallboardError):
    """A team, agent, tool or model is declared wrongly."""


class TurnFailed(CallboardError):
    """The turn ended without an answer. The conversation takes the next message."""

    code: FailureCode = "error"
    """The cause, for programs."""
    turn: str | None = None
    usage: Usage = Usage()
    """What was spent before the failure."""

    def __init__(self, *args: object, code: FailureCode | None = None) -> None:
        super().__init__(*args)
        self.code = code or self.code

    @property
    def retryable(self) -> bool:
        """Whether trying again may succeed with nothing changed. Tools that ran have still run."""
        return self.code in ("unavailable", "rate_limit", "bad_answer")


class LimitReached(TurnFailed):
    """The turn used up one of its `Limits`, its batch's budget, or its tenant's quota."""

    code = "limit"


BATCH_STOPPING_CODES = ("auth", "quota", "rate_limit")
"""The next item would fail in the same way."""


BATCH_SPENT = "reached its limit of max_cost"


def batch_spent(name: str, max_cost: float) -> LimitReached:
    return LimitReached(f"The batch {name!r} {BATCH_SPENT}={max_cost:g}. Run it with a higher one to go on.")


class Blocked(TurnFailed):
    """A guardrail stopped the turn. A guardrail raises this to give its reason."""

    code = "blocked"


NOTHING_TO_RETRY = (
    "The input of the turn that failed was blocked or refused, so there is nothing to go on from."
)


class Diverged(TurnFailed):
    """A workflow's code no longer makes a call that its open turn has recorded."""

    code = "diverged"


class WorkerFailed(CallboardError):
    """Raised in a workflow by an assignment that failed or was cancelled."""

    def __init__(
        self,
        message: str,
        *,
        worker: str = "",
        outcome: Literal["failed", "cancelled"] = "failed",
        code: FailureCode | None = None,
    ) -> None:
        super().__init__(message)
        self.worker, self.outcome, self.code = worker, outcome, code


class WorkerAsked(CallboardError):
    """Raised in a workflow by a supervised worker's question. The next `ctx.assign` to `session` answers."""

    def __init__(self, message: str, *, worker: str = "", question: str = "", session: str = "") -> None:
        super().__init__(message)
        self.worker, self.question, self.session = worker, question, session


class ToolFailed(CallboardError):
    """Raised in a workflow by a tool call that was denied, failed, or has an unknown outcome."""

    def __init__(self, message: str, *, tool: str = "", outcome: str = "error") -> None:
        super().__init__(message)
        self.tool, self.outcome = tool, outcome


class ConversationClosed(CallboardError):
    """The conversation is closed and takes no more input."""


class Busy(CallboardError):
    """Refused for now: the conversation is taking a turn, or a queue is full."""


class InvalidInput(CallboardError, ValueError):
    """A request is malformed or past a stated limit. Nothing was changed."""


class NotFound(CallboardError, LookupError):
    """There is no such conversation, turn, approval or pending call."""


class Forbidden(CallboardError):
    """The caller is known, but may not do this."""


class Conflict(CallboardError):
    """The request contradicts what has already happened, such as an earlier decision."""


class StoreError(CallboardError):
    """The journal cannot be opened, read or written."""


class ClusterError(CallboardError):
    """Ray cannot be started or joined, or the team's actors cannot be reached."""


def described(bug: BaseException) -> str:
    return f"a bug in Callboard ({bug!r:.200}). The log has its traceback."


class Problem(Value):
    """An error as data."""

    kind: str
    message: str
    code: FailureCode | None = None
    """That of a `TurnFailed`. Failures that were stored in format 1 have none."""

    @classmethod
    def of(cls, error: CallboardError) -> Self:
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == __name__)
        # A user's subclass may have a `code` of its own meaning.
        code = error.code if isinstance(error, TurnFailed) and error.code in get_args(FailureCode) else None
        return cls(kind=public.__name__, message=well_formed(str(error)), code=code)

    def error(self, turn: str | None = None, usage: Usage | None = None) -> CallboardError:
        error = _KINDS.get(self.kind, CallboardError)(self.message)
        if isinstance(error, TurnFailed):
            error.code, error.turn, error.usage = self.code or error.code, turn, usage or Usage()
        return error


_KINDS = {kind.__name__: kind for kind in (*CallboardError.__subclasses__(), *TurnFailed.__subclasses__())}
