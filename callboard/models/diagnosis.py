"""A call's last failure as an error for the user: what happened, what to do, and a code."""

import re

from callboard.messages.errors import FailureCode
from callboard.messages.usage import Usage
from callboard.messages.values import well_formed
from callboard.models import wordings
from callboard.models.failures import AttemptFailed, Kind
from callboard.models.transport.address import Address
from callboard.models.view import (
    AttachmentRefused,
    ContextOverflow,
    Declined,
    EmptyAnswer,
    InputRefused,
    ModelError,
)
from callboard.team.model import ANSWER_LIMITS, Model

_LONGEST_DETAIL = 600
_TYPES: dict[Kind, type[ModelError]] = {
    Kind.OVERFLOW: ContextOverflow,
    Kind.FILTERED: InputRefused,
    Kind.BAD_ATTACHMENT: AttachmentRefused,
    Kind.DECLINED: Declined,
    Kind.EMPTY: EmptyAnswer,
}
_MAY_LIE_IN_VIEW = frozenset({*_TYPES, Kind.REJECTED, Kind.MALFORMED_CALL})


def detail_of(failure: AttemptFailed, address: Address) -> str:
    """One line, fit for logs and messages."""
    detail = " ".join(well_formed(address.without_secrets(failure.detail[:20_000])).split())
    detail = detail[:_LONGEST_DETAIL].rstrip(".")
    return f"HTTP {failure.status}: {detail}" if failure.status else detail


def explain(failure: AttemptFailed, model: Model, address: Address, usage: Usage) -> ModelError:
    code, what, advice = _diagnosis(failure, model, address)
    message = f"Model {model.name!r} at {address.site.url} {what} ({detail_of(failure, address)}). {advice}"
    error = _TYPES.get(failure.kind, ModelError)(message.rstrip(), code=code)
    error.usage, error.may_lie_in_view = usage, _may_lie_in_view(failure, model, usage)
    error.is_unexplained = error.may_lie_in_view and _is_unexplained(failure, model)
    # An answer that is longer than its prompt has run away, and would with more room too.
    error.may_lack_room = failure.kind is Kind.CUT_OFF and usage.input_tokens > usage.output_tokens
    error.model = model.name
    return error


def _is_unexplained(failure: AttemptFailed, model: Model) -> bool:
    if failure.kind not in (Kind.REJECTED, Kind.OVERLOADED, Kind.BAD_KEY):
        return False
    if wordings.NOT_THE_VIEW.search(failure.wording) or wordings.BAD_KEY.search(failure.wording):
        return False
    # An error about the length may name the limit on the answer, which counts towards it.
    if failure.param and not failure.param.startswith(
        ("input", "messages", "prompt", "content", *ANSWER_LIMITS)
    ):
        return False
    # Short names, such as "text" and "user", are ordinary words too.
    names = [name for name in model.settings if name not in ANSWER_LIMITS and ("_" in name or len(name) > 8)]
    return not any(re.search(rf"\b{re.escape(name)}\b", failure.wording) for name in names)


def _may_lie_in_view(failure: AttemptFailed, model: Model, usage: Usage) -> bool:
    match failure.kind:
        case Kind.OVERLOADED:
            # Local servers answer 500 when their chat template cannot render a history, and some gateways
            # put every error into the stream, without a status.
            is_unexplained = failure.status in (500, None) and "overloaded" not in failure.wording.lower()
            return is_unexplained and failure.should_retry
        case Kind.BAD_KEY:
            return failure.status == 403  # A firewall's answer to text that looks like an attack.
        case Kind.CUT_OFF:
            # An answer that stopped short of its limit has filled the window, as the next would.
            limit = next(filter(None, map(model.settings.get, ANSWER_LIMITS)), None)
            return not isinstance(limit, int) or (
                0 < usage.output_tokens < limit and not usage.estimated_calls
            )
        case _:
            return failure.kind in _MAY_LIE_IN_VIEW


def _diagnosis(failure: AttemptFailed, model: Model, address: Address) -> tuple[FailureCode, str, str]:
    url_setting = "Model(base_url=...)" if model.base_url else address.site.sdk.url_variable
    later = "Try later, or give the model a fallback."
    match failure.kind:
        case Kind.UNREACHABLE | Kind.NO_ANSWER:
            advice = f"Check that the server is running and that {url_setting} is right."
            return "unavailable", "cannot be reached", advice
        case Kind.NO_TOKEN:
            return "auth", "got no token from its token_provider", ""
        case Kind.BAD_KEY if model.token_provider:
            return "auth", "refused the token", "Check the token_provider's scope, and what it may access."
        case Kind.BAD_KEY if not address.key_variable:
            return "auth", "refused the API key", "Check the key in Model(headers=...)."
        case Kind.BAD_KEY if address.key is None:
            return "auth", "needs an API key", f"Set {address.key_variable}."
        case Kind.BAD_KEY:
            advice = f"Check the key in {address.key_variable}, and what it may access."
            return "auth", "refused the API key", advice
        case Kind.UNKNOWN_MODEL:
            advice = "Check the model's name, and that your key may use it."
            return "rejected", "is unknown to that server", advice
        case Kind.NO_SUCH_API:
            other_api = " If it has only Chat Completions, use Model(api='chat')." * (model.api != "chat")
            advice = f"Check {url_setting}, which usually ends in /v1.{other_api}"
            return "rejected", "did not answer as that API", advice
        case Kind.QUOTA:
            return "quota", "is out of quota", "Check the account's billing, or give the model a fallback."
        case Kind.OVERFLOW:
            advice = "Shorten it or use a larger model."
            return "overflow", "cannot fit the conversation into its context window", advice
        case Kind.RATE_LIMITED | Kind.OVERLOADED if failure.retry_after:
            code: FailureCode = "rate_limit" if failure.kind is Kind.RATE_LIMITED else "unavailable"
            return code, f"asks for a pause of {failure.retry_after:g} s", later
        case Kind.RATE_LIMITED:
            return "rate_limit", "is at its rate limit", later
        case Kind.HUNG_UP | Kind.BROKEN | Kind.OVERLOADED if failure.should_retry:
            return "unavailable", "kept failing", later
        case Kind.TURN_FAILED if failure.wording.startswith("blocked"):
            return "blocked", "blocked the turn", ""
        case Kind.HUNG_UP | Kind.BROKEN | Kind.OVERLOADED | Kind.TURN_FAILED:
            return "error", "failed, and must not be asked again", "It may have acted on the request."
        case Kind.EMPTY | Kind.MALFORMED_CALL:
            return "bad_answer", "gave no usable answer", ""
        case Kind.CUT_OFF:
            return "incomplete", "gave no usable answer", ""
        case Kind.DECLINED:
            return "refused", "gave no usable answer", ""
        case Kind.FILTERED | Kind.BAD_ATTACHMENT:
            return "refused", "refused the content", ""
        case Kind.REJECTED if "tools with reasoning_effort" in failure.detail:
            advice = "Use Model(api='responses'), or the setting reasoning_effort='none'."
            return "rejected", "rejected the request", advice
        case Kind.REJECTED | Kind.HISTORY_IGNORED:
            return "rejected", "rejected the request", ""
