"""When a failed request is worth sending again, and after how long."""

import random

from callboard.models.failures import AttemptFailed, Kind
from callboard.team.model import Model, Retries

# Each timeout takes seconds, and an address that has never answered is more likely wrong than busy.
_ATTEMPTS_AT_A_SILENT_ADDRESS = 2


def slows_everyone(failure: AttemptFailed, model: Model) -> bool:
    """Whether it is a rate limit to sit out, which all callers of the model then do together."""
    is_worth_waiting = failure.should_retry and (failure.retry_after or 0) <= model.retries.longest_wait
    return failure.kind is Kind.RATE_LIMITED and is_worth_waiting and model.fallback is None


def wait_after(
    failure: AttemptFailed, failures: int, retries: Retries, *, has_answered: bool
) -> float | None:
    """Seconds until the next attempt, or None to give up. `failures` counts this one."""
    if not failure.should_retry or failures >= retries.attempts:
        return None
    if failure.kind is Kind.NO_ANSWER and not has_answered and failures >= _ATTEMPTS_AT_A_SILENT_ADDRESS:
        return None
    asked = failure.retry_after or 0.0
    if asked > retries.longest_wait:
        return None
    backoff = retries.first_wait * 2.0 ** min(failures - 1, 32)
    # The jitter comes on top of the server's wish, so that calls refused together do not return together.
    return min(asked + min(backoff, retries.longest_wait) * random.uniform(0.5, 1.0), retries.longest_wait)
