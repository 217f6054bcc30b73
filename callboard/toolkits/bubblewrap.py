"""The default sandbox. Bubblewrap decides what a command can see, and `bounded_process` what it can use."""

import asyncio
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from glob import glob
from pathlib import Path

from callboard.messages.errors import InvalidInput, TeamError
from callboard.messages.files.paths import ROOT
from callboard.team.checks import check_count, check_seconds, listed, mapped
from callboard.toolkits.bounded_process import Bounds, run_bounded
from callboard.toolkits.sandbox import CommandResult, Sandbox

_COMMAND_BYTES = 100_000
# Not all of /usr, since images often keep their application, and its secrets, in /usr/src.
_SYSTEM = [
    f"{prefix}/{name}"
    for prefix in ("", "/usr", "/usr/local")
    for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
]
_SETTINGS = ["alternatives", "ld.so.*", "localtime", "passwd", "group", "nsswitch.conf", "os-release"]
_SETTINGS += ["mime.types", "fonts", "python3*", "java*", "ssl/certs", "ssl/openssl.cnf", "ssl/cert.pem"]
_SETTINGS += ["pki/ca-trust", "pki/tls/certs", "protocols", "services"]
_HOSTS = b"127.0.0.1 localhost sandbox\n::1 localhost\n"
# Git commits nothing without an author, and a global setting would last for only one command.
_GIT = b"[user]\nname = Agent\nemail = agent@sandbox\n"
# If the machine runs short of memory, the kernel ends the command and not its agent.
_OUTSIDE = 'echo 1000 > /proc/self/oom_score_adj; exec nice "$@"'
# A shell is process 1, so that nothing is left once bubblewrap ends. The command is not, and takes signals.
_INSIDE = 'ulimit -c 0; "$0" -c "$1"; exit $?'
_REMEDY = (
    "Install bubblewrap 0.8 or newer (apt install bubblewrap, or from conda-forge). It needs Linux and user "
    "namespaces. On Ubuntu 24.04, allow them for bwrap in AppArmor, or set the sysctl "
    "kernel.apparmor_restrict_unprivileged_userns=0. In Docker, add --security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined. "
    "Or give Workspace(commands=...) a Sandbox of your own."
)


class Bubblewrap(Sandbox):
    """A command sees the files and the system's programs, and nothing else of the machine.

    Args:
        read_only: Further folders that it may read, each at its own path. Their `bin` is put on the PATH.
        network: Let it reach all that the machine can.
        env: Its variables. It inherits none.
        memory: Bytes, for all its processes together. Its `/tmp` holds as many again.
        processes: How many it may have at once. Each thread counts.
        disk: The bytes that its folder may hold while it runs.
        output: The bytes that it may print.
    """

    def __init__(
        self,
        *,
        read_only: Iterable[str | os.PathLike[str]] = (),
        network: bool = False,
        env: Mapping[str, str] | None = None,
        seconds: float = 120,
        memory: int = 2 * 2**30,
        processes: int = 512,
        disk: int = 2 * 2**30,
        output: int = 10 * 2**20,
    ) -> None:
        check_seconds("Bubblewrap: seconds", seconds)
        for name, bound in {"memory": memory, "processes": processes, "disk": disk, "output": output}.items():
            check_count(f"Bubblewrap: {name}", bound, least=1)
        if not isinstance(network, bool):
            raise TeamError(f"Bubblewrap: network must be True or False, not {network!r}.")
        self.read_only = [
            os.path.abspath(os.path.expanduser(one)) for one in listed("Bubblewrap: read_only", read_only)
        ]
        self.env = dict(mapped("Bubblewrap: env", env or {}))
        for name, value in self.env.items():
            if not isinstance(value, str) or "=" in name or "\0" in name + value:
                raise TeamError(
                    f"Bubblewrap: the variable {name!r} needs a plain name, and text as its value."
                )
        self.network, self.seconds = network, seconds
        self.bounds = Bounds(seconds, memory, processes, disk, output)

    def check(self) -> None:
        for folder in self.read_only:
            if not os.path.exists(folder):
                raise TeamError(f"Bubblewrap: the read-only folder {folder} is not on this machine.")
            if Path(tempfile.gettempdir()).resolve().is_relative_to(Path(folder).resolve()):
                raise TeamError(f"Bubblewrap: {folder} would show a command other conversations' files.")
        with tempfile.TemporaryDirectory() as folder:
            bounds = Bounds(seconds=60, memory=2**30, processes=64, disk=2**30, output=2**16)
            tried = self._run("true", Path(folder), {}, bounds, threading.Event())
        if tried.exit_code != 0:
            why = tried.stopped or tried.output.strip()
            raise TeamError(f"No command can be run, since the sandbox does not start ({why}). {_REMEDY}")

    async def run(self, command: str, folder: Path, read_only: Mapping[str, Path]) -> CommandResult:
        if "\0" in command or len(command.encode(errors="replace")) > _COMMAND_BYTES:
            raise InvalidInput(f"A command has at most {_COMMAND_BYTES:,} bytes, and no NUL. Write a script.")
        # A thread of its own, since the command dies with the thread that started it.
        thread, cancel = ThreadPoolExecutor(1, "callboard-command"), threading.Event()
        running = asyncio.wrap_future(
            thread.submit(self._run, command, folder, read_only, self.bounds, cancel)
        )
        thread.shutdown(wait=False)
        try:
            return await asyncio.shield(running)
        finally:
            cancel.set()
            await asyncio.wait([running])

    def _run(
        self, command: str, folder: Path, more: Mapping[str, Path], bounds: Bounds, cancel: threading.Event
    ) -> CommandResult:
        beside_python = os.path.dirname(sys.executable)
        if not (program := shutil.which("bwrap") or shutil.which("bwrap", path=beside_python)):
            raise TeamError(f"No command can be run, since the program bwrap is missing. {_REMEDY}")
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        with (
            tempfile.TemporaryFile() as hosts,
            tempfile.TemporaryFile() as git,
            tempfile.TemporaryFile() as variables,
        ):
            # Not as arguments, which every user of the machine can read.
            settings = (part for pair in self._variables().items() for part in ("--setenv", *pair))
            files = {hosts: _HOSTS, git: _GIT, variables: os.fsencode("\0".join(settings) + "\0")}
            for file, content in files.items():
                file.write(content)
                file.seek(0)
            arguments = [
                *("/bin/sh", "-c", _OUTSIDE, "sh", program),
                *("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
                *("--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"),
                *("--clearenv", "--args", str(variables.fileno())),
                *(["--share-net"] if self.network else ["--ro-bind-data", str(hosts.fileno()), "/etc/hosts"]),
                *("--ro-bind-data", str(git.fileno()), "/etc/gitconfig"),
                *self._mounts(folder, more, bounds.memory),
                *("--chdir", ROOT, shell, "-c", _INSIDE, shell, command),
            ]
            return run_bounded(arguments, [file.fileno() for file in files], folder, bounds, cancel)

    def _variables(self) -> dict[str, str]:
        programs = [f"{folder}/bin" for folder in (*self.read_only, "/usr/local", "/usr", "")]
        usual = {"PATH": ":".join(programs), "HOME": "/tmp", "LANG": "C.UTF-8", "TERM": "dumb"}
        return usual | self.env

    def _mounts(self, folder: Path, more: Mapping[str, Path], memory: int) -> Iterator[str]:
        yield from ("--proc", "/proc", "--dev", "/dev")
        for place in ("/tmp", "/dev/shm"):
            yield from ("--size", str(memory), "--tmpfs", place)
        names = [*_SETTINGS, *(("hosts", "resolv.conf") if self.network else ())]
        settings = (found for name in names for found in glob(f"/etc/{name}"))
        for place in (*_SYSTEM, *settings, *_with_interpreters(self.read_only)):
            if place in _SYSTEM and os.path.islink(place):
                yield from ("--symlink", os.readlink(place), place)
            elif os.path.exists(place):
                yield from ("--ro-bind", place, place)
        for seen_as, source in more.items():
            yield from ("--ro-bind", str(source), seen_as)
        yield from ("--bind", str(folder), ROOT)
        for place in ("/proc", "/dev", "/"):
            yield from ("--remount-ro", place)


def _with_interpreters(folders: Iterable[str]) -> Iterator[str]:
    """A virtual environment is of no use without the Python that it was made from."""
    for folder in folders:
        with suppress(OSError):
            for python in _interpreters_of(Path(folder)):
                installed = python.parent.parent
                if str(python.parent) not in _SYSTEM and not python.is_relative_to(folder):
                    is_whole = any(installed.glob("lib/python3*/os.py"))
                    yield from [f"{installed}/bin", f"{installed}/lib"] if is_whole else [str(python)]
        yield folder


def _interpreters_of(venv: Path) -> list[Path]:
    """Where its settings and its link say that Python is, and where those lead. Its own may be a copy."""
    settings, python = (venv / "pyvenv.cfg").read_text(errors="replace"), venv / "bin/python"
    named = [Path(home.strip(), "python3") for home in re.findall(r"(?m)^home *=(.+)", settings)]
    named += [python.parent / python.readlink()] if python.is_symlink() else []
    return list(dict.fromkeys(place for one in named if one.exists() for place in (one, one.resolve())))
