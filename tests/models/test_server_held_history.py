"""Whatever happens to a server's copy of the history, the model sees the whole view once."""

import random

import aiohttp
import pytest
from aiohttp import web
from model_kit import MODES, assistant, in_order, server_states, user

from callboard.models.view import Cursor, ModelError, Reminder
from callboard.testing import Answer, Call, call, faults

WHOLE = ["One", "1", "Two"]


def pointer(request):
    return request.body.get("previous_response_id") or request.body.get("conversation")


def forgetful_proxy(server, forgets_after):
    async def relay(request):
        async with aiohttp.request(
            request.method, server.origin + request.path_qs, data=await request.read()
        ) as got:
            body = await got.read()
        if forgets_after(request):
            server.forget()
        return web.Response(status=got.status, body=body, content_type=got.content_type)

    return relay


@server_states
async def test_only_what_is_new_is_sent(emulate, talk, state):
    server = emulate(
        lambda request: "Done." if request.results else call("lookup", order="1"), reasoning=True
    )
    session = talk(server, state=state)
    for _ in range(12):
        await session.say()
    assert {len(request.body["input"]) for request in server.requests} == {1}
    assert server.requests[-1].size == server.requests[1].size
    assert server.requests[-1].texts("user") == ["Hello"] * 12
    assert (session.cursor.held, session.cursor.forks) == (len(session.view), state == "chain")


@server_states
async def test_expired_history_costs_one_rebuild(emulate, talk, state):
    server = emulate(in_order("1", "2", "3"), reasoning=True)
    session = talk(server, state=state)
    await session.say("One")
    server.forget()
    await session.say("Two")
    assert server.requests[-1].texts("user", "assistant") == WHOLE
    await session.say("Three")
    assert len(server.refusals) == 1
    assert len(server.requests[-1].body["input"]) == 1


@pytest.mark.parametrize(
    "fault",
    [
        faults.drop(call("lookup", order="1"), keep=True),
        faults.drop("Half an answer", keep=False),
        faults.conversation_locked(),
        faults.server_error(),
        faults.empty(),
    ],
    ids=["kept", "discarded", "locked", "server error", "empty"],
)
async def test_a_conversation_is_abandoned_after_any_failed_attempt(emulate, talk, fault):
    server = emulate(in_order("1", fault, fault, "2"))
    session = talk(server, state="conversation")
    await session.say("One")
    await session.say("Two")
    assert len({pointer(request) for request in server.requests[1:]}) == 3
    assert server.requests[-1].texts() == WHOLE
    assert session.cursor.id == pointer(server.requests[-1])


async def test_a_chain_is_retried_from_the_same_parent(emulate, talk):
    server = emulate(in_order("1", faults.drop(keep=True), "2"))
    session = talk(server, state="chain")
    parent = (await session.say("One")).cursor.id
    await session.say("Two")
    assert [pointer(request) for request in server.requests] == [None, parent, parent]
    assert server.requests[-1].texts() == WHOLE


@server_states
async def test_a_request_that_is_refused_for_itself_is_rebuilt_only_once(emulate, talk, state):
    wrong = faults.HttpError(400, "Invalid value for temperature.")
    server = emulate(in_order("1", wrong, wrong))
    session = talk(server, state=state)
    await session.say()
    with pytest.raises(ModelError, match="temperature"):
        await session.say()


@server_states
async def test_a_cursor_is_void_at_another_endpoint_or_in_another_mode(emulate, talk, state):
    home, elsewhere = emulate(), emulate()
    session = talk(home, state=state)
    await session.say()
    session.model = elsewhere.model(state=state)
    await session.say()
    session.model = elsewhere.model(state="chain" if state == "conversation" else "conversation")
    await session.say()
    assert [len(request.body["input"]) for request in elsewhere.requests] == [3, 5]
    assert not elsewhere.refusals


@server_states
@pytest.mark.parametrize("odd", [Call("lookup", '{"order'), Call("lookup", id="x" * 70)], ids=["json", "id"])
async def test_no_cursor_covers_a_call_that_needs_repair(emulate, talk, state, odd):
    server = emulate(in_order(odd, "Done."))
    session = talk(server, state=state)
    assert (await session.step(user("Go."))).cursor is None
    assert (await session.step()).cursor is not None
    assert not server.refusals


@server_states
@pytest.mark.parametrize("vendor", ["vllm", "llama.cpp", "ollama", "mlx"])
async def test_a_server_without_memory_is_found_out_once(emulate, talk, caplog, vendor, state):
    server = emulate(in_order("1", "2"), vendor=vendor)
    session = talk(server, state=state)
    await session.say("One")
    await session.say("Two")
    assert server.requests[-1].texts() == WHOLE
    assert (session.cursor, server.requests[-1].body["store"]) == (None, False)
    assert caplog.text.count("does not keep history") == 1


@server_states
@pytest.mark.parametrize("vendor", ["llama.cpp", "mlx"])
async def test_a_cursor_that_a_replaced_server_rejects_or_ignores_loses_nothing(emulate, talk, vendor, state):
    server = emulate(lambda request: f"I saw {len(request.seen)}.", vendor=vendor)
    session = talk(server, state=state)
    for _ in range(2):
        session.view = [user("One"), assistant("1")]
        session.cursor = Cursor(origin=f"{state} {server.base_url}", id="old", held=2, forks=state == "chain")
        assert (await session.say("Two")).output.text == "I saw 3."
        assert session.screen.resets == 0
    assert [pointer(request) for request in server.requests] == ["old", None, None]


async def test_a_conversation_that_is_lost_as_soon_as_it_is_made_costs_one_request(emulate, talk, serve):
    server = emulate(in_order("1", "2"))
    proxy = forgetful_proxy(server, lambda request: not server.refusals)
    session = talk(await serve(proxy), state="conversation")
    assert (await session.say("One")).cursor is None
    assert (await session.say("Two")).cursor
    assert server.requests[-1].texts() == WHOLE
    assert len(server.refusals) == 1


@server_states
async def test_a_server_that_only_pretends_to_store_is_not_trusted(emulate, talk, serve, state):
    server = emulate(in_order("1", "2"))
    proxy = forgetful_proxy(server, lambda request: request.path.endswith("/responses"))
    session = talk(await serve(proxy), state=state)
    assert (await session.say("One")).cursor is None
    await session.say("Two")
    assert server.requests[-1].body["store"] is False
    assert server.requests[-1].texts() == WHOLE


async def test_zero_data_retention_is_remembered(emulate, talk):
    message = "Previous response cannot be used for this organization due to Zero Data Retention."
    server = emulate(in_order("1", faults.HttpError(400, message), "2", "3"))
    session = talk(server, state="chain")
    for text in ("One", "Two", "Three"):
        await session.say(text)
    assert [request.body["store"] for request in server.requests] == [True, True, False, False]


def random_reply(dice):
    calls = [call("lookup", order=str(dice.random())), Call("lookup", "{broken"), Call("lookup", "")]
    chosen = dice.sample(calls, dice.choice([0, 0, 1, 2]))
    text = f"Reply {dice.random()}" if not chosen or dice.random() < 0.5 else ""
    return Answer(text, calls=chosen, reasoning=dice.choice([None, "Hmm."]))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
async def test_every_mode_shows_the_model_the_same_conversation(emulate, talk, seed):
    async def conversation_seen(mode):
        story, mishaps, seen = random.Random(seed), random.Random(seed + 1), []

        def play(request):
            if request is not server.requests[0] and server.requests[-2] in seen and mishaps.random() < 0.4:
                return mishaps.choice([faults.drop(keep=True), faults.truncate(), faults.failed("Part")])
            seen.append(request)
            return random_reply(story)

        server = emulate(play)
        session = talk(server, **mode)
        for turn in range(6):
            session.view += story.choice(
                [[], [user("Aside"), assistant("Noted."), Reminder(text="Your turn.")]]
            )
            await session.say(f"Turn {turn}")
            if mishaps.random() < 0.2:
                server.forget()
        assert all("not found" in refusal.error["message"] for refusal in server.refusals)
        return [[each for each in request.seen if each.kind != "reasoning"] for request in seen]

    first, *others = [await conversation_seen(mode) for mode in MODES.values()]
    assert others == [first] * 4
