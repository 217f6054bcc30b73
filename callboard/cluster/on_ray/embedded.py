"""A private Ray for this process: on loopback only, behind a token, and contacting nobody.

Ray has no public switch for some of this. Every override of its private parts is in this file, and only
the version in which they were checked is started. Other versions can be joined.
"""

import atexit
import faulthandler
import functools
import logging
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray._private import ray_constants, services, worker
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from callboard.cluster.lifecycle.environment import EMBEDDED_SETTINGS, TOKEN
from callboard.cluster.on_ray import helper_stand_in
from callboard.messages.errors import ClusterError

RAY_VERSION = "2.61"
_QUICK_DEATHS = {
    "timeout_ms_task_wait_for_death_info": 0,  # Else a death takes a second to show.
    "kill_worker_timeout_milliseconds": 500,  # Else a stopped process is given five seconds to exit.
    "enable_pipe_based_agent_to_parent_health_check": True,  # So the helpers' stand-ins end with the node.
}
# Statistics that nothing here reads, and chores that matter between nodes or for large objects.
_QUIET_IDLING = {
    "event_stats": False,
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "io_context_event_loop_lag_collection_interval_ms": -1,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
    "report_worker_backlog_interval_ms": 10_000,
    "raylet_report_resources_period_milliseconds": 1_000,
    "raylet_check_gc_period_milliseconds": 1_000,
    "object_manager_timer_freq_ms": 1_000,
    "local_fs_monitor_interval_ms": 2_000,
    "memory_monitor_refresh_ms": 1_000,
    "kill_idle_workers_interval_ms": 1_000,
}
# At Ray's 15, an actor gets a thirtieth of a core that it shares with any busy program.
_USUAL_PRIORITY = {"worker_niceness": 0}
_STANDARD_ERROR = 2
_HELPERS = (ray_constants.PROCESS_TYPE_DASHBOARD_AGENT, ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT)


def start() -> None:
    """Call from a thread that lasts as long as the process: Ray's processes die with that thread."""
    if ray.__version__.split(".")[:2] != RAY_VERSION.split("."):
        raise ClusterError(
            f"Callboard starts its own Ray only with Ray {RAY_VERSION}, and {ray.__version__} is installed. "
            f'Run: pip install "ray=={RAY_VERSION}.*". Or keep this Ray, and give the address of a cluster '
            'that runs it, or address="inline".'
        )
    # Listen on loopback only. Ray read its variable for this when it was imported.
    ray_constants.ENABLE_RAY_CLUSTER = False
    folder = _private_folder()
    atexit.register(_clean_up, folder, os.getpid())
    try:
        with (
            _private_settings(),
            # It asks cloud metadata addresses where it runs, whatever the settings.
            _replaced(Node, "start_api_server", _do_nothing),
            # One node needs no autoscaler, and actors forward their own logs. Both would slow the start.
            _replaced(Node, "start_monitor", _do_nothing),
            _replaced(Node, "start_log_monitor", _do_nothing),
            # The two helper processes cannot be turned off, and each takes ten times its stand-in's memory.
            _replaced(services, "_build_python_executable_command_memory_profileable", _python_for),
        ):
            init(
                address="local",
                include_dashboard=False,
                object_store_memory=256 << 20,
                _temp_dir=os.path.join(folder, "ray"),  # Ray opens its own folder to everyone.
                _system_config=_QUICK_DEATHS | _QUIET_IDLING | _USUAL_PRIORITY,
            )
    except Exception as error:
        raise ClusterError(f"The embedded Ray did not start: {error}") from None


@contextmanager
def _private_settings() -> Iterator[None]:
    """Ray reads them once, as it starts. They are not for the user's code or the programs that it runs."""
    settings = {**EMBEDDED_SETTINGS, TOKEN: _token()}
    names = {*settings, "PYTHONBREAKPOINT"}  # Ray sets that one itself.
    earlier = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(settings)
    try:
        AuthenticationTokenLoader.instance().reset_cache()  # An earlier Ray of the user's may have filled it.
        yield
    finally:
        for name in names - earlier.keys():
            os.environ.pop(name, None)
        os.environ.update(earlier)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Raises if Ray no longer has that name, since an override without effect must not pass unnoticed."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _python_for(component: str, *_: object) -> list[str]:
    """How the command of one of Ray's own Python processes begins."""
    return [sys.executable, *(("-I", "-S", helper_stand_in.__file__) if component in _HELPERS else ("-u",))]


@functools.cache
def _token() -> str:
    """One for the process, since parts of Ray keep the first that they read."""
    return secrets.token_hex(32)


def init(**options: Any) -> None:
    """`ray.init`, for a process whose standard output and standard error belong to another program."""

    def log(notice: dict[str, Any], ignore_prefix: bool) -> None:
        logging.getLogger("callboard.ray").info("%s", "\n".join(notice["lines"]))

    # Ray would print a paragraph about every actor's death, even without `log_to_driver`.
    worker.print_to_stdstream = log  # type: ignore[assignment]
    # Under `uv run`, Ray would upload the folder, .env and all. It read this variable when it was imported.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    # Else an orderly SIGTERM prints what looks like a crash. This too was read on import.
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    with ExitStack() as undo:
        if not faulthandler.is_enabled():
            # Else Ray enables it on `sys.stderr`, and fails where that is no real file, as under Celery.
            faulthandler.enable(_STANDARD_ERROR)
            undo.callback(faulthandler.disable)
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)


def _private_folder() -> str:
    # Ray puts Unix sockets in here, whose whole path may have only about 100 bytes.
    usual = tempfile.gettempdir()
    return tempfile.mkdtemp(
        prefix="callboard-", dir=usual if len(usual) < 16 or not os.path.isdir("/tmp") else "/tmp"
    )


def _clean_up(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        ray.shutdown()
        shutil.rmtree(folder, ignore_errors=True)
