import pickle
import subprocess
import sys
from typing import get_args

import pytest

from callboard.messages.errors import TeamError
from callboard.models.vendors import VENDORS
from callboard.team.model import Model, Retries, VendorName


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"api": "completions"}, "api must be one of .*not 'completions'"),
        ({"state": None}, "state must be one of .*not None"),
        ({"vendor": "llama"}, "llama.cpp"),
        ({"api": "chat", "state": "chain"}, "keeps no history"),
        ({"base_url": "localhost:8080"}, "http://"),
        ({"base_url": ""}, "http://"),
        ({"base_url": "http://localhost:port/v1"}, "malformed"),
        ({"base_url": "http://localhost/v1\n"}, "spaces"),
        ({"base_url": "http://localhost/v1/chat/completions"}, "must end before"),
        ({"settings": {"store": True}}, r"Model\(state"),
        ({"settings": {"previous_response_id": "resp_1"}}, r"Model\(state"),
        ({"settings": {"input": []}}, "'input' cannot be a setting"),
        ({"settings": {"stream": False}}, "always streams"),
        ({"settings": {"text": {"format": {}}}}, r"Agent\(output"),
        ({"settings": {"stop": {"a"}}}, "'stop' cannot be sent as JSON"),
        ({"settings": {"temperature": float("nan")}}, "'temperature' cannot be sent"),
        ({"settings": [("temperature", 0)]}, "must map names"),
        ({"fallback": "small"}, r"fallback=Model\('small'"),
        ({"max_concurrent": 0}, "max_concurrent"),
        ({"requests_per_minute": True}, "requests_per_minute"),
        ({"context_window": -1}, "context_window"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("inf")}, "timeout"),
        ({"retries": 3}, r"Retries\(attempts"),
    ],
)
def test_a_wrong_model_is_refused_at_construction(options, complaint):
    with pytest.raises(TeamError, match=complaint) as caught:
        Model("big", **options)
    assert "'big'" in str(caught.value)


@pytest.mark.parametrize("name", ["", "  ", None])
def test_a_model_needs_a_name(name):
    with pytest.raises(TeamError, match="needs a name"):
        Model(name)


@pytest.mark.parametrize("options", [{"attempts": 0}, {"first_wait": -1}, {"longest_wait": float("nan")}])
def test_retries_must_be_bounded_and_possible(options):
    with pytest.raises(TeamError, match=next(iter(options))):
        Retries(**options)


@pytest.mark.parametrize(
    "key", ["sk-proj-made-up", "gsk_" + "madeUp0" * 6, "abcdef0123456789" * 2, "AIzaMade_up"]
)
def test_a_key_in_place_of_its_variable_is_refused_and_not_repeated(key):
    with pytest.raises(TeamError, match="never the key") as caught:
        Model("big", api_key_env=key)
    assert key not in str(caught.value)


def test_a_model_is_a_value_that_shows_no_password():
    settings = {"text": {"verbosity": "low"}}
    url = "http://me:hunter2@localhost/v1"
    model = Model("big", base_url=url, api_key_env="TEAM_2_AZURE_OPENAI_API_KEY", settings=settings)
    settings["text"]["format"] = {}
    assert model.settings == {"text": {"verbosity": "low"}}
    assert {model} == {pickle.loads(pickle.dumps(model))}
    assert "hunter2" not in repr(model)


def test_every_vendor_that_can_be_named_is_described():
    assert set(get_args(VendorName)) == set(VENDORS)


@pytest.mark.slow
def test_the_vocabulary_and_history_do_not_import_the_openai_client():
    modules = "callboard.models.view, callboard.models.openai.history"
    code = f"import sys, {modules}; sys.exit('openai' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
