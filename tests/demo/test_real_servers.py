"""The converted model really works, on both servers."""

import json

import openai
import pytest

from callboard.demo.llama import find_server, serve
from callboard.messages.errors import CallboardError

pytestmark = pytest.mark.slow

LOOK_UP = {
    "name": "look_up_invoice",
    "description": "Look up an invoice by its number.",
    "parameters": {"type": "object", "properties": {"invoice": {"type": "string"}}, "required": ["invoice"]},
}


@pytest.fixture(params=["running_model", "wheel_model"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def client(model):
    with openai.OpenAI(base_url=model.base_url, api_key="unused", max_retries=0) as client:
        yield client


def test_model_calls_a_tool(model, client):
    reply = client.chat.completions.create(
        model=model.name,
        messages=[{"role": "user", "content": "Look up invoice 1041."}],
        tools=[{"type": "function", "function": LOOK_UP}],
        extra_body=model.settings,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (LOOK_UP["name"], {"invoice": "1041"})


def test_model_answers_on_the_responses_api(model, client):
    reply = client.responses.create(
        model=model.name, input="What is the capital of France?", extra_body=model.settings
    )
    assert "Paris" in reply.output_text


def test_output_cap_holds_on_the_responses_api_too(model, client):
    assert "max_tokens" in model.settings
    reply = client.responses.create(
        model=model.name, input="Describe Paris.", extra_body={**model.settings, "max_tokens": 3}
    )
    assert reply.usage.output_tokens == 3


@pytest.mark.parametrize("server", ["first on PATH", "wheel"])
def test_damaged_weights_are_named(local_extra, server, tmp_path, monkeypatch, capfd):
    if server == "wheel":
        monkeypatch.setenv("PATH", "")
    weights = tmp_path / "damaged.gguf"
    weights.write_bytes(b"not a model")
    with (
        pytest.raises(CallboardError, match="stopped while starting") as caught,
        serve(find_server(), weights),
    ):
        pass
    assert f"delete {weights}" in str(caught.value)
    assert capfd.readouterr() == ("", "")
