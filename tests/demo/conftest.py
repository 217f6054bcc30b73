"""The real local model. Where a piece is missing its tests are skipped, except in CI, where they fail."""

import importlib.util
import os
import shutil
from contextlib import ExitStack

import pytest
from helpers import missing

from callboard.demo.llama import local_model
from callboard.demo.weights import ensure_weights, weights_path
from callboard.team.checks import install_extra


@pytest.fixture(scope="session")
def local_extra():
    for module in ("gguf", "huggingface_hub", "xllamacpp"):
        if not importlib.util.find_spec(module):
            missing(f"{module} is missing. {install_extra('local')}")


@pytest.fixture(scope="session")
def real_weights():
    if not (weights_path().is_file() or os.environ.get("CI")):
        pytest.skip("The local model is not cached, and tests do not download it unasked. Run: make demo")
    return ensure_weights()


@pytest.fixture(scope="session")
def running_model(real_weights):
    """The model on `llama-server`."""
    if not shutil.which("llama-server"):
        missing('llama-server is not on PATH. Try PATH="$(.ci/llama):$PATH"')
    with local_model() as model:
        yield model


@pytest.fixture(scope="session")
def wheel_model(local_extra, real_weights):
    """The model on the server in the `local` extra."""
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", "")
            model = stack.enter_context(local_model())
        yield model
