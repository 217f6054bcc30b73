"""Calling what the user wrote: sync or async, and never on the event loop if it could block."""

import asyncio
import contextvars
import inspect
import logging
import threading
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar, cast

from callboard.actors.credentials import mask_traceback, masked
from callboard.messages import json_strings
from callboard.messages.errors import Blocked, CallboardError, TurnFailed
from callboard.messages.values import well_formed
from callboard.team.context import Action, Context, Guardrail, Hook
from callboard.team.signatures import name_of, underlying

T = TypeVar("T")
log = logging.getLogger("callboard")
log.addFilter(mask_traceback)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Whatever the function raises comes out as an `Exception`, unless it is this task that was cancelled."""
    try:
        if inspect.iscoroutinefunction(underlying(function)):
            return await function(*args, **kwargs)
        result = await _in_thread(partial(function, *args, **kwargs))
        return await result if inspect.isawaitable(result) else result
    except (Exception, GeneratorExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        if (
            isinstance(error, asyncio.CancelledError)
            and (task := asyncio.current_task())
            and task.cancelling()
        ):
            raise
        raise RuntimeError(repr(error)) from error


def _in_thread(work: Callable[[], T]) -> Awaitable[T]:
    # Not a pool: calls that hang would fill it and block the rest, and it would wait for them at exit.
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            # A future cannot carry StopIteration, and SystemExit would end the event loop.
            usual = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if usual else RuntimeError(repr(error)))

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return asyncio.wrap_future(future)


@types.coroutine
def timing_steps(work: Coroutine[Any, Any, T], report: Callable[[float], None]) -> Generator[Any, Any, T]:
    """Awaits `work`, and reports how many seconds each of its steps kept the event loop."""
    resume: Callable[[], Any] = partial(work.send, None)
    while True:
        began = time.monotonic()
        try:
            awaited = resume()
        except StopIteration as end:
            return cast("T", end.value)
        finally:
            report(time.monotonic() - began)
        try:
            resume = partial(work.send, (yield awaited))
        except BaseException as error:
            resume = partial(work.throw, error)


def describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    return well_formed(masked(text[:10_000])[:2000])  # Cut last, since half a credential is not recognised.


async def consult(what: str, function: Callable[..., Any], ctx: Context) -> Any:
    """Call instructions or a condition. If it raises, the turn fails and says which one did."""
    try:
        return await call(function, ctx)
    except Exception as error:
        log.exception("The %s %r of agent %r raised", what, name_of(function), ctx.agent)
        raise TurnFailed(
            f"The {what} {name_of(function)!r} of agent {ctx.agent!r} raised {describe(error)}"
        ) from None


class GuardrailFailed(TurnFailed):
    """It has judged nothing. Its exception may quote what it was given, so only the log has that."""

    code = "unavailable"


async def guard(guardrails: Sequence[Guardrail], ctx: Context, value: T) -> T:
    """The value as the guardrails leave it. Raises `Blocked`, or `GuardrailFailed` if one breaks."""
    for guardrail in guardrails:
        named = f"The guardrail {name_of(guardrail)!r} of agent {ctx.agent!r}"
        try:
            verdict = await call(guardrail, ctx, value)
        except Blocked as reason:
            raise Blocked(f"{named} blocked this: {reason}") from None
        except Exception:
            log.exception("The guardrail %r of agent %r raised", name_of(guardrail), ctx.agent)
            raise GuardrailFailed(
                f"{named} raised, so nothing passed it. The log has the traceback."
            ) from None
        if verdict is False:
            raise Blocked(f"{named} blocked this.")
        if isinstance(verdict, type(value)):
            value = verdict
        elif verdict is not None and verdict is not True:
            wanted = f"None or {type(value).__name__}"
            raise GuardrailFailed(
                f"{named} returned {type(verdict).__name__}, not {wanted}, so nothing passed it."
            )
    return value


async def guard_text(guardrails: Sequence[Guardrail], ctx: Context, text: str, *, has_json: bool) -> str:
    """Like `guard`. With `has_json`, the text is also judged so that no word hides behind an escape."""
    first = well_formed(await guard(guardrails, ctx, text))
    if not (has_json and guardrails and "\\" in text) or (shown := await _spelled_out(text)) == text:
        return first
    second = await guard(guardrails, ctx, shown)
    if second == shown or second == await _spelled_out(first):
        return first
    second = well_formed(await _in_thread(partial(json_strings.without_added_spaces, second)))
    # Each form may have shown something that the other hides.
    return second if first == text else well_formed(await guard(guardrails, ctx, second))


async def _spelled_out(text: str) -> str:
    return well_formed(await _in_thread(partial(json_strings.spelled_out, text)))


async def around(
    hooks: Sequence[Hook], ctx: Context, action: Action, work: Callable[[], Awaitable[Any]]
) -> Any:
    for hook in reversed(hooks):
        work = partial(call, hook, ctx, action, work)
    return await work()


async def observed(
    hooks: Sequence[Hook], ctx: Context, action: Action, work: Callable[[], Awaitable[T]]
) -> T:
    """Like `around`, for work that hooks may watch or stop but not replace."""
    outcome: list[T] = []
    failure: list[Exception] = []

    async def once() -> T:
        # A hook that tries again gets the same outcome, since a permit is for one call.
        if not outcome and not failure:
            try:
                outcome.append(await work())
            except Exception as error:
                failure.append(error)
        if failure:
            raise failure[0]
        return outcome[0]

    try:
        await around(hooks, ctx, action, once)
    except CallboardError:
        raise
    except Exception as error:
        log.exception("A hook of agent %r raised", ctx.agent)
        raise TurnFailed(f"A hook of agent {ctx.agent!r} raised {describe(error)}") from None
    if failure:
        raise failure[0]
    if not outcome:
        raise TurnFailed(f"A hook of agent {ctx.agent!r} returned without a result from `await proceed()`.")
    return outcome[0]
