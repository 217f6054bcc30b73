"""Calls of a workspace's tools, and a look at what a store holds of files."""

import sqlite3
from contextlib import closing

from helpers import missing

from callboard import Bubblewrap, TeamError
from callboard.testing import call

PNG = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR" + bytes(range(256))


def read(path, **more):
    return call("read_file", path=path, **more)


def write(path, text):
    return call("write_file", path=path, text=text)


def edit(path, old, new):
    return call("edit_file", path=path, old=old, new=new)


def run(command):
    return call("run_command", command=command)


def results(request):
    return request.texts("result")


def need_sandbox():
    try:
        Bubblewrap().check()
    except TeamError as error:
        missing(str(error))


def stored_contents(store):
    """The bytes of every part of every file that the store still has, sorted."""
    if not str(store).startswith("postgres"):
        with closing(sqlite3.connect(store)) as database:
            return sorted(row[0] for row in database.execute("SELECT data FROM blobs"))
    import psycopg

    with psycopg.connect(store) as database:
        query = (
            "SELECT table_schema, table_name FROM information_schema.tables WHERE table_name LIKE '%blobs'"
        )
        schema, table = database.execute(query).fetchone()
        return sorted(row[0] for row in database.execute(f'SELECT data FROM "{schema}"."{table}"'))
