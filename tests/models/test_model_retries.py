"""Retries, fallback, the limiter and cancellation."""

import asyncio
import logging
import re
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from model_kit import QUICK, Session, every_api, in_order, sse

from callboard.messages.errors import Busy
from callboard.models.client import ModelClient
from callboard.models.view import ContextOverflow, ModelError
from callboard.team.model import Retries
from callboard.testing import Answer, faults

PASSING = {
    "rate limit": faults.rate_limit(),
    "server error": faults.server_error(503),
    "dropped": faults.drop(after=2),
    "truncated": faults.truncate(after=2),
    "flat error": faults.error_event(),
    "nested error": faults.error_event(nested=True),
    "failed": faults.failed("Part of it"),
    "empty": faults.empty(),
    "blank": Answer(" \n"),
}
LASTING = {
    "out of quota": faults.quota(),
    "incomplete": faults.incomplete(),
    "content_filter|refused: no reason": faults.incomplete(reason="content_filter"),
    "refused: Not that": faults.refusal("Not that."),
    "content management policy": faults.content_filter(),
    "Bad prompt": faults.failed(code="invalid_prompt", message="Bad prompt."),
    "pause of 3600 s": faults.rate_limit(retry_after=3600),
}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@every_api
@pytest.mark.parametrize("fault", PASSING.values(), ids=PASSING)
async def test_a_passing_fault_is_retried_and_its_text_withdrawn(emulate, talk, api, fault):
    session = talk(emulate(in_order(fault, "The whole answer.")), api=api)
    completion = await session.say()
    assert (session.screen.shown, completion.usage.model_calls) == ("The whole answer.", 1)


@every_api
@pytest.mark.parametrize(("words", "fault"), LASTING.items(), ids=LASTING)
async def test_a_lasting_fault_is_not_retried(emulate, talk, api, words, fault):
    server = emulate(lambda request: fault)
    session = talk(server, api=api)
    with pytest.raises(ModelError, match=words):
        await session.say()
    assert (len(server.requests), session.screen.shown) == (1, "")


@every_api
async def test_retries_are_bounded_and_every_attempt_is_counted(emulate, talk, api):
    server = emulate(lambda request: Answer(usage={"input_tokens": 10}))
    with pytest.raises(ModelError, match="empty") as caught:
        await talk(server, api=api).say()
    assert (len(server.requests), caught.value.usage.input_tokens) == (4, 40)


async def test_waits_grow_and_respect_retry_after(emulate, talk, caplog):
    caplog.set_level(logging.INFO, "callboard.models")
    error = faults.server_error()
    server = emulate(in_order(error, error, error, faults.rate_limit(retry_after=30)))
    calling = asyncio.create_task(talk(server, retries=Retries(attempts=5, first_wait=0.02)).say())
    await until(lambda: caplog.text.count("Trying again") == 4)
    calling.cancel()
    waits = [float(wait) for wait in re.findall(r"again in (\S+) s", caplog.text)]
    assert 0.01 <= waits[0] <= 0.02 <= waits[1] <= 0.04 <= waits[2] <= 0.08
    assert 30 < waits[3] < 31


@every_api
@pytest.mark.parametrize("vendor", ["openai", "llama.cpp"])
async def test_overflow_has_an_error_of_its_own(emulate, talk, api, vendor):
    server = emulate(context_window=50, vendor=vendor)
    with pytest.raises(ContextOverflow):
        await talk(server, api=api).say("word " * 200)
    assert len(server.requests) == 1


@every_api
async def test_a_silent_stream_is_given_up(emulate, talk, api):
    session = talk(
        emulate(lambda request: faults.hang(after=1)), api=api, timeout=0.2, retries=Retries(attempts=1)
    )
    with pytest.raises(ModelError, match=r"silent for 0\.2 s"):
        await session.say()


@pytest.mark.slow
async def test_a_stream_that_trickles_for_longer_than_the_timeout_is_read_whole(emulate, talk):
    text = "word " * 40
    server = emulate(lambda request: Answer(text, chunk_delay=0.06))
    session = talk(server, timeout=1, retries=Retries(attempts=1))
    assert (await session.say()).output.text == text


@every_api
async def test_cancelling_closes_the_stream(emulate, talk, api):
    server = emulate(lambda request: faults.hang(after=1))
    session = talk(server, api=api)
    calling = asyncio.create_task(session.say())
    await until(lambda: session.screen.shown)
    calling.cancel()
    await until(lambda: server.requests[0].aborted)
    assert len(server.requests) == 1


async def test_a_connection_that_the_server_had_closed_costs_no_retry(talk, serve):
    used = []

    async def one_answer_per_connection(request):
        if request.transport in used:
            request.transport.abort()
        used.append(request.transport)
        answer = {"choices": [{"delta": {"content": "Fine."}, "finish_reason": "stop"}]}
        return web.Response(body=sse(answer) + b"data: [DONE]\n\n", content_type="text/event-stream")

    session = talk(await serve(one_answer_per_connection), api="chat", retries=Retries(attempts=1))
    await session.say()
    await session.say()
    assert used[0] is used[1] is not used[2]


async def test_the_fallback_takes_over_while_a_model_is_down(emulate, talk):
    main = emulate(lambda request: faults.drop())
    spare = emulate(lambda request: "From the spare.")
    session = talk(main, "main", fallback=spare.model("spare", state="chain"))
    completion = await session.say()
    assert (completion.model, completion.usage.model_calls, len(main.requests)) == ("spare", 1, 4)

    await session.say()
    assert len(main.requests) == 5
    assert len(spare.requests[-1].body["input"]) == 1

    main.play = lambda request: "Back."
    assert (await session.say()).model == "main"
    assert main.requests[-1].texts("assistant") == ["From the spare."] * 2


async def test_a_fallback_does_not_inherit_a_doubtful_conversation(emulate, talk):
    server = emulate(in_order("1", faults.drop(keep=True), "2"))
    spare = server.model("spare", state="conversation")
    session = talk(server, state="conversation", retries=Retries(attempts=1), fallback=spare)
    await session.say("One")
    await session.say("Two")
    assert server.requests[-1].texts() == ["One", "1", "Two"]


async def test_a_fallback_does_not_hide_a_wrong_name(emulate, talk):
    spare = emulate()
    with pytest.raises(ModelError, match="unknown"):
        await talk(emulate(models=["big"]), "bgi", fallback=spare.model()).say()
    assert not spare.requests


async def test_when_the_fallback_fails_too_both_reasons_are_given(emulate, talk):
    spare = emulate(lambda request: faults.context_overflow())
    with pytest.raises(ContextOverflow, match=r"'main'.*quota.*'spare'.*context window"):
        await talk(emulate(lambda request: faults.quota()), "main", fallback=spare.model("spare")).say()


async def test_each_attempt_at_a_limited_model_passes_the_limiter(emulate):
    passes = []

    @asynccontextmanager
    async def limiter(endpoint, model, prompt, credential):
        if len(passes) == 2:
            raise Busy("The queue is full.")
        before = len(server.requests)
        try:
            yield
        finally:
            passes.append((endpoint, len(server.requests) - before))

    server = emulate(in_order(faults.server_error(), "Gated."))
    client = ModelClient(limiter)
    limited = Session(client, server.model(max_concurrent=1, retries=QUICK))
    await limited.say()
    with pytest.raises(Busy):
        await limited.say()
    await client.close()
    assert passes == [(server.base_url, 1)] * 2


async def test_no_pool_holds_calls_back(emulate, talk):
    calls, everyone = 150, asyncio.Event()

    async def answer_together(request):
        if len(server.requests) == calls:
            everyone.set()
        await everyone.wait()
        return request.last.text

    server = emulate(answer_together)
    completions = await asyncio.gather(*(talk(server, state="chain").say(str(n)) for n in range(calls)))
    assert [completion.output.text for completion in completions] == [str(n) for n in range(calls)]


@every_api
@pytest.mark.parametrize(("status", "wish", "requests"), [(502, False, 1), (400, True, 4)])
async def test_the_servers_word_on_retrying_is_obeyed(emulate, talk, api, status, wish, requests):
    server = emulate(lambda request: faults.HttpError(status, "It failed.", should_retry=wish))
    with pytest.raises(ModelError) as caught:
        await talk(server, api=api).say()
    assert (len(server.requests), caught.value.retryable) == (requests, False)


@every_api
async def test_a_wait_that_is_named_inside_a_stream_is_obeyed(emulate, talk, api):
    fault = faults.error_event(code="rate_limit_exceeded", message="Please try again in 2m3.5s.")
    with pytest.raises(ModelError, match=r"pause of 123\.5 s") as caught:
        await talk(emulate(lambda request: fault), api=api).say()
    assert caught.value.code == "rate_limit"


async def test_a_call_that_the_server_could_not_parse_is_tried_again(emulate, talk):
    in_stream = faults.error_event(code="tool_use_failed", nested=True)
    server = emulate(in_order(faults.malformed_call(), in_stream, "Fine."), vendor="groq")
    assert (await talk(server).say()).output.text == "Fine."


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize("reason", ["network_error", "schema_enforcement_failed", "never_heard_of"])
async def test_an_unknown_finish_reason_is_no_success(emulate, talk, api, reason):
    server = emulate(in_order(faults.incomplete("You owe 4", reason=reason), "You owe 4200."))
    assert (await talk(server, api=api).say()).output.text == "You owe 4200."


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_window_that_fills_during_the_answer_is_an_overflow(emulate, talk, api):
    server = emulate(lambda request: faults.incomplete(reason="model_context_window_exceeded"))
    with pytest.raises(ContextOverflow):
        await talk(server, api=api).say()


async def test_the_idempotency_key_changes_only_with_the_request(emulate, talk):
    lesson = faults.HttpError(400, "Conversation roles must alternate.")
    server = emulate(in_order(faults.drop(), faults.server_error(504), faults.rate_limit(), lesson, "Fine."))
    await talk(server).say(key="k")
    assert [request.headers["Idempotency-Key"] for request in server.requests] == ["k-0"] * 4 + ["k-1"]


async def test_a_gateway_that_keeps_failures_by_key_does_not_defeat_retries(talk, serve):
    failed = []

    async def gateway(request):
        key = request.headers["Idempotency-Key"]
        if not failed or key in failed:
            headers = {"Idempotent-Replayed": "true"} if failed else {}
            failed.append(key)
            return web.json_response({"error": "It failed."}, status=500, headers=headers)
        answer = {"choices": [{"delta": {"content": "Fine."}, "finish_reason": "stop"}]}
        return web.Response(body=sse(answer), content_type="text/event-stream")

    assert (await talk(await serve(gateway), api="chat").say(key="k")).output.text == "Fine."
