from typing import Annotated

import pytest
from pydantic import AfterValidator

from callboard import Agent, OutcomeUnknown, TurnFailed
from callboard.actors.credentials import masked
from callboard.testing import call, script

URL = "postgresql://app:" + "hunter2@db:5432/shop"


@pytest.mark.parametrize(
    "template",
    [
        "cannot reach postgresql+psycopg://app:{}@db:5432/shop",
        "redis://:{}@cache/0 refused",
        "https://{}@git.invalid/repo",
        "host=db password={} user=app",
        "Server=db;PWD={};Uid=app",
        "401 for url: https://api.invalid/v1?page=2&api_key={}&q=tea",
        "https://maps.invalid/?key={}",
        "connect(password={})",
        "{{'user': 'app', 'client_secret': '{}'}}",
        "Authorization: Bearer {}",
        "{{'Authorization': 'Basic {}'}}",
        "Incorrect API key: {}.",
        '{{"user":"app","password":"{}"}}',
        "x-api-key: {}",
        "PASSWORD = {}",
        "postgresql://ada@shop.invalid:{}@db/shop",
    ],
)
def test_a_credential_is_hidden_and_the_rest_stays(template):
    assert masked(template.format("sk-Zq81xw0pLm3vTr7Ya2Bc")) == template.format("[hidden]")
    if "Incorrect" not in template:
        assert masked(template.format("Zq81xw0pLm3vTr7Ya2Bc")) == template.format("[hidden]")


def test_a_password_that_nobody_encoded_is_hidden_whole():
    assert masked("mysql://app:p@ss/w:rd@db/shop") == "mysql://app:[hidden]@db/shop"
    assert masked("password='two words' host=db") == "password=[hidden] host=db"
    assert (
        masked(r"password='it\'s me' Pwd={a;b}; SECRET = 'open'")
        == "password=[hidden] Pwd=[hidden]; SECRET = [hidden]"
    )


@pytest.mark.parametrize("start", ["ghp_", "xoxb-", "rk_live_", "https://chat.invalid/bot123456:"])
def test_a_well_known_kind_of_token_is_hidden_without_its_name(start):
    assert "Zq81" not in masked(f"Refused {start}Zq81xw0pLm3vTr7Ya2Bc/send")


async def test_a_validators_error_is_masked_too(start, emulator):
    def known(order):
        raise ValueError(f"cannot reach {URL}")

    def look_up(order: Annotated[str, AfterValidator(known)]):
        pass

    runtime = await start(Agent("a", tools=[look_up]), play=script(a=[call("look_up", order="7"), "ok"]))
    await runtime.conversation().send("go")
    assert "app:[hidden]@db" in emulator.requests[-1].last.text


def test_the_value_of_a_secret_variable_is_hidden_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "open/sesame")
    monkeypatch.setenv("SHOP_NAME", "Corner Shop")
    assert masked("Corner Shop: open/sesame, /open%2Fsesame") == "Corner Shop: [hidden], /[hidden]"


@pytest.mark.parametrize(
    "text",
    [
        "No order 7 for ada@shop.invalid at http://shop.invalid:8080/users/ada@shop.invalid",
        "Invalid token: expected a number. The password is too short. key=order-7 max_tokens=5",
        "Unexpected token: 'from' at http://shop.invalid:8080?user=ada@shop.invalid",
    ],
)
def test_ordinary_words_stay(text):
    assert masked(text) == text


@pytest.mark.parametrize("kind", [ConnectionError, OutcomeUnknown])
async def test_a_tools_error_reaches_the_model_the_store_and_the_log_masked(start, emulator, caplog, kind):
    def look_up():
        raise kind(f"cannot reach {URL}") from OSError(URL)

    runtime = await start(Agent("a", tools=[look_up]), play=script(a=[call("look_up"), "Sorry."]))
    chat = runtime.conversation()
    await chat.send("go")
    assert "cannot reach postgresql://app:[hidden]@db:5432/shop" in emulator.requests[-1].last.text
    assert "hunter2" not in f"{await chat.export()} {caplog.text}"
    assert ("in look_up" in caplog.text) == (kind is ConnectionError)


async def test_an_error_of_other_user_code_is_masked_too(start, caplog):
    def instructions(ctx):
        raise ConnectionError(URL)

    runtime = await start(Agent("a", instructions=instructions))
    with pytest.raises(TurnFailed, match=r"app:\[hidden\]@db"):
        await runtime.conversation().send("go")
    assert "app:[hidden]@db" in caplog.text and "hunter2" not in caplog.text
