"""Loading the dumps of stores that released versions wrote."""

import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg


def load_sample(store, name):
    """`<name>.sql` is for a file, and `<name>.pg.sql` for PostgreSQL."""
    folder = Path(__file__).parent
    if "://" in str(store):
        with psycopg.connect(store) as db:
            db.execute((folder / f"{name}.pg.sql").read_bytes())
    else:
        with closing(sqlite3.connect(store)) as db:
            db.executescript((folder / f"{name}.sql").read_text())
