"""A private Ray for this process: on loopback only, behind a token, and contacting nobody.

Ray has no public switch for some of this, so its version is pinned and the private parts that are
overridden here are checked for first.
"""

import atexit
import functools
import logging
import os
import secrets
import shutil
import sys
import tempfile
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services, worker
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from callboard.cluster.on_ray import helper_stand_in
from callboard.messages.errors import ClusterError

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this means loopback on Linux too.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the folder, .env and all.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_READ_AT_IMPORT = ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
# The API server asks cloud metadata addresses where it runs, whatever the settings.
# The monitors only cost time.
_UNWANTED = ("start_api_server", "start_monitor", "start_log_monitor")
_QUICK_DEATHS = {
    "timeout_ms_task_wait_for_death_info": 0,  # Else a death takes a second to show.
    "kill_worker_timeout_milliseconds": 500,  # Else a stopped process is given five seconds to exit.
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
_PYTHON_FOR = "_build_python_executable_command_memory_profileable"
_HELPERS = (ray_constants.PROCESS_TYPE_DASHBOARD_AGENT, ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT)


def start() -> None:
    """Call from a thread that lasts as long as the process: Ray's processes die with that thread."""
    missing = [name for name in _UNWANTED if not hasattr(Node, name)]
    missing += [name for name in _READ_AT_IMPORT if not hasattr(ray_constants, name)]
    missing += [] if hasattr(services, _PYTHON_FOR) else [_PYTHON_FOR]
    if missing:
        raise ClusterError(
            f"Ray {ray.__version__} lacks {', '.join(missing)}, so it cannot be started privately. "
            "Install the version of Ray that Callboard asks for."
        )
    os.environ.update(_SETTINGS, RAY_AUTH_TOKEN=_token())
    AuthenticationTokenLoader.instance().reset_cache()  # An earlier Ray of the user's may have filled it.
    for name in _READ_AT_IMPORT:
        setattr(ray_constants, name, False)
    folder = _private_folder()
    atexit.register(_clean_up, folder, os.getpid())
    try:
        with (
            mock.patch.multiple(Node, **dict.fromkeys(_UNWANTED, lambda *_, **__: None)),  # type: ignore[call-overload]
            mock.patch.object(services, _PYTHON_FOR, _python_for),
        ):
            init(
                address="local",
                include_dashboard=False,
                object_store_memory=256 << 20,
                _temp_dir=os.path.join(folder, "ray"),  # Ray opens its own folder to everyone.
                _system_config=_QUICK_DEATHS | _QUIET_IDLING,
            )
    except Exception as error:
        raise ClusterError(f"The embedded Ray did not start: {error}") from None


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

    # Ray would print a paragraph about every actor's death.
    worker.print_to_stdstream = log  # type: ignore[assignment]
    with (
        # Its fault handler needs standard error to be a real file, which under Celery it is not.
        mock.patch.object(worker, "faulthandler"),
        # Else an orderly SIGTERM prints what looks like a crash.
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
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
