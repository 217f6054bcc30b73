"""Why one attempt failed, sorted by what can be done about it."""

import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

from callboard.messages.values import well_formed
from callboard.models.transport.address import Address
from callboard.models.view import ContextOverflow, Declined, InputRefused, ModelError
from callboard.team.model import Model


class Kind(Enum):
    UNREACHABLE = auto()
    NO_ANSWER = auto()
    """Connecting timed out."""
    HUNG_UP = auto()
    """The connection was lost before any answer."""
    BROKEN = auto()
    """The connection was lost, or the stream stopped, stalled or made no sense."""
    OVERLOADED = auto()
    EMPTY = auto()
    QUOTA = auto()
    BAD_KEY = auto()
    UNKNOWN_MODEL = auto()
    NO_SUCH_API = auto()
    OVERFLOW = auto()
    REJECTED = auto()
    """The server finds fault with the request."""
    UNFINISHED = auto()
    """The model was cut off or declined, and would be again."""
    HISTORY_IGNORED = auto()


_DOWN = frozenset({Kind.UNREACHABLE, Kind.NO_ANSWER, Kind.HUNG_UP, Kind.BROKEN, Kind.OVERLOADED})
TRANSIENT = _DOWN | {Kind.EMPTY}
OUTAGES = _DOWN | {Kind.QUOTA}

_LONGEST_DETAIL = 600
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|exceeds the (available )?context|maximum context length"
    r"|prompt is too long|exceeds the maximum number of tokens|longer than the maximum model length",
    re.IGNORECASE,
)
_QUOTA = re.compile(r"insufficient_quota|billing_hard_limit|credit balance is too low", re.IGNORECASE)
_BAD_KEY = re.compile(r"invalid_api_key|api key not valid|valid api key", re.IGNORECASE)
_UNKNOWN_MODEL = re.compile(
    r"model_not_found|DeploymentNotFound|invalid.model|unknown model|model not exist|not_found_error model:"
    r"|\bmodels?\b[ /]\S+ (is )?(not found|does not exist)",
    re.IGNORECASE,
)
_MISSING_STATE = re.compile(r"\b(item|conversation|response|container|file)\b.*(not found|expired)", re.I)
_ABOUT_CONTENT = re.compile(
    r"content_filter|invalid_prompt|content.(management.)?policy|image|file_(id|url|data)|(invalid|unsupported)_file"
    r"|\bfiles?\b|while downloading",
    re.IGNORECASE,
)
_SETTINGS = re.compile(r"(tools|tool_choice|text|response_format)\b")
DECLINED = "the model refused"
_LASTING = re.compile(r"invalid|image_|_image|content_filter|policy|not_found|unsupported", re.IGNORECASE)


class AttemptFailed(Exception):
    """Never leaves this package: `explain` turns the last one into a `ModelError`."""

    def __init__(
        self,
        kind: Kind,
        detail: str,
        *,
        code: str = "",
        param: str = "",
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(kind.name)
        self.kind = kind
        self.detail = detail
        """Often the server's own words, so it may repeat a secret."""
        self.param = param
        self.status = status
        self.retry_after = retry_after
        self.complaint = f"{code} {param!r} {detail[:2000]}"
        """All that the server said, for matching."""


def reported(body: Any, status: int | None = None, headers: Mapping[str, str] | None = None) -> AttemptFailed:
    """An error from a server: with a status, or without one from inside a stream."""
    error = body[0] if isinstance(body, list) and body else body
    if isinstance(error, dict) and error.get("error"):
        error = error["error"]
    if not isinstance(error, dict):
        error = {"message": error}
    detail = str(error.get("message") or error.get("detail") or error.get("code") or "no reason given")
    code = " ".join(str(error[name]) for name in ("code", "type") if error.get(name))
    if status is None and isinstance(error.get("code"), int) and 400 <= error["code"] < 600:
        status = error["code"]
    return AttemptFailed(
        _kind(status, code, detail[:2000]),
        detail,
        code=code,
        param=str(error.get("param") or ""),
        status=status,
        retry_after=_retry_after(headers or {}),
    )


def _kind(status: int | None, code: str, detail: str) -> Kind:
    said = f"{code} {detail}"
    if _OVERFLOW.search(said):
        return Kind.OVERFLOW
    if status == 402 or _QUOTA.search(said):
        return Kind.QUOTA
    if status == 401 or _BAD_KEY.search(said):
        return Kind.BAD_KEY
    if _UNKNOWN_MODEL.search(said):
        return Kind.UNKNOWN_MODEL
    if status == 403:
        return Kind.BAD_KEY
    if "conversation_locked" in code or "rate_limit" in code:
        return Kind.OVERLOADED
    if status is None:
        return Kind.REJECTED if _LASTING.search(code) else Kind.OVERLOADED
    if status < 400 or status in (405, 501) or (status == 404 and not _MISSING_STATE.search(detail[:2000])):
        return Kind.NO_SUCH_API
    return Kind.OVERLOADED if status in (408, 409, 429) or status >= 500 else Kind.REJECTED


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value := headers.get(name, "")):
            return float(value) * unit
    try:
        return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def detail_of(failure: AttemptFailed, address: Address) -> str:
    """One line, fit for logs and messages."""
    detail = " ".join(well_formed(address.without_secrets(failure.detail[:20_000])).split())
    detail = detail[:_LONGEST_DETAIL].rstrip(".")
    return f"HTTP {failure.status}: {detail}" if failure.status else detail


def explain(failure: AttemptFailed, model: Model, address: Address) -> ModelError:
    """One message that says what happened and what to do."""
    detail = detail_of(failure, address)
    what, advice = _diagnosis(failure, model, address)
    return _error_type(failure)(
        f"Model {model.name!r} at {address.site.url} {what} ({detail}). {advice}".rstrip()
    )


def _error_type(failure: AttemptFailed) -> type[ModelError]:
    if failure.kind is Kind.REJECTED and _ABOUT_CONTENT.search(failure.complaint):
        about_settings = _SETTINGS.match(failure.param) or "invalid schema" in failure.complaint.lower()
        return ModelError if about_settings else InputRefused
    if failure.kind is Kind.UNFINISHED and failure.detail.startswith(DECLINED):
        return Declined
    return ContextOverflow if failure.kind is Kind.OVERFLOW else ModelError


def _diagnosis(failure: AttemptFailed, model: Model, address: Address) -> tuple[str, str]:
    url_setting = "Model(base_url=...)" if model.base_url else "OPENAI_BASE_URL"
    match failure.kind:
        case Kind.UNREACHABLE | Kind.NO_ANSWER:
            return "cannot be reached", f"Check that the server is running and that {url_setting} is right."
        case Kind.BAD_KEY if address.key is None:
            return "needs an API key", f"Set {address.key_variable}."
        case Kind.BAD_KEY:
            return "refused the API key", f"Check the key in {address.key_variable}, and what it may access."
        case Kind.UNKNOWN_MODEL:
            return "is unknown to that server", "Check the model's name, and that your key may use it."
        case Kind.NO_SUCH_API:
            other_api = " If it has only Chat Completions, use Model(api='chat')." * (model.api != "chat")
            return "did not answer as that API", f"Check {url_setting}, which usually ends in /v1.{other_api}"
        case Kind.QUOTA:
            return "is out of quota", "Check the account's billing, or give the model a fallback."
        case Kind.OVERFLOW:
            return "cannot fit the conversation into its context window", "Shorten it or use a larger model."
        case Kind.OVERLOADED if failure.retry_after:
            return f"asks for a pause of {failure.retry_after:g} s", "Try later, or give it a fallback."
        case Kind.HUNG_UP | Kind.BROKEN | Kind.OVERLOADED:
            return "kept failing", "Try later, or give the model a fallback."
        case Kind.EMPTY | Kind.UNFINISHED:
            return "gave no usable answer", ""
        case Kind.REJECTED if "tools with reasoning_effort" in failure.detail:
            return (
                "rejected the request",
                "Use Model(api='responses'), or the setting reasoning_effort='none'.",
            )
        case Kind.REJECTED | Kind.HISTORY_IGNORED:
            return "rejected the request", ""
