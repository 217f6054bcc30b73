"""A throwaway PostgreSQL server. It listens only on a Unix socket, which network namespaces can reach too."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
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
    def __init__(self, primary=None):
        """With `primary`, it is a streaming replica of that server."""
        self._primary = primary

    def __enter__(self):
        self._bin = _programs()
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        self._names = count()
        self.folder = Path(tempfile.mkdtemp(prefix="callboard-pg-", dir="/tmp"))  # A socket's path is short.
        (self.folder / "password").write_text(PASSWORD)
        for path in (self.folder, self.folder / "password") if self._user else ():
            shutil.chown(path, self._user)
        if self._primary:
            self._run("pg_basebackup", "-d", self._primary.url(), "-R", "-N", "--checkpoint=fast")
        else:
            self._run(
                "initdb", "-U", "tester", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "-N"
            )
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

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchone()[0] if cursor.description else None

    def new_database(self, options=""):
        name = f"test_{next(self._names)}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def fall_behind(self):
        """A replica gets all that its primary has now, and nothing after that."""
        written = self._primary.execute("SELECT pg_current_wal_flush_lsn()::text")
        while not self.execute(f"SELECT pg_last_wal_replay_lsn() >= '{written}'"):
            time.sleep(0.02)
        self.execute("ALTER SYSTEM SET primary_conninfo = ''")
        self.execute("SELECT pg_reload_conf()")
        while self.execute("SELECT count(*) FROM pg_stat_wal_receiver"):
            time.sleep(0.02)

    def take_over(self):
        """The primary dies, and this replica is promoted."""
        self._primary.stop("immediate")
        self._run("pg_ctl", "promote")

    @contextmanager
    def pooled(self, url, connections):
        """Starts PgBouncer in transaction mode, and gives the URL that leads through it."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if not program:
            missing("PgBouncer is not installed. .ci/postgres installs it.")
        (self.folder / "users").write_text(f'"tester" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={self.folder}\n"
            f"[pgbouncer]\nunix_socket_dir = {self.folder}\nlisten_port = 6432\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            f"pool_mode = transaction\ndefault_pool_size = {connections}\nserver_round_robin = 1\n"
        )
        socket = self.folder / ".s.PGSQL.6432"
        socket.unlink(missing_ok=True)
        with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=self.folder, user=self._user) as pooler:
            try:
                while not socket.exists():
                    assert pooler.poll() is None, "PgBouncer did not start"
                    time.sleep(0.02)
                yield f"{url}&port=6432"
            finally:
                pooler.kill()


def new_store(request):
    """For a fixture whose parameter is "sqlite" or "postgres"."""
    if request.param == "sqlite":
        return str(request.getfixturevalue("tmp_path") / "store.db")
    return request.getfixturevalue("postgres").new_database()
