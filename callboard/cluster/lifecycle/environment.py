"""Makes an actor's process behave like part of the caller's: its environment, its imports, its terminal."""

import asyncio
import io
import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self

from callboard.cluster.lifecycle.heartbeats import LogLine
from callboard.messages.codec import Codec
from callboard.messages.values import Value, well_formed

_KEPT_LINES = 2_000
_RAYS_OWN = (b"RAY_", b"CUDA_VISIBLE_DEVICES")
TOKEN = "RAY_AUTH_TOKEN"
EMBEDDED_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this means loopback on Linux too.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the folder, .env and all.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
"""What the embedded Ray is started with, beside its token. Its workers inherit them."""


class Environment(Value):
    """Carried in a call's arguments, and so never written anywhere. Bytes, since paths need not be text."""

    log_levels: dict[str, int]
    environment: dict[bytes, bytes]
    folder: bytes | None = None
    """Set when the actor shares the caller's machine, and then `environment` is the whole of it."""
    import_path: tuple[bytes, ...] = ()

    @classmethod
    def capture(cls, *, same_machine: bool, names: Iterable[str] = ()) -> Self:
        loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
        levels = {one.name: one.level for one in loggers if isinstance(one, logging.Logger) and one.level}
        passed = (
            os.environ if same_machine else {name: os.environ[name] for name in names if name in os.environ}
        )
        return cls(
            log_levels={name: level for name, level in levels.items() if name.partition(".")[0] != "ray"},
            environment={os.fsencode(name): os.fsencode(value) for name, value in passed.items()},
            folder=os.getcwdb() if same_machine else None,
            import_path=tuple(os.fsencode(os.path.abspath(path)) for path in sys.path)
            if same_machine
            else (),
        )

    def enter(self) -> None:
        if self.folder is not None:
            # Ray's workers have the environment of the moment at which Ray started, which may be long past.
            for name in [name for name in os.environ if not os.fsencode(name).startswith(_RAYS_OWN)]:
                if os.fsencode(name) not in self.environment:
                    del os.environ[name]
            for name in (TOKEN, *EMBEDDED_SETTINGS):  # Ray has read these. Tools get the caller's own.
                os.environ.pop(name, None)
            with suppress(OSError):
                os.chdir(self.folder)
            sys.path[:] = dict.fromkeys([*map(os.fsdecode, self.import_path), *sys.path])
        else:
            with suppress(FileNotFoundError):  # The folder in which the node was started may be gone.
                # Ray puts the launcher's own folders first, where a node may have an older copy of the code.
                if "_ray_pkg_" in (shipped := os.getcwd()):
                    sys.path.insert(0, shipped)
        for key, value in self.environment.items():
            if not (key.startswith(_RAYS_OWN) and os.fsdecode(key) in os.environ):
                os.environ[os.fsdecode(key)] = os.fsdecode(value)
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)


ENVIRONMENT: Codec[Environment] = Codec(Environment)


def variables_of(environment: bytes | None) -> dict[bytes, bytes]:
    return ENVIRONMENT.unpack(environment).environment if environment else {}


class LogForwarder(logging.Handler):
    """Collects this process's log records and printed text, for the next heartbeat to carry."""

    def __init__(self, wake: asyncio.Event) -> None:
        super().__init__()
        self._lines: deque[LogLine] = deque(maxlen=_KEPT_LINES)
        self._wake = wake
        self._loop = asyncio.get_running_loop()

    def install(self) -> None:
        logging.root.addHandler(self)
        sys.stdout = _Printed(lambda text: self._add(LogLine(text=text)))
        sys.stderr = _Printed(lambda text: self._add(LogLine(text=text, level=logging.ERROR)))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._add(
                LogLine(text=well_formed(self.format(record)), logger=record.name, level=record.levelno)
            )
        except Exception:
            self.handleError(record)

    def _add(self, line: LogLine) -> None:
        self._lines.append(line)
        if not self._wake.is_set():
            self._loop.call_soon_threadsafe(self._wake.set)

    def take(self) -> tuple[LogLine, ...]:
        return tuple(self._lines.popleft() for _ in range(len(self._lines)))


class _Printed(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, add: Callable[[str], None]) -> None:
        self._add = add

    def write(self, text: str) -> int:
        if text and not text.startswith((":task_name:", ":actor_name:", ":job_id:")):  # Ray's own markers.
            self._add(well_formed(text))
        return len(text)


def replay(lines: Iterable[LogLine], actor: str) -> None:
    """In the caller's process: say what an actor said."""
    for line in lines:
        if line.logger is None:
            with suppress(OSError, ValueError):
                print(line.text, end="", file=sys.stderr if line.level else sys.stdout, flush=True)
        else:
            record = logging.LogRecord(line.logger, line.level, "", 0, line.text, None, None)
            record.processName = actor
            logging.getLogger(line.logger).handle(record)
