"""Fetching and caching, with the real Hugging Face client against a hub on loopback that has a tiny model."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from callboard.demo.download import REVISION, TENSORS
from callboard.demo.weights import ensure_weights, weights_path
from callboard.messages.errors import CallboardError

pytestmark = pytest.mark.slow

posix_only = pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals and limits")


def tiny_model():
    sizes = "num_hidden_layers max_position_embeddings hidden_size intermediate_size num_attention_heads"
    scales = "attention_multiplier embedding_multiplier residual_multiplier logits_scaling"
    rest = "num_key_value_heads rope_theta rms_norm_eps bos_token_id eos_token_id pad_token_id"
    config = dict.fromkeys(f"{sizes} {scales} {rest}".split(), 1) | {"vocab_size": 2}
    tokenizer = {"model": {"vocab": {"a": 0, "aa": 1}, "merges": [["a", "a"]]}, "added_tokens": []}
    ones = b"\x80\x3f" * 2 * 4096
    embeddings = {"dtype": "BF16", "shape": [2, 4096], "data_offsets": [0, len(ones)]}
    index = json.dumps({"model.embed_tokens.weight": embeddings}).encode()
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "chat_template.jinja": b"{{ messages }}",
        TENSORS: len(index).to_bytes(8, "little") + index + ones,
    }


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.server.requests[self.command, name].append(self.headers)
        content = self.server.files.get(name)
        self.send_response(403 if content is None else 200)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return name

    def do_GET(self):
        name = self.do_HEAD()
        if name == TENSORS:
            self.server.downloading.set()
            self.server.may_finish.wait()
        with suppress(ConnectionError):
            self.wfile.write(self.server.files.get(name, b""))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(local_extra, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        hub.files, hub.requests = tiny_model(), defaultdict(list)
        hub.downloading, hub.may_finish = threading.Event(), threading.Event()
        hub.may_finish.set()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hugging-face"))
        monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path / "cache"))
        for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.may_finish.set()
        hub.shutdown()


def fetch_in_another_process(first="pass"):
    code = f"from callboard.demo.weights import ensure_weights; {first}; ensure_weights()"
    return subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True)


def cached():
    return [path for path in weights_path().parent.iterdir() if path.suffix != ".lock"]


def test_model_is_converted_and_the_download_discarded(hub, tmp_path):
    import gguf

    weights = ensure_weights()
    assert cached() == [weights] and weights.parent == tmp_path / "cache"
    (tensor,) = gguf.GGUFReader(weights).tensors
    assert tensor.name == "token_embd.weight"
    assert gguf.dequantize(tensor.data, tensor.tensor_type) == pytest.approx(1, abs=0.01)


def test_cached_model_needs_neither_network_nor_extra(hub, monkeypatch):
    weights = ensure_weights()
    hub.requests.clear()
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert ensure_weights() == weights
    assert not hub.requests


def test_hub_is_asked_for_the_files_only_and_gets_no_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    ensure_weights()
    assert {name for _, name in hub.requests} == set(hub.files)
    assert not any("Authorization" in headers for sent in hub.requests.values() for headers in sent)


def test_two_processes_download_once(hub):
    hub.may_finish.clear()
    first = fetch_in_another_process()
    hub.downloading.wait()
    second = fetch_in_another_process()
    assert "Waiting for another process" in second.stderr.readline()
    hub.may_finish.set()
    for process in (first, second):
        _, errors = process.communicate()
        assert process.returncode == 0, errors
    assert len(hub.requests["GET", TENSORS]) == 1
    assert cached() == [weights_path()]


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_interrupted_download_does_not_spoil_the_next(hub, name):
    hub.may_finish.clear()
    process = fetch_in_another_process()
    hub.downloading.wait()
    process.send_signal(getattr(signal, name))
    process.communicate()  # The downloader shares the pipe, so this returns only once it has ended too.
    assert not weights_path().exists()
    if name == "SIGINT":
        assert cached() == []
    hub.may_finish.set()
    ensure_weights()
    assert cached() == [weights_path()]


def test_refused_download_says_what_to_do(hub, capfd):
    del hub.files[TENSORS]
    with pytest.raises(CallboardError, match=r"Could not download.*403.*HF_ENDPOINT"):
        ensure_weights()
    assert cached() == []
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "content", [b"<html>Sign in to this network</html>", tiny_model()[TENSORS][:-2]], ids=len
)
def test_damaged_download_is_discarded(hub, content):
    hub.files[TENSORS] = content
    with pytest.raises(CallboardError, match="damaged"):
        ensure_weights()
    assert cached() == []


def test_full_disk_is_noticed_before_the_download(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=200 * 10**6))
    with pytest.raises(CallboardError, match=r"only 200 MB are free.*CALLBOARD_CACHE"):
        ensure_weights()
    assert not hub.requests


@posix_only
def test_disk_that_fills_during_the_download_is_not_blamed_on_the_network(hub, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # The limit would cut bytecode files short.
    process = fetch_in_another_process("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (8192, 8192))")
    _, errors = process.communicate()
    assert "CallboardError: Cannot keep the local model" in errors
    assert hub.downloading.is_set() and cached() == []


def test_cache_that_cannot_be_made_names_the_setting(hub):
    weights_path().parent.touch()
    with pytest.raises(CallboardError, match="set CALLBOARD_CACHE"):
        ensure_weights()


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(CallboardError, match=r'gguf.*pip install "\.\[local\]"'):
        ensure_weights()
