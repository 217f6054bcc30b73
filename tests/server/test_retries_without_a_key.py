"""Clients retry by themselves, with no key. No tool runs twice for that, and no two callers are merged."""

import asyncio
from contextlib import AsyncExitStack, suppress

import openai
import pytest
from helpers import until
from openai_kit import SECRET, WAYS, assistant, by_chat, go_on, transcripts, user
from server_kit import CLIENT, OTHER_CLIENT, STAFF, bearer, serving, with_tokens
from test_repeated_requests import PLACES, history_for, payments, served  # noqa: F401
from test_serve_command import TEAM, client_of, running

from callboard.server.as_model import attempts
from callboard.testing import call

# ruff: noqa: F811

GATEWAY_TIMEOUT = b"HTTP/1.1 504 Gateway Timeout\r\nretry-after-ms: 1\r\ncontent-length: 0\r\n\r\n"
PAY = {"model": "desk", "input": "pay"}


class Gateway:
    """Gives up on the first request once `is_late()`, and passes the later ones to another port."""

    def __init__(self, first, later, is_late, parting):
        self.ports, self.is_late, self.parting, self.requests = (first, later), is_late, parting, 0

    async def __call__(self, reader, writer):
        self.requests += 1
        is_first = self.requests == 1
        back, forth = await asyncio.open_connection("127.0.0.1", self.ports[not is_first])
        sending = asyncio.create_task(_pump(reader, forth))
        if is_first:
            await until(self.is_late)
            writer.write(self.parting)
        else:
            await _pump(back, writer)
        sending.cancel()
        forth.close()
        writer.close()


async def _pump(reader, writer):
    with suppress(ConnectionError):
        while data := await reader.read(65_536):
            writer.write(data)
    writer.close()


@pytest.fixture
async def through_a_gateway(served, payments):
    """Asks with the official client, whose first attempt is lost while its tool runs on another server."""

    async def ask_once(ask, token, messages, parting=GATEWAY_TIMEOUT, **options):
        second = await exits.enter_async_context(serving(served.runtime, with_tokens()))
        ports = (one.http.base_url.port for one in (served, second))
        gateway = Gateway(*ports, lambda: payments.paid, parting)
        listener = await asyncio.start_server(gateway, "127.0.0.1", 0)
        exits.callback(listener.close)
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
        payments.may_answer.clear()
        asking = asyncio.create_task(
            ask(second.openai(token).with_options(base_url=url), messages, **options)
        )
        await until(lambda: gateway.requests > 1)
        payments.may_answer.set()
        return await asking

    async with AsyncExitStack() as exits:
        yield ask_once


def post(served, token, retries, body=PAY, **headers):
    marked = {} if retries is None else {"x-stainless-retry-count": str(retries)}
    return served.http.post("/v1/responses", json=body, headers=bearer(token) | marked | headers)


async def hang_up(served, payments, token, retries=0, body=PAY):
    """Leaves a request whose tool is running, and waits until the server has seen that."""
    paid, ended, end = payments.paid, asyncio.Event(), attempts.Attempts.end

    async def ending(*arguments):
        await end(*arguments)
        ended.set()

    payments.may_answer.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attempts.Attempts, "end", ending)
        asking = asyncio.create_task(post(served, token, retries, body))
        await until(lambda: payments.paid > paid)
        asking.cancel()
        await ended.wait()


def answer_of(response):
    return response.json()["output"][0]["content"][0]["text"]


def assert_ambiguous(response):
    assert (response.status_code, response.json()["error"]["code"]) == (409, "ambiguous_retry")
    assert response.headers["x-should-retry"] == "false"
    assert "x-callboard-conversation" not in response.headers


@WAYS
@PLACES
async def test_a_retry_joins_its_first_attempt_on_any_server(served, through_a_gateway, payments, ask, place):
    messages = [*await history_for(place, served.openai(CLIENT)), user("pay")]
    assert await through_a_gateway(ask, CLIENT, messages, user=SECRET) == "payment 1"
    assert payments.paid == 1


@pytest.mark.parametrize("token", [STAFF, CLIENT])
@pytest.mark.parametrize("parting", [GATEWAY_TIMEOUT, b""], ids=["504", "dropped"])
async def test_it_needs_no_secret(served, through_a_gateway, token, parting):
    assert await through_a_gateway(by_chat, token, [user("pay")], parting) == "payment 1"
    assert await transcripts(served.runtime) == [["pay"]]


@pytest.mark.parametrize("place", ["first turn", "next turn"])
async def test_a_retry_gets_the_failure_of_its_first_attempt(served, payments, place):
    client, payments.fails = served.openai(CLIENT), True
    messages = [*await history_for(place, client), user("pay")]
    for retries in "012":
        with pytest.raises(openai.APIError) as caught:
            await by_chat(client, messages, user=SECRET, extra_headers={"x-stainless-retry-count": retries})
        assert (caught.value.code, payments.paid) == ("turn_failed", 1)


async def test_a_retry_after_a_previous_response_takes_no_new_turn_after_a_failure(served, payments):
    first = await served.openai(CLIENT).responses.create(model="desk", input="one")
    payments.fails = True
    for retries in range(3):
        response = await post(served, CLIENT, retries, PAY | {"previous_response_id": first.id})
        assert (response.status_code, payments.paid) == (502, 1)


async def test_a_retry_outlasts_another_conversation_with_the_same_history(served, payments):
    client = served.openai(CLIENT)
    await go_on(by_chat, client, [], "one", user=SECRET)
    body = {"model": "desk", "input": [user("one"), assistant("ok"), user("pay")], "user": SECRET}
    await hang_up(served, payments, CLIENT, body=body)
    await go_on(by_chat, client, [], "one", user=SECRET)
    payments.may_answer.set()
    assert answer_of(await post(served, CLIENT, 1, body)) == "payment 1"


@pytest.mark.parametrize("token", [STAFF, CLIENT])
@pytest.mark.parametrize("retries", [0, None], ids=["marked", "unmarked"])
async def test_equal_requests_are_not_merged(served, payments, token, retries):
    payments.may_answer.clear()
    both = asyncio.gather(post(served, token, retries), post(served, token, retries))
    await until(lambda: payments.paid == 2)
    payments.may_answer.set()
    answers = [*await both, await post(served, token, retries)]
    assert len({answer.json()["callboard"]["conversation"] for answer in answers}) == payments.paid == 3


async def test_a_retry_is_told_from_an_earlier_request_that_was_answered(served, payments):
    await post(served, CLIENT, 0)
    await hang_up(served, payments, CLIENT)
    payments.may_answer.set()
    assert answer_of(await post(served, CLIENT, 1)) == "payment 2"
    assert answer_of(await post(served, OTHER_CLIENT, 1)) == "payment 3"


async def test_a_retry_that_may_be_anothers_is_refused(served, payments):
    await post(served, CLIENT, 0)
    assert_ambiguous(await post(served, CLIENT, 1))  # The only attempt has had its answer.
    await hang_up(served, payments, CLIENT)
    assert_ambiguous(await post(served, CLIENT, 1, **{"x-forwarded-for": "192.0.2.7"}))
    await hang_up(served, payments, CLIENT)
    assert_ambiguous(await post(served, CLIENT, 1))  # Two have had none.
    payments.may_answer.set()
    assert payments.paid == 3


async def test_a_shared_token_gives_nobody_a_conversation_whose_id_another_may_have(served, payments):
    await hang_up(served, payments, CLIENT, body=PAY | {"stream": True})
    assert_ambiguous(await post(served, CLIENT, 1, PAY | {"stream": True}))
    first = asyncio.create_task(post(served, CLIENT, 0))
    await until(lambda: payments.paid == 2)
    assert_ambiguous(await post(served, CLIENT, 1))
    payments.may_answer.set()
    assert (await first).status_code == 200


async def test_a_retry_runs_if_no_attempt_has_run_a_tool(served):
    for retries in (1, 0, 1):
        assert answer_of(await post(served, CLIENT, retries, PAY | {"input": "hello"})) == "ok"
    assert len(await served.runtime.conversations()) == 3


async def test_an_unmarked_request_that_has_just_lost_its_answer_is_a_retry(served, payments, monkeypatch):
    for token in (STAFF, CLIENT):
        await hang_up(served, payments, token, None)
    payments.may_answer.set()
    assert (await post(served, STAFF, None)).status_code == 200
    assert_ambiguous(await post(served, CLIENT, None))
    assert payments.paid == 2
    monkeypatch.setattr(attempts, "_LONGEST_BACKOFF_SECONDS", 0)
    assert answer_of(await post(served, CLIENT, None)) == "payment 3"


@pytest.mark.parametrize("retries", [1, None], ids=["marked", "unmarked"])
@pytest.mark.slow
async def test_a_retry_joins_after_the_server_was_killed(tmp_path, emulator, retries):
    (tmp_path / "desk_team.py").write_text(TEAM)
    emulator.play = lambda asked: "Done." if asked.results else call("wait_for", name="go")
    arguments = ("serve", "desk_team.py", "--port", "0", "--address", "inline", "--store", "desk.db")
    variables = {"OPENAI_BASE_URL": emulator.base_url, "CALLBOARD_STAFF_TOKEN": STAFF}
    body, marked = {"model": "solo", "input": "Go"}, {"x-stainless-retry-count": "1"} if retries else {}
    async with running(tmp_path, *arguments, **variables) as process, await client_of(process, STAFF) as http:
        first = asyncio.create_task(http.post("/v1/responses", json=body))
        await until((tmp_path / "go.waiting").exists, seconds=120)
        process.kill()
        await asyncio.gather(first, process.wait(), return_exceptions=True)
    (tmp_path / "go.waiting").rename(tmp_path / "go")
    async with running(tmp_path, *arguments, **variables) as process, await client_of(process, STAFF) as http:
        assert answer_of(await http.post("/v1/responses", json=body, headers=marked)) == "Done."
        assert len((await http.get("/api/conversations")).json()) == 1
    assert not (tmp_path / "go.waiting").exists()
