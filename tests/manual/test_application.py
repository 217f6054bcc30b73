"""The samples of docs/application.md, and mistakes with them, under the real servers and on Ray."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import celery
import httpx2
import pytest
import ray
from helpers import until
from postgres_server import Postgres
from samples import samples

from callboard import Agent, BlockingRuntime, NotFound, StoreError, Team
from callboard.cli.teams import load_team
from callboard.cluster.lifecycle.environment import EMBEDDED_SETTINGS, TOKEN
from callboard.cluster.on_ray import embedded
from callboard.cluster.on_ray.host import RayHost
from callboard.testing import Emulator, call

pytestmark = pytest.mark.slow

OPENED_ON_IMPORT = """
import agents
from desk import team
from callboard import BlockingRuntime

opened = BlockingRuntime(team, store="preloaded.db").__enter__()
agents.runtime = lambda: opened
from flask_app import app
"""
RUN_IN_A_TASK = """
from desk import team
from tasks import app

@app.task
def run(customer):
    return team.run("Hi", data={"customer": customer}, store=f"{customer}.db").text
"""
COURIER = """
import os, pathlib
from callboard import Agent, Team

def list_orders():
    assert "_ray_pkg_" in os.getcwd()
    return os.environ["MOTTO"] + " " + pathlib.Path("motto.txt").read_text()

team = Team(Agent("courier", tools=[list_orders]), model="any")
"""


def play(request):
    return f"{request.last.text} {len(request.texts('result'))}" if request.results else call("list_orders")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The samples as files, with their team deployed on this process's embedded Ray."""
    folder = tmp_path_factory.mktemp("application")
    for sample in samples("docs/application.md"):
        named = re.match(r"# (\w+\.py)\n", sample)
        (folder / (named[1] if named else "script.py")).write_text(sample)
    with Emulator(play) as emulator, pytest.MonkeyPatch.context() as patch:
        asyncio.run(RayHost(None).open())
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        patch.setenv("OPENAI_BASE_URL", emulator.base_url)
        patch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
        # The embedded Ray stands in for a cluster here, so other programs need its settings.
        for name, value in {**EMBEDDED_SETTINGS, TOKEN: embedded._token()}.items():
            patch.setenv(name, value)
        BlockingRuntime(load_team("desk.py"), store="deployed.db", pass_env=["OPENAI_BASE_URL"]).deploy()
        del sys.modules["desk"]
        yield folder
        BlockingRuntime.down("desk")
        with pytest.raises(NotFound, match="desk"):
            BlockingRuntime.attach("desk").__enter__()


@contextmanager
def running(folder, command, **environment):
    """Gives a function that reads the program's output so far."""
    log = folder / "output.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *command.split()],
            env=os.environ | environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield log.read_text
    finally:
        process.terminate()
        try:
            process.wait(25)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print(log.read_text())


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


async def post(port, path, **body):
    async def attempt():
        # A connection for each request, so that any worker may take it.
        with suppress(httpx2.ConnectError):
            async with httpx2.AsyncClient(timeout=90, trust_env=False) as client:
                return await client.post(f"http://127.0.0.1:{port}{path}", **body)

    return await until(attempt)


async def hold_conversations(port, name):
    """Several at once. The number in each answer counts the turns that its conversation has had."""
    customers = [f"{name}{n}" for n in range(6)]
    for turn in (1, 2):
        answers = await asyncio.gather(*(post(port, f"/chat/{one}?text=Hi") for one in customers))
        assert [one.json()["text"] for one in answers] == [
            f'["An order of {one}"] {turn}' for one in customers
        ]


def test_the_script_runs_a_team_from_two_threads(folder):
    program = "from script import replies; print([reply.text for reply in replies])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout.count("An order of a guest"), done.stderr) == (2, "")


def test_the_report_reads_the_store_of_a_team_that_runs(folder):
    with BlockingRuntime(load_team("desk.py"), address="inline") as runtime:
        del sys.modules["desk"]
        runtime.conversation("reported").send("Hi")
        done = subprocess.run([sys.executable, "report.py"], capture_output=True, text=True)
        assert (done.stdout.splitlines()[0], done.stderr) == ("reported 2", "")


async def test_uvicorn_with_a_runtime_of_its_own_takes_one_worker_and_says_so(folder, port):
    with running(folder, f"uvicorn fastapi_app:app --port {port} --workers 2") as output:
        await until(lambda: "Runtime.attach(name)" in output())
    with running(folder, f"uvicorn fastapi_app:app --port {port}"):
        await hold_conversations(port, "alone")


async def test_uvicorn_workers_attach(folder, port):
    sample = (folder / "fastapi_app.py").read_text()
    (folder / "attached_app.py").write_text(sample.replace("Runtime(team)  # With several workers: ", ""))
    with running(folder, f"uvicorn attached_app:app --port {port} --workers 2") as output:
        await until(lambda: output().count("startup complete") == 2)
        await hold_conversations(port, "uvicorn")
    assert "Traceback" not in output()


async def test_gunicorn_workers_attach_after_the_fork(folder, port):
    command = f"gunicorn flask_app:app --bind 127.0.0.1:{port} --workers 2 --threads 3 --preload"
    with running(folder, command, HOME=str(folder)) as output:
        await hold_conversations(port, "gunicorn")
    assert "Traceback" not in output()


async def test_a_runtime_that_gunicorn_preloaded_is_refused_in_its_workers(folder, port):
    (folder / "preloaded.py").write_text(OPENED_ON_IMPORT)
    command = f"gunicorn preloaded:app --bind 127.0.0.1:{port} --workers 2 --preload"
    with running(folder, command, HOME=str(folder)) as output:
        assert (await post(port, "/chat/ada?text=Hi")).status_code == 500
        assert "leave out --preload" in output()


@contextmanager
def celery_worker(folder, module):
    broker, backend = (f"{kind}+sqlite:///{folder}/{module}-{kind}.sqlite" for kind in ("sqla", "db"))
    client = celery.Celery(broker=broker, backend=backend, set_as_current=False)
    client.AsyncResult("none").state  # noqa: B018 - makes the tables, for which the children would race
    command = f"celery --app {module} worker --pool prefork --concurrency 2 --without-mingle --without-gossip"
    with client, running(folder, command, CELERY_BROKER_URL=broker, CELERY_RESULT_BACKEND=backend):
        yield client


def test_celerys_prefork_pool_attaches_and_a_task_that_comes_again_takes_no_new_turn(folder):
    with celery_worker(folder, "tasks") as client:
        for _ in range(2):
            sent = [client.send_task("tasks.answer", (name, "Hi"), task_id=name) for name in "abcd"]
            assert [one.get(90) for one in sent] == [f'["An order of {name}"] 1' for name in "abcd"]
            for one in sent:
                one.forget()


def test_celerys_prefork_pool_can_start_a_ray_in_each_child(folder):
    (folder / "own_ray.py").write_text(RUN_IN_A_TASK)
    with celery_worker(folder, "own_ray") as client:
        sent = [client.send_task("own_ray.run", (name,)) for name in "xyz"]
        assert [one.get(120) for one in sent] == [f'["An order of {name}"] 1' for name in "xyz"]


async def test_serve_passes_variables_and_files_to_a_clusters_actors(folder, port):
    (folder / "motto.txt").write_text("shipped")
    (folder / "courier.py").write_text(COURIER)
    token = "staff-token-0123456789"
    options = "--pass-env OPENAI_BASE_URL --pass-env MOTTO --ship motto.txt"
    with running(
        folder,
        f"callboard serve courier.py --port {port} --address auto {options}",
        MOTTO="passed",
        CALLBOARD_STAFF_TOKEN=token,
    ):
        answer = await post(
            port,
            "/api/conversations/c/messages",
            json={"text": "Hi"},
            headers={"authorization": f"Bearer {token}"},
        )
    assert answer.json()["text"] == "passed shipped 1"


def test_a_worker_that_another_has_fenced_off_in_postgresql_says_what_to_do(emulator):
    team = Team(Agent("desk"), model=emulator.model())
    with (
        Postgres() as postgres,
        BlockingRuntime(team, address="inline", store=postgres.url()) as first,
        BlockingRuntime(team, address="inline", store=postgres.url()),
        pytest.raises(StoreError, match=r"taken over.*Runtime\.attach"),
    ):
        first.conversation().send("Hi")
