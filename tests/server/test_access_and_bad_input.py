"""Who gets in, what a client is shown, and what bad requests get."""

import asyncio
import json

import httpx2
import pytest
from api_routes import UNKNOWN_IDS
from server_kit import CLIENT, OTHER_CLIENT, STAFF, bearer, events_in, types, with_tokens
from starlette.applications import Starlette
from starlette.routing import Mount

from callboard import Agent, InvalidInput
from callboard.server import Access, context, create_app, json_body
from callboard.server.admission import check_listening
from callboard.server.middleware import RequestThrottle

JSON = {"content-type": "application/json"}
MESSAGES = "/api/conversations/c/messages"
ROUTES = ("/v1/responses", "/v1/chat/completions", "/ag-ui", MESSAGES)


def assert_refused(response, status):
    assert response.status_code == status, response.text
    path, body = response.request.url.path, response.json()
    if path.startswith("/v1/"):
        assert set(body["error"]) == {"message", "type", "param", "code"}
    elif path == "/ag-ui":
        assert (body["type"], set(body)) == ("RUN_ERROR", {"type", "message", "code"})
    else:
        assert set(body["error"]) == {"kind", "message"}


def in_process(app, **options):
    """A client that calls the app directly, so that no socket is involved."""
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app, **options), base_url="http://localhost")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "desk.example", "localhost.example"])
def test_only_loopback_may_go_without_a_token(host):
    with pytest.raises(InvalidInput, match="CALLBOARD_STAFF_TOKEN"):
        check_listening(Access(), host)
    check_listening(Access(client_tokens=[CLIENT]), host)


@pytest.mark.parametrize(
    "options",
    [
        {"staff_token": "short"},
        {"staff_token": ""},
        {"client_tokens": CLIENT},
        {"staff_token": STAFF, "client_tokens": [STAFF]},
        {"origins": ["*"]},
        {"origins": ["https://shop.example/"]},
        {"hosts": ["https://desk.example"]},
    ],
)
def test_unsafe_settings_are_refused(options):
    with pytest.raises(InvalidInput):
        Access(**options)


async def test_a_mounted_app_without_a_token_makes_one(start, desk, capsys, caplog):
    runtime = await start(*desk.agents, play=desk.play)
    app = Starlette(routes=[Mount("/desk", create_app(runtime))])
    token = capsys.readouterr().err.partition("/#token=")[2].strip()
    async with in_process(app) as http:
        assert_refused(await http.get("/desk/api/conversations"), 401)
        assert (await http.post("/desk/v1/responses", json={})).status_code == 401
        assert (await http.get("/desk/console/main.js")).status_code == 200
        http.headers.update(bearer(token))
        reply = await http.post("/desk/api/conversations/a%2Fb/messages", json={"text": "hi"})
        assert reply.json()["text"] == "You said hi"
        assert (await http.post("/desk/v1/responses", json={})).json()["error"]["param"] == "model"
    assert [one.id for one in await runtime.conversations()] == ["a/b"]
    assert token not in caplog.text


async def test_a_page_elsewhere_cannot_drive_the_server(serve):
    served = await serve(access=Access(hosts=["desk.example"], origins=["https://shop.example"]))
    foreign = [{"origin": one} for one in ("https://other.example", "null", "http://127.0.0.1:1")]
    foreign += [{"host": one} for one in ("other.example", "localhost.example", "x@localhost", "[")]
    for headers in foreign:
        assert_refused(await served.http.post(MESSAGES, json={"text": "hi"}, headers=headers), 403)
    assert await served.runtime.conversations() == []

    for headers in ({"origin": served.url}, {"host": "desk.example:443"}, {"host": "[::1]:80"}):
        response = await served.http.get("/api/team", headers=headers)
        assert (response.status_code, response.headers.get("access-control-allow-origin")) == (200, None)
    preflight = await served.http.options("/ag-ui", headers={"origin": "https://shop.example"})
    assert preflight.status_code == 204
    assert preflight.headers["access-control-allow-origin"] == "https://shop.example"


@pytest.mark.slow
async def test_every_route_needs_its_token(serve):
    served = await serve(access=with_tokens())
    own = (await served.new_chat(CLIENT)).rpartition("/")[2]
    await served.post(f"/api/conversations/{own}/messages", CLIENT, text="hi")
    paths = (await served.get("/api/openapi.json")).json()["paths"]
    for template, methods in paths.items():
        path = template.format(conversation=own, **UNKNOWN_IDS)
        for method, operation in methods.items():
            assert_refused(await served.http.request(method, path), 401)
            if operation["tags"] == ["staff"]:
                assert_refused(await served.http.request(method, path, headers=bearer(CLIENT)), 403)
            elif own in path:
                assert_refused(await served.http.request(method, path, headers=bearer(OTHER_CLIENT)), 404)
    for path in (*ROUTES, "/a2a", "/a2a/", "/mcp"):
        assert_refused(await served.post(path, "a-token-that-is-wrong", text="hi"), 401)
    assert_refused(await served.get("/metrics", CLIENT), 403)
    assert_refused(await served.post(MESSAGES, CLIENT, text="hi"), 404)
    assert (await served.get(f"/api/conversations/{own}", STAFF)).json()["status"] == "idle"
    assert [(await served.get(path)).status_code for path in ("/", "/healthz")] == [200, 200]


@pytest.mark.parametrize("show_tools", [False, True])
async def test_a_client_sees_tool_traffic_only_if_allowed(serve, desk, show_tools):
    def play(request):
        return "Checked." if request.agent == "billing" and request.results else desk.play(request)

    served = await serve(access=with_tokens(show_tools=show_tools), play=play)
    chat = await served.new_chat(CLIENT)
    live = await served.post(f"{chat}/messages", CLIENT, text="audit lookup", stream=True)
    for response in (live, await served.get(f"{chat}/events", CLIENT)):
        for secret in ("look_up", "internal ledger row", "Please do"):
            assert (secret in response.text) == show_tools
    if not show_tools:
        assert types(events_in(live)) == ["input", "handoff", "text", "message", "done"]


async def test_a_client_gives_only_the_approvals_that_are_the_users(serve, desk):
    served = await serve(access=with_tokens())
    chat = await served.new_chat(CLIENT)
    (mine,) = (await served.post(f"{chat}/messages", CLIENT, text="subscribe")).json()["approvals"]
    path = f"{chat}/approvals/{mine['id']}"
    assert_refused(await served.post(path, CLIENT, approve=True, arguments={"plan": "free"}), 403)
    assert (await served.post(path, CLIENT, approve=True)).json()["status"] == "done"

    waiting = (await served.post(f"{chat}/messages", CLIENT, text="refund")).json()
    assert (waiting["status"], waiting["approvals"]) == ("waiting", [])
    (staffs,) = await served.runtime.approvals()
    for path in (chat, f"{chat}/events"):
        assert staffs.id not in (await served.get(path, CLIENT)).text
    assert_refused(await served.post(f"{chat}/approvals/{staffs.id}", CLIENT, approve=True), 403)
    assert desk.ran == ["subscribe pro"]


async def test_a_client_sets_no_data_and_attaches_only_its_own_bytes(serve, emulator):
    served = await serve(access=with_tokens())
    path = f"{await served.new_chat(CLIENT)}/messages"
    assert_refused(await served.post(path, CLIENT, text="hi", data={"customer": 1}), 403)
    for source, status in [({"file_id": "f"}, 403), ({"url": served.url}, 403), ({"url": "notes.txt"}, 400)]:
        assert_refused(
            await served.post(path, CLIENT, text="hi", attachments=[{"kind": "file", **source}]), status
        )
    content = [{"type": "input_file", "file_id": "f"}]
    message = {"role": "user", "content": content}
    assert_refused(await served.post("/v1/responses", CLIENT, model="desk", input=[message]), 403)
    assert not emulator.requests


async def test_malformed_and_oversized_bodies_are_refused_in_each_protocols_shape(serve):
    served = await serve(access=Access(max_body=20_000))

    async def chunked():
        for _ in range(30):
            yield b" " * 1000

    bodies = [b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 9000, b'{"text": "\\ud80"}', b'{"text": NaN}']
    bodies.append(b'{"text": "hi", "data": {"a": %s}}' % (b"[" * 600 + b"]" * 600))
    for path in ROUTES:
        for body in bodies:
            assert_refused(await served.http.post(path, content=body, headers=JSON), 400)
        assert_refused(await served.http.post(path, content=b'{"text": "hi"}'), 415)
        assert_refused(await served.http.post(path, content=b" " * 20_001, headers=JSON), 413)
        assert_refused(await served.http.post(path, content=chunked(), headers=JSON), 413)
        assert_refused(await served.http.get(path), 405)
    assert_refused(await served.get("/v1/embeddings"), 404)
    assert_refused(await served.get("/api/conversations/c/events?after=" + "9" * 30), 400)


async def test_messages_that_make_no_sense_are_refused(serve, emulator):
    served = await serve()
    contents = [
        7,
        None,
        "",
        " ",
        {},
        [7],
        [{}],
        [{"type": []}],
        [{"type": "text"}],
        [{"type": "input_audio"}],
    ]
    contents += [[{"type": "image_url", "image_url": 7}], [{"type": "file", "file": "x"}], "x" * 1_000_001]
    lists = [[], [7], [{}], [{"role": []}], [{"role": "assistant", "content": "hi"}]]
    for messages in lists + [[{"role": "user", "content": content}] for content in contents]:
        for stream in (False, True):
            common = {"model": "desk", "stream": stream}
            assert_refused(await served.post("/v1/chat/completions", messages=messages, **common), 400)
            assert_refused(await served.post("/v1/responses", input=messages, **common), 400)
    assert not emulator.requests


async def test_too_many_requests_hold_up_only_their_sender(serve):
    served = await serve(access=with_tokens(client_rate=1))
    for token in (CLIENT, "a-token-that-is-wrong"):
        await served.get("/v1/models", token)
        for path in ROUTES:
            assert_refused(refused := await served.post(path, token), 429)
            assert 0 < int(refused.headers["retry-after"]) <= 60
    for token in (OTHER_CLIENT, STAFF, STAFF):
        assert (await served.get("/v1/models", token)).status_code == 200


def test_a_bucket_refills_but_holds_only_a_burst():
    throttle = RequestThrottle(per_minute=12)
    assert [throttle.wait("a", now) for now in (0, 0, 0, 4, 6)] == [0, 0, 5, 1, 0]
    assert [throttle.wait("a", 1000) for _ in range(3)] == [0, 0, 5]


@pytest.mark.parametrize("bound", ["address", "token"])
async def test_endless_streams_are_limited_and_a_closed_one_makes_room(serve, monkeypatch, bound):
    if bound == "token":
        monkeypatch.setattr(context, "_FOR_EACH_TOKEN", 2)
    served = await serve(access=with_tokens(max_followers=2 if bound == "address" else 100))
    events = f"{await served.new_chat(CLIENT)}/events"

    def following(token):
        return served.http.stream("GET", f"{events}?follow=true", headers=bearer(token))

    async def status(token):
        async with following(token) as response:
            return response.status_code

    async with following(CLIENT) as first:
        async with following(CLIENT) as second:
            assert (first.status_code, second.status_code, await status(CLIENT)) == (200, 200, 429)
            assert await status(STAFF) == (await served.get(events, CLIENT)).status_code == 200
        for _ in range(50):  # The server hears of a hang-up a moment later.
            if (latest := await status(CLIENT)) == 200:
                break
            await asyncio.sleep(0.1)
        assert latest == 200


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
async def test_a_body_saved_on_windows_is_read_or_its_encoding_is_named(serve, encoding):
    served = await serve()
    bodies = {
        "/api/conversations/c/messages": '{\r\n"text": "café"\r\n}\r\n',
        "/v1/responses": '{"model": "desk", "input": "café"}',
    }
    for path, body in bodies.items():
        headers = {"content-type": "application/json"}
        response = await served.http.post(path, content=body.encode(encoding), headers=headers)
        assert ("UTF-8" if encoding == "cp1252" else "You said café") in response.text


async def test_a_missing_token_is_named_in_each_protocols_words(serve):
    served = await serve(access=with_tokens())
    assert (await served.get("/api/team")).json()["error"]["kind"] == "Unauthorized"
    assert (await served.get("/v1/models")).json()["error"]["code"] == "invalid_api_key"


async def test_half_a_surrogate_pair_becomes_the_replacement_character(serve, emulator):
    served = await serve(Agent("solo"), play=lambda _: "ok")
    heard = {
        r"cut \ud83d": "cut \ufffd",
        r"\uDE00\uD83D": "\ufffd\ufffd",
        r"\ud83d\ud83d\uDE00\ude00 \ud7ff": "\ufffd😀\ufffd \ud7ff",
        r"\\ud83d \\\ud83d \\ud83d\ude00": "\\ud83d \\\ufffd \\ud83d\ufffd",
        r"\ud83d\\\ude00 \\u005c \u005cud83d": "\ufffd\\\ufffd \\u005c \\ud83d",
    }
    messages = '"messages": [{"id": "m", "role": "user", "content": "TEXT"}]'
    fields = ['"input": "TEXT"', messages, f'"threadId": "TEXT", "runId": "r", {messages}', '"text": "TEXT"']
    for path, field in zip(ROUTES, fields, strict=True):
        body = f'{{"model": "desk", {field}}}' if path.startswith("/v1") else f"{{{field}}}"
        for sent, text in heard.items():
            response = await served.http.post(path, content=body.replace("TEXT", sent), headers=JSON)
            assert response.status_code == 200, response.text
            assert emulator.requests[-1].last.text == text


@pytest.mark.parametrize("item", ["0", "9" * 30, "[]", '"\\\\"', '{"\\"":0}'])
async def test_a_body_of_too_many_values_is_refused_before_it_is_parsed(serve, item):
    served = await serve()
    body = '{"model": "desk", "input": [' + f"{item}," * json_body.MOST_VALUES + "not JSON"
    for path in ROUTES:
        assert_refused(await served.http.post(path, content=body, headers=JSON), 413)


@pytest.mark.parametrize("padding", range(7))
async def test_the_punctuation_of_a_long_text_counts_as_no_values(padding):
    value = {"text": " " * padding + '\\",[{' * 100_000}
    assert json.loads(await json_body.checked_json(json.dumps(value).encode())) == value
