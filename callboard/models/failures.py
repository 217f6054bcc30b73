"""Why one attempt failed, sorted by what can be done about it."""

import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any, Self

from callboard.models import wordings
from callboard.models.transport.encoding import Json, load


class Kind(Enum):
    UNREACHABLE = auto()
    NO_ANSWER = auto()
    """Connecting timed out."""
    HUNG_UP = auto()
    """The connection was lost before any answer."""
    BROKEN = auto()
    """The connection was lost, or the stream stopped, stalled or made no sense."""
    OVERLOADED = auto()
    RATE_LIMITED = auto()
    EMPTY = auto()
    MALFORMED_CALL = auto()
    """The server could not make sense of what its model wrote."""
    QUOTA = auto()
    BAD_KEY = auto()
    NO_TOKEN = auto()
    UNKNOWN_MODEL = auto()
    NO_SUCH_API = auto()
    OVERFLOW = auto()
    FILTERED = auto()
    """A content filter objects to the request."""
    BAD_ATTACHMENT = auto()
    REJECTED = auto()
    """The server finds some other fault with the request."""
    CUT_OFF = auto()
    DECLINED = auto()
    """The model refused to answer, or a content filter stopped it."""
    HISTORY_IGNORED = auto()
    TURN_FAILED = auto()
    """The model is a served team. Its tools may have run, so nothing is sent again."""


_DOWN = frozenset(
    {Kind.UNREACHABLE, Kind.NO_ANSWER, Kind.HUNG_UP, Kind.BROKEN, Kind.OVERLOADED, Kind.RATE_LIMITED}
)
TRANSIENT = _DOWN | {Kind.EMPTY, Kind.MALFORMED_CALL}
OUTAGES = _DOWN | {Kind.QUOTA}

_MATCHED_CHARACTERS = 2_000
_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_WHOLE = re.compile(r"stop(_sequence)?|(tool|function)_(calls?|use)|eos(_token)?|end(_turn)?|completed?")
_TOO_LONG = re.compile(r"(model_)?length|max_(output_)?tokens")
_CENSORED = re.compile(r"content_filter|sensitive|safety|recitation|prohibited|blocklist|guardrail|refusal")


class AttemptFailed(Exception):
    """Never leaves this package: `diagnosis.explain` turns the last one into a `ModelError`."""

    def __init__(
        self, kind: Kind, detail: str, *, code: str = "", param: str = "", status: int | None = None
    ) -> None:
        super().__init__(kind.name)
        self.kind = kind
        self.detail = detail
        """Often the server's own words, so it may repeat a secret."""
        self.status = status
        self.param = param
        self.wording = f"{code} {param!r} {detail[:_MATCHED_CHARACTERS]}"
        """All that the server said, for matching."""
        self.retry_after = _wait_in(self.wording)
        self.should_retry = kind in TRANSIENT
        self.is_cached = False
        """A gateway answered from its record of the `Idempotency-Key`."""

    def heed(self, headers: Mapping[str, str]) -> Self:
        """Take what the response's headers say about trying again."""
        self.retry_after = _retry_after(headers) or self.retry_after
        if self.kind is not Kind.TURN_FAILED:
            header = headers.get("x-should-retry", "")
            self.should_retry = {"true": True, "false": False}.get(header, self.should_retry)
        self.is_cached = headers.get("idempotent-replayed") == "true"
        return self


def json_or_text(text: str) -> Any:
    """What a server sends in place of an answer may be a proxy's page."""
    try:
        return load(text)
    except (ValueError, RecursionError):
        return text


def reported(body: Any, status: int | None = None) -> AttemptFailed:
    """An error from a server: with a status, or without one from inside a stream."""
    error = _error_in(body)
    errors = [error]
    if isinstance(metadata := error.get("metadata"), dict) and (raw := metadata.get("raw")):
        errors.append(_error_in(json_or_text(raw) if isinstance(raw, str) else raw))  # A router's provider.
    said = (one.get("message") or one.get("detail") or one.get("code") or "no reason given" for one in errors)
    detail = ": ".join(map(str, said))
    code = " ".join(str(one[name]) for one in errors for name in ("code", "type", "status") if one.get(name))
    if status is None and isinstance(error.get("code"), int) and 400 <= error["code"] < 600:
        status = error["code"]
    param = str(errors[-1].get("param") or "")
    kind = _kind(status, code, param, detail[:_MATCHED_CHARACTERS])
    return AttemptFailed(kind, detail, code=code, param=param, status=status)


def _error_in(body: Any) -> Json:
    error = body[0] if isinstance(body, list) and body else body
    if isinstance(error, dict) and error.get("error"):
        error = error["error"]
    return error if isinstance(error, dict) else {"message": error}


def _kind(status: int | None, code: str, param: str, detail: str) -> Kind:
    # First, since a served team's message may quote the error of its own model.
    if wordings.TURN_FAILED.match(code):
        return Kind.TURN_FAILED
    said = f"{code} {detail}"
    if status == 402 or wordings.QUOTA.search(said):
        return Kind.QUOTA
    if status == 429 or wordings.RATE_LIMIT.search(said):
        return Kind.OVERFLOW if wordings.LARGER_THAN_RATE.search(said) else Kind.RATE_LIMITED
    if status == 401 or wordings.BAD_KEY.search(said):
        return Kind.BAD_KEY
    if wordings.MALFORMED_CALL.search(said):
        return Kind.MALFORMED_CALL
    # An error about a schema quotes its names, which may be anything.
    if re.match(r"(tools|tool_choice|text|response_format)\b", param) or "invalid schema" in detail.lower():
        return Kind.REJECTED
    if wordings.FILTERED.search(said):
        return Kind.FILTERED
    if wordings.BAD_ATTACHMENT.search(f"{said} {param}"):
        return Kind.BAD_ATTACHMENT
    if status == 413 or wordings.OVERFLOW.search(said):
        return Kind.OVERFLOW
    if wordings.UNKNOWN_MODEL.search(said):
        return Kind.UNKNOWN_MODEL
    if status == 403:
        return Kind.BAD_KEY
    if "conversation_locked" in code:
        return Kind.OVERLOADED
    if status is None:
        return Kind.REJECTED if wordings.LASTING.search(code) else Kind.OVERLOADED
    if status < 400 or status in (405, 501) or (status == 404 and not wordings.MISSING_STATE.search(detail)):
        return Kind.NO_SUCH_API
    return Kind.OVERLOADED if status in (408, 409) or status >= 500 else Kind.REJECTED


def check_finish_reason(reason: str | None) -> None:
    """Only a reason that is known to mean a whole response passes."""
    if reason is None:
        raise AttemptFailed(Kind.BROKEN, "the stream stopped before the response was finished")
    reason = reason.lower()
    if _WHOLE.fullmatch(reason):
        return
    if _TOO_LONG.fullmatch(reason) or _CENSORED.search(reason) or wordings.OVERFLOW.search(reason):
        raise cut_off(reason)
    is_malformed = "malformed" in reason or reason == "schema_enforcement_failed"
    raise AttemptFailed(
        Kind.MALFORMED_CALL if is_malformed else Kind.BROKEN, f"the response failed: {reason}"
    )


def cut_off(reason: str) -> AttemptFailed:
    detail = f"the response is incomplete: {reason}"
    if _TOO_LONG.fullmatch(reason):
        return AttemptFailed(Kind.CUT_OFF, f"{detail}; raise the limit in the model's settings")
    if wordings.OVERFLOW.search(reason):
        return AttemptFailed(Kind.OVERFLOW, detail)
    return AttemptFailed(Kind.DECLINED if _CENSORED.search(reason) else Kind.CUT_OFF, detail)


def declined(refusal: str) -> AttemptFailed:
    return AttemptFailed(Kind.DECLINED, f"the model refused: {refusal}")


def _wait_in(message: str) -> float | None:
    """Inside a stream, a rate limit has no headers, and names its wait in words: "try again in 1m2.5s"."""
    if not (found := wordings.WAIT.search(message)):
        return None
    amounts = re.findall(r"([0-9.]+) ?(ms|[hms])", found[1].lower())
    return sum(float(amount) * _SECONDS[unit] for amount, unit in amounts)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value := headers.get(name, "")):
            return float(value) * unit
    try:
        return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
