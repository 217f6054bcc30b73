"""Starting and ending the server. A script plays llama-server, so these tests need no model."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from callboard.demo.llama import find_server, local_model, serve
from callboard.demo.weights import weights_path
from callboard.messages.errors import CallboardError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals and scripts")]

HEALTHY = """
import http.server, os, sys
assert "LLAMA_API_KEY" not in os.environ
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
print("chatter", flush=True)
host, port = (sys.argv[sys.argv.index(option) + 1] for option in ("--host", "--port"))
http.server.HTTPServer((host, int(port)), Health).serve_forever()
"""

OWNER = """
import os, sys
from callboard.demo.llama import local_model
with local_model():
    if "fork" in sys.argv and os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    print("serving", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def install_server(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path))
    weights_path().touch()

    def install(source, interpreter=sys.executable):
        program = tmp_path / "llama-server"
        program.write_text(f"#!{interpreter}\n{source}")
        program.chmod(0o755)

    return install


@pytest.fixture
def start_owner(install_server):
    install_server(HEALTHY)
    with ExitStack() as stack:

        def start(*arguments):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            owner = subprocess.Popen([sys.executable, "-c", OWNER, *arguments], process_group=0, **pipes)
            stack.enter_context(owner)
            assert owner.stdout.readline() == b"serving\n"
            return owner

        yield start


def server_and_watcher(owner_pid):
    """The processes under an owner that run the server of the current test."""
    server, watcher = (
        process
        for process in psutil.Process(owner_pid).children(recursive=True)
        if is_alive(process) and str(weights_path()) in process.cmdline()
    )
    return server, watcher


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_the_end_of(*processes):
    """Bounded by the suite's timeout."""
    while any(map(is_alive, processes)):
        time.sleep(0.02)


def test_server_is_quiet_on_loopback_and_ends_with_the_block(install_server, monkeypatch, capfd):
    install_server(HEALTHY)
    monkeypatch.setenv("LLAMA_API_KEY", "meant for another server")
    with local_model() as model:
        server, watcher = server_and_watcher(os.getpid())
        (address,) = (c.laddr for c in server.net_connections() if c.status == psutil.CONN_LISTEN)
        assert address.ip == "127.0.0.1"
        assert model.base_url == f"http://127.0.0.1:{address.port}/v1"
    assert not is_alive(server)
    wait_for_the_end_of(watcher)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_server_ends_with_its_owner(start_owner, name):
    owner = start_owner()
    processes = server_and_watcher(owner.pid)
    os.killpg(owner.pid, getattr(signal, name))
    wait_for_the_end_of(*processes)


def test_server_ends_with_its_owner_though_a_fork_lives_on(start_owner):
    owner = start_owner("fork")
    processes = server_and_watcher(owner.pid)
    owner.kill()
    wait_for_the_end_of(*processes)


def test_server_ends_with_the_block_though_its_watcher_was_killed(install_server):
    install_server(HEALTHY)
    with local_model():
        server, watcher = server_and_watcher(os.getpid())
        watcher.kill()
    assert not is_alive(server)


def test_ctrl_c_at_the_terminal_reaches_only_the_owner(start_owner):
    owner = start_owner()
    assert owner.pid not in {os.getpgid(process.pid) for process in server_and_watcher(owner.pid)}


def test_server_that_dies_at_the_start_is_quoted(install_server):
    install_server("raise SystemExit('out of memory')")
    with pytest.raises(CallboardError, match=r"(?s)with status 1\b.*out of memory"), local_model():
        pass


def test_server_that_cannot_be_run_is_reported(install_server, tmp_path):
    install_server("", interpreter=tmp_path / "missing")
    with pytest.raises(CallboardError, match=r"(?s)stopped while starting.*No such file"), local_model():
        pass


def test_server_that_never_answers_is_given_up(install_server):
    install_server("import signal; signal.pause()")
    with (
        pytest.raises(CallboardError, match="did not answer"),
        serve(find_server(), weights_path(), timeout=0),
    ):
        pass


def test_missing_server_names_the_extra_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(CallboardError, match=r'needs a server.*pip install "\.\[local\]"'), local_model():
        pass
    assert not (tmp_path / "cache").exists()
