import asyncio
import logging
import pickle
import ssl
import traceback
from contextlib import suppress

import pytest
import trustme
from aiohttp import web
from model_kit import every_api

from callboard import Agent, TurnFailed
from callboard.messages.errors import TeamError
from callboard.models.transport.address import address_of
from callboard.models.view import ModelError
from callboard.team.model import Model
from callboard.testing import faults, script

KEY = "sk-made-up-for-this-test"


@pytest.mark.parametrize(
    ("base_url", "variable"),
    [
        (None, "OPENAI_API_KEY"),
        ("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
        ("https://desk.openai.azure.com", "AZURE_OPENAI_API_KEY"),
    ],
)
def test_a_hosted_vendor_has_no_address_without_a_key(base_url, variable):
    # Not through the client, so that even a regression here sends nothing to a real service.
    with pytest.raises(ModelError, match=f"{variable} is not set"):
        address_of(Model("big", base_url=base_url))


async def test_a_named_variable_must_be_set_before_anything_is_sent(emulate, talk, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server = emulate()
    with pytest.raises(ModelError, match="DESK_KEY is not set"):
        await talk(server, api_key_env="DESK_KEY").say()
    assert not server.requests


async def test_the_environment_is_read_at_each_call(emulate, talk, monkeypatch):
    server = emulate(api_key=KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", server.base_url + "/")
    session = talk(None)
    with pytest.raises(ModelError, match=r"needs an API key.*Set OPENAI_API_KEY"):
        await session.say()
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
    with pytest.raises(ModelError, match=r"refused the API key.*key in OPENAI_API_KEY"):
        await session.say()
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    await session.say()
    assert len(server.refusals) == 2


@pytest.mark.parametrize(
    ("variable", "value"),
    [("OPENAI_BASE_URL", "localhost:1/v1?key=hunter2"), ("OPENAI_API_KEY", "hunter2\nx")],
)
def test_a_malformed_variable_is_named_but_not_shown(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ModelError, match=f"^{variable}") as caught:
        address_of(Model("big"))
    assert "hunter2" not in str(caught.value)


@every_api
async def test_an_unknown_model_is_a_clear_error(emulate, talk, api):
    server = emulate(models=["big"])
    with pytest.raises(ModelError, match=r"'bgi'.*is unknown.*Check the model's name"):
        await talk(server, "bgi", api=api).say()
    assert len(server.refusals) == 1


async def test_an_unreachable_endpoint_is_a_clear_error(emulate, talk):
    server = emulate()
    server.stop()
    with pytest.raises(ModelError, match=rf"{server.base_url} cannot be reached.*server is running"):
        await talk(server).say()


async def test_a_server_without_the_responses_api_suggests_chat(emulate, talk):
    with pytest.raises(ModelError, match="api='chat'"):
        await talk(emulate(vendor="mistral"), api="responses").say()


@pytest.mark.parametrize("kind", ["page", "redirect"])
async def test_a_url_that_is_no_api_is_a_clear_error(emulate, talk, serve, kind):
    target = emulate()

    async def website(request):
        if kind == "redirect":
            raise web.HTTPTemporaryRedirect(f"{target.base_url}/responses")
        return web.Response(text="<html>Welcome</html>", content_type="text/html")

    with pytest.raises(ModelError, match="usually ends in /v1"):
        await talk(await serve(website)).say()
    assert not target.requests


async def test_secrets_are_sent_but_never_shown(emulate, talk, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server = emulate(reasoning=True)
    session = talk(server.base_url.replace("//", "//me:hunter2@") + "?token=sesame", state="chain")
    completion = await session.say()
    sent = server.requests[0]
    assert sent.path == "/v1/responses?token=sesame"
    assert sent.headers["Authorization"] == "Basic bWU6aHVudGVyMg=="

    echo = f"{KEY} sk-made****test hunter2 {sent.path} {sent.headers['Authorization']}"
    server.play = lambda request: faults.HttpError(500, echo)
    with pytest.raises(ModelError) as caught:
        await session.say()
    shown = f"{completion!r} {traceback.format_exception(caught.value)} {caplog.text}"
    assert completion.cursor.origin in shown and "[hidden]" in caplog.text
    assert [secret for secret in ("sk-made", "hunter2", "sesame", "bWU6") if secret in shown] == []


@pytest.mark.parametrize(
    ("given", "api", "path"),
    [
        ("", "responses", "/openai/v1/responses"),
        ("/openai/v1/", "chat", "/openai/v1/chat/completions"),
        ("?api-version=2025-04-01", "responses", "/openai/responses?api-version=2025-04-01"),
        (
            "?api-version=2024-10-21",
            "chat",
            "/openai/deployments/desk/chat/completions?api-version=2024-10-21",
        ),
        (
            "/openai/deployments/eu?api-version=2024-10-21",
            "chat",
            "/openai/deployments/eu/chat/completions?api-version=2024-10-21",
        ),
    ],
)
async def test_azure_addresses_and_keys(emulate, talk, monkeypatch, given, api, path):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-service")
    server = emulate(vendor="azure", api_key=KEY)
    await talk(server.origin + given, "desk", api=api, vendor="azure").say()
    (request,) = server.requests
    assert (request.path, request.headers["api-key"]) == (path, KEY)
    assert "Authorization" not in request.headers


@pytest.mark.parametrize("exempt", [False, True])
async def test_the_environments_proxy_is_used_but_never_for_loopback(
    emulate, talk, serve, monkeypatch, exempt
):
    seen = []

    async def proxy(request):
        seen.append((request.host, request.headers.get("Proxy-Authorization")))
        return web.json_response({"error": {"message": "blocked by the proxy"}}, status=400)

    address = (await serve(proxy)).removesuffix("/v1").replace("//", "//me:pass@")
    monkeypatch.setenv("http_proxy", address)
    monkeypatch.setenv("no_proxy", "")
    if exempt:
        await talk(emulate()).say()
        assert seen == []
    else:
        with pytest.raises(ModelError, match="blocked by the proxy"):
            await talk("http://models.invalid/v1").say()
        assert seen == [("models.invalid", "Basic bWU6cGFzcw==")]


async def test_the_clients_own_settings_are_sent_and_cookies_are_not(talk, serve, monkeypatch):
    seen = []

    async def server(request):
        seen.append((request.headers.get("OpenAI-Project"), request.headers.get("Cookie")))
        response = web.json_response({"error": {"message": "said under gzip"}}, status=400)
        response.set_cookie("visitor", "1")
        response.enable_compression(web.ContentCoding.gzip)
        return response

    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj_desk")
    session = talk((await serve(server)).replace("127.0.0.1", "localhost"))
    for _ in range(2):
        with pytest.raises(ModelError, match="said under gzip"):
            await session.say()
    assert seen == [("proj_desk", None)] * 2


@pytest.mark.parametrize("trusted", [True, False])
async def test_https_needs_a_certificate_that_is_trusted(talk, serve, monkeypatch, tmp_path, trusted):
    async def server(request):
        return web.json_response({"error": {"message": "heard over TLS"}}, status=400)

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "trusted.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "trusted.pem"))
    with pytest.raises(ModelError, match="heard over TLS" if trusted else "certificate verify failed"):
        await talk(await serve(server, ssl=context)).say()


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_exempt"),
    [
        ("10.1.2.3:8000", "localhost, 10.1.2.3", True),
        ("11.1.2.3:8000", "10.1.2.3,", False),
        ("10.1.2.3:8000", "localhost, 10.0.0.0/8", True),
        ("11.1.2.3:8000", "10.0.0.0/8,", False),
        ("[fd00::1]", "fd00::/8", True),
        ("llm.corp", "a.example,*", True),
        ("llm.corp", "*.CORP", True),
        ("llm.corp:81", "http://llm.corp:81", True),
        ("llm.corp", "*", True),
        ("llm.corp", "a.example,CORP", True),
        ("llm.corp:81", ".corp", True),
        ("llm.corp:81", "llm.corp:81", True),
        ("llm.corp:81", "llm.corp:82", False),
        ("megacorp", "corp", False),
    ],
)
def test_no_proxy_in_its_usual_forms(monkeypatch, host, no_proxy, is_exempt):
    monkeypatch.setenv("http_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    site = address_of(Model("big", base_url=f"http://{host}/v1")).site
    assert site.proxy() == (None if is_exempt else "http://proxy.invalid:3128")


@pytest.mark.parametrize("status", [200, 400])
async def test_a_page_that_never_ends_is_an_error(talk, serve, status):
    async def endless(request):
        response = web.StreamResponse(status=status, headers={"Content-Type": "text/html"})
        await response.prepare(request)
        with suppress(ConnectionError):
            for _ in range(1_000):
                await response.write(b"spam " * 20_000)
            finished.append(True)
        return response

    finished = []
    with pytest.raises(ModelError):
        await talk(await serve(endless)).say()
    assert not finished


async def test_later_requests_are_authorised_like_the_first(emulate, talk, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    session = talk(emulate(api_key=KEY))
    assert [(await session.say()).output.text for _ in range(3)] == ["Fine."] * 3


async def test_no_password_is_taken_from_netrc(talk, serve, monkeypatch, tmp_path):
    seen = []

    async def proxy(request):
        seen.append((request.headers["Authorization"], request.headers.get("Proxy-Authorization")))
        return web.json_response({"error": {"message": "blocked by the proxy"}}, status=400)

    (tmp_path / "netrc").write_text("default login me password hunter2\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", (await serve(proxy)).removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(ModelError, match="blocked by the proxy"):
        await talk("http://models.invalid/v1").say()
    assert seen == [("Bearer no-key", None)]


@pytest.mark.parametrize(
    ("vendor", "api"), [("openai", "chat"), ("deepseek", "chat"), ("anthropic", "messages")]
)
async def test_what_belongs_to_an_openai_account_goes_only_there(emulate, talk, monkeypatch, vendor, api):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-desk")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj_desk")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: desk")
    server = emulate()
    await talk(server, api=api, vendor=vendor).say()
    sent = [
        server.requests[0].headers.get(name) for name in ("OpenAI-Organization", "OpenAI-Project", "X-Team")
    ]
    assert sent == (["org-desk", "proj_desk", "desk"] if vendor == "openai" else [None] * 3)


def test_an_unknown_host_is_taken_for_another_vendor_unless_the_environment_names_it(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://llm.invalid/v1")
    assert address_of(Model("big")).site.gets_account_headers
    assert not address_of(Model("big", base_url="https://llm.invalid/v1")).site.gets_account_headers


def test_the_messages_api_has_its_own_variables(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://llm.invalid/v1")
    with pytest.raises(ModelError, match=r"api\.anthropic\.com/v1 .*ANTHROPIC_API_KEY is not set"):
        address_of(Model("big", api="messages"))
    for ending in ("", "/v1/"):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"https://gateway.invalid/claude{ending}")
        address = address_of(Model("big", api="messages"))
        assert (address.url_of("/messages", "big"), address.key) == (
            "https://gateway.invalid/claude/v1/messages",
            None,
        )


@every_api
async def test_headers_and_tokens_are_sent_but_never_shown_or_stored(start, emulator, store, caplog, api):
    caplog.set_level(logging.DEBUG)
    tokens = (f"entra-token-{number}" for number in range(9))
    headers = {"X-Gateway": "Bearer sesame", "User-Agent": "desk"}
    model = emulator.model(api=api, vendor="azure", headers=headers, token_provider=lambda: next(tokens))

    def echo(request):
        return faults.HttpError(401, f"{request.headers['Authorization']}, and sesame")

    chat = (await start(Agent("a"), model=model, play=script(a=["Fine.", echo]))).conversation()
    await chat.send("one")
    with pytest.raises(TurnFailed, match="refused the token") as caught:
        await chat.send("two")
    sent = [(one.headers["Authorization"], one.headers["X-Gateway"]) for one in emulator.requests]
    assert sent == [("Bearer entra-token-0", "Bearer sesame"), ("Bearer entra-token-1", "Bearer sesame")]
    assert emulator.requests[0].headers.getall("User-Agent") == ["desk"]
    stored = b"".join(file.read_bytes() for file in store.parent.glob("store.db*"))
    shown = f"{model!r} {caught.value} {caplog.text} {stored}"
    assert "[hidden]" in str(stored) and "sesame" not in shown and "entra-token" not in shown


async def test_a_token_provider_may_be_async_and_its_failure_is_named(emulate, talk):
    async def provider():
        await asyncio.sleep(0)
        return KEY

    server = emulate(api_key=KEY)
    await talk(server, token_provider=provider).say()
    for broken, words in ((lambda: 1 / 0, "ZeroDivisionError"), (lambda: None, "NoneType that is no token")):
        with pytest.raises(ModelError, match=f"token_provider.*{words}") as caught:
            await talk(server, token_provider=broken).say()
        assert caught.value.code == "auth"
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"X-Key": "hunter2\r\nHost: other"}},
        {"headers": {"hunter2 x": "1"}},
        {"headers": {"Content-Length": "1"}},
        {"headers": ["hunter2"]},
        {"token_provider": "hunter2"},
        {"token_provider": str, "api_key_env": "DESK_KEY"},
    ],
)
def test_wrong_headers_or_providers_are_refused_without_being_shown(options):
    with pytest.raises(TeamError) as caught:
        Model("big", **options)
    assert "hunter2" not in str(caught.value)


def test_a_model_that_was_pickled_without_the_newer_fields_still_works():
    old = Model("big", base_url="http://localhost/v1")
    del old.__dict__["headers"], old.__dict__["token_provider"]
    assert address_of(pickle.loads(pickle.dumps(old))).headers(None) == {"authorization": "Bearer no-key"}


@pytest.mark.parametrize(
    ("base_url", "header", "is_forwarded"),
    [
        ("https://desk.openai.azure.com", "api-key", False),
        ("https://api.anthropic.com/v1", "x-api-key", False),
        ("https://api.groq.com/openai/v1", "authorization", False),
        ("https://gateway.example/v1", "x-api-key", False),
        ("http://127.0.0.1:4000/v1", "x-api-key", True),  # It may want a key of its own, and the vendor's.
    ],
)
def test_a_key_in_the_headers_is_the_only_one_that_a_vendor_gets(monkeypatch, base_url, header, is_forwarded):
    model = Model("big", base_url=base_url, headers={header: "own"})
    assert address_of(model).headers(None) == {header: "own"}
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    forwarded = {"authorization": f"Bearer {KEY}"} if is_forwarded else {}
    assert address_of(model).headers(None) == {header: "own", **forwarded}


GROQ, OTHER = "https://api.groq.com/openai/v1", "https://llm.invalid/v1"


@pytest.mark.parametrize(
    ("options", "default_url", "sent"),
    [
        ({}, "", "OPENAI"),
        ({"vendor": "groq"}, "", "OPENAI"),
        ({"base_url": GROQ}, "", "GROQ"),
        ({"base_url": GROQ, "vendor": "openai"}, "", "GROQ"),
        ({"base_url": "https://api.openai.com/v1", "api": "messages"}, "", "OPENAI"),
        ({"base_url": "https://api.mistral.ai/v1"}, "", "refused"),
        ({"base_url": "https://api.mistral.ai/v1", "vendor": "generic"}, OTHER, "refused"),
        ({"base_url": "https://desk.openai.azure.com"}, "", "refused"),
        ({"base_url": "https://api.deepseek.com/anthropic", "api": "messages"}, "", "refused"),
        ({"base_url": OTHER}, "", None),
        ({"base_url": OTHER, "api": "messages"}, "", None),
        ({"base_url": OTHER, "vendor": "openai"}, "", "OPENAI"),
        ({"base_url": OTHER, "api_key_env": "OPENAI_API_KEY"}, "", "OPENAI"),
        ({"base_url": "http://localhost:11434/v1"}, "", None),
        ({"base_url": "http://localhost:8000/v1", "vendor": "vllm"}, "", None),
        ({"base_url": "http://localhost:4000/v1"}, "", "OPENAI"),
        ({}, OTHER, "OPENAI"),
        ({"base_url": OTHER}, OTHER + "/", "OPENAI"),
        ({}, "https://api.mistral.ai/v1", "OPENAI"),
        ({}, GROQ, "GROQ"),
    ],
)
def test_a_key_goes_only_to_the_server_that_it_is_for(monkeypatch, options, default_url, sent):
    for vendor in ("OPENAI", "ANTHROPIC", "GROQ"):
        monkeypatch.setenv(f"{vendor}_API_KEY", vendor)
    monkeypatch.setenv("OPENAI_BASE_URL", default_url)
    if sent == "refused":
        with pytest.raises(ModelError, match="needs an API key"):
            address_of(Model("big", **options))
    else:
        assert address_of(Model("big", **options)).key == sent


async def test_another_vendors_server_that_wants_a_key_is_not_given_openais(emulate, talk, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(ModelError, match=r"needs an API key.*name it with Model\(api_key_env"):
        await talk(emulate(api_key=KEY), vendor="vllm").say()
