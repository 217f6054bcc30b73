"""A team whose model is another team, served over HTTP. That team's refund must run once."""

import asyncio
from contextlib import AsyncExitStack, suppress

import pytest
from helpers import until
from server_kit import STAFF, serving

from callboard import Agent, Blocked, Model, Retries, Runtime, Team, TurnFailed, workflow
from callboard.testing import call, faults

QUICK = Retries(first_wait=0.001)
every_way = pytest.mark.parametrize(
    "way", [{"api": "chat"}, {"state": "local"}, {"state": "chain"}], ids=["chat", "responses", "chain"]
)


class Billing:
    """Greets, then refunds. `afterwards` is what its model does once the refund has run."""

    def __init__(self):
        self.refunds, self.afterwards = 0, "Refunded."
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def refund(self) -> str:
        self.refunds += 1
        await self.may_answer.wait()
        return "Done."

    def play(self, request):
        if request.results:
            return self.afterwards
        return call("refund") if request.last.text == "Refund me" else "Hello."


class Relay:
    """Passes connections on to a port, and can break them."""

    def __init__(self, port):
        self.port, self.writers, self.requests = port, [], 0

    async def __call__(self, reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers += [writer, upstream_writer]
        await asyncio.gather(self._pump(reader, upstream_writer), self._pump(upstream_reader, writer))

    async def _pump(self, reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65_536):
                self.requests += data.startswith(b"POST")
                writer.write(data)
        writer.close()

    def cut(self):
        for writer in self.writers:
            writer.transport.abort()


@pytest.fixture
def billing():
    return Billing()


@pytest.fixture
async def relay(emulator, billing, tmp_path, monkeypatch):
    """In front of the served team."""

    async def refund() -> str:
        return await billing.refund()

    def guard(ctx, text):
        if "forbidden" in text:
            raise Blocked("Not that.")

    monkeypatch.setenv("BILLING_TOKEN", STAFF)
    emulator.play = billing.play
    team = Team(
        Agent("billing", tools=[refund], input_guardrails=[guard]),
        name="billing",
        model=emulator.model(retries=QUICK),
    )
    async with AsyncExitStack() as exits:
        runtime = await exits.enter_async_context(
            Runtime(team, address="inline", store=tmp_path / "inner.db")
        )
        served = await exits.enter_async_context(serving(runtime))
        relay = Relay(int(served.url.rpartition(":")[2]))
        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        exits.callback(server.close)
        exits.callback(relay.cut)
        relay.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        yield relay


@pytest.fixture
def front(relay, start):
    async def open_front(way):
        fallback = Model("billing", base_url=relay.url, api_key_env="BILLING_TOKEN", api="chat")
        model = Model(
            "billing",
            base_url=relay.url,
            api_key_env="BILLING_TOKEN",
            retries=QUICK,
            fallback=fallback,
            **way,
        )
        return (await start(Agent("front"), model=model)).conversation("c")

    return open_front


@every_way
@pytest.mark.parametrize(
    "fault",
    [faults.HttpError(400, "No."), faults.server_error(), faults.quota(), faults.content_filter()],
    ids=["rejected", "outage", "quota", "filtered"],
)
async def test_a_failed_turn_is_not_asked_for_again(front, billing, relay, way, fault):
    chat = await front(way)
    await chat.send("Hi")
    billing.afterwards = fault
    with pytest.raises(TurnFailed, match="must not be asked again") as caught:
        await chat.send("Refund me")
    assert (billing.refunds, relay.requests, caught.value.retryable) == (1, 2, False)


@every_way
@pytest.mark.parametrize("failures", [1, 2])
async def test_the_message_after_a_failed_first_turn_finds_its_refund(
    front, billing, emulator, way, failures
):
    chat = await front(way)
    billing.afterwards = faults.HttpError(400, "No.")
    emulator.play = lambda request: billing.afterwards if request.texts("result") else call("refund")
    for text in ("Refund me", "Well?")[:failures]:
        with pytest.raises(TurnFailed):
            await chat.send(text)
    billing.afterwards = "Refunded."
    assert ((await chat.send("Hello?")).text, billing.refunds) == ("Refunded.", 1)
    assert ((await chat.send("Thanks")).text, billing.refunds) == ("Refunded.", 1)


@every_way
async def test_a_broken_connection_leads_back_to_the_same_turn(front, billing, relay, way):
    chat = await front(way)
    await chat.send("Hi")
    billing.may_answer.clear()
    turn = asyncio.create_task(chat.send("Refund me"))
    await until(lambda: billing.refunds)
    relay.cut()
    await until(lambda: relay.requests == 3)
    billing.may_answer.set()
    assert ((await turn).text, billing.refunds) == ("Refunded.", 1)


@every_way
async def test_a_job_that_is_resumed_reaches_the_same_turn_and_a_new_message_does_not(front, billing, way):
    billing.may_answer.clear()
    chat = await front(way)
    turn = asyncio.create_task(chat.send("Refund me", id="first"))
    await until(lambda: billing.refunds)
    chat = await front(way)  # Closes the first runtime in the middle of its model call.
    await asyncio.gather(turn, return_exceptions=True)
    billing.may_answer.set()
    assert ((await chat.wait("first")).text, billing.refunds) == ("Refunded.", 1)
    await chat.send("Refund me")
    assert billing.refunds == 2


@every_way
@pytest.mark.parametrize("is_first", [True, False])
async def test_a_message_that_the_served_team_blocks_fails_one_turn(front, way, is_first):
    chat = await front(way)
    if not is_first:
        await chat.send("Hi")
    with pytest.raises(TurnFailed, match="Not that"):
        await chat.send("forbidden")
    assert (await chat.send("Sorry")).text == "Hello."


@every_way
@pytest.mark.parametrize("is_worker", [False, True])
async def test_a_retry_after_a_lost_answer_fetches_it(start, billing, relay, emulator, way, is_worker):
    @workflow(workers=["front"])
    async def flow(ctx, message):
        return await ctx.assign("front", message)

    emulator.play = lambda request: "Refunded." if request.results else call("refund")
    model = Model(
        "billing", base_url=relay.url, api_key_env="BILLING_TOKEN", retries=Retries(attempts=1), **way
    )
    chat = (await start(*[flow] * is_worker, Agent("front"), model=model)).conversation()
    billing.may_answer.clear()
    turn = asyncio.create_task(chat.send("Refund me"))
    await until(lambda: billing.refunds)
    relay.cut()
    with pytest.raises(TurnFailed):
        await turn
    billing.may_answer.set()
    assert ((await chat.retry()).text, billing.refunds) == ("Refunded.", 1)
