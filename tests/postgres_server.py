"""A throwaway PostgreSQL server. It listens only on a Unix socket, which network namespaces can reach too."""

import os
import shutil
import subprocess
import tempfile
from itertools import count
from pathlib import Path

from helpers import missing

PASSWORD = "s3cret-of-the-tests"


def _programs() -> Path:
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not found:
        missing("PostgreSQL's server programs are not installed. .ci/postgres installs them.")
    return Path(found).resolve().parent


class Postgres:
    def __enter__(self):
        self._bin = _programs()
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        self._names = count()
        self.folder = Path(tempfile.mkdtemp(prefix="callboard-pg-", dir="/tmp"))  # A socket's path is short.
        (self.folder / "password").write_text(PASSWORD)
        for path in (self.folder, self.folder / "password") if self._user else ():
            shutil.chown(path, self._user)
        self._run("initdb", "-U", "tester", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        if (self.folder / "data/postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        command = [self._bin / program, "-D", "data", *arguments]
        ran = subprocess.run(command, cwd=self.folder, user=self._user, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr

    def start(self):
        self._run("pg_ctl", "-l", "log", "-o", f"-k {self.folder} -c listen_addresses=''", "start")

    def stop(self, mode="fast"):
        self._run("pg_ctl", "-m", mode, "stop")

    def url(self, database="postgres"):
        return f"postgresql://tester:{PASSWORD}@/{database}?host={self.folder}"

    def new_database(self):
        import psycopg

        name = f"test_{next(self._names)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)
