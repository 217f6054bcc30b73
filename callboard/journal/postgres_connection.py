"""From a store's URL to a connection that can be relied on: to the primary, and in UTF-8."""

from contextlib import suppress
from itertools import zip_longest
from typing import Any

import psycopg
from psycopg import conninfo

from callboard.messages.errors import StoreError

_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
    "application_name": "callboard",
}
_HOLD_ANY_TEXT = ("UTF8", "SQL_ASCII")
"""The second keeps the bytes that it is given."""


class Database:
    def __init__(self, url: str) -> None:
        try:
            given: dict[str, Any] = conninfo.conninfo_to_dict(url)
        except psycopg.Error:
            # The parser's own message quotes the URL, password and all.
            raise StoreError(
                "The store's URL is malformed. Write postgresql://user:password@host:port/database, "
                "and percent-encode special characters in the password."
            ) from None
        host, port, database = (given.get(key, "") for key in ("host", "port", "dbname"))
        if "@" in f"{host}{port}{database}":  # Then part of the password was taken for one of these.
            raise StoreError("The store's URL is malformed. Percent-encode @ and / in its password.")
        if not all(part.isdecimal() for part in port.split(",") if part):  # As in user:password, no host.
            raise StoreError("The store's URL is malformed: its port is not a number.")
        servers = zip_longest(host.split(","), port.split(","), fillvalue="")
        self.name = f"postgresql://{','.join(f'{h}:{p}' if p else h for h, p in servers)}/{database}"
        """For messages. Holds no password."""
        self._settings: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "UTF8"}

    def connect(self, *, read_only: bool = False) -> psycopg.Connection[Any]:
        """Of several hosts, the first that takes writes. A reader makes do with a standby."""
        if read_only:
            if "," in self._settings.get("host", ""):
                with suppress(psycopg.OperationalError):
                    return self._connect(target_session_attrs="read-write")
            return self._connect()
        db = self._connect(target_session_attrs="read-write")
        if (encoding := db.info.parameter_status("server_encoding")) not in (None, *_HOLD_ANY_TEXT):
            db.close()
            raise StoreError(
                f"The store {self.name} has the encoding {encoding}, which cannot hold all text. Make a "
                "database with `createdb --encoding UTF8 --template template0`, and move what this one "
                "has there with pg_dump."
            )
        return db

    def _connect(self, **settings: Any) -> psycopg.Connection[Any]:
        db = psycopg.connect(autocommit=True, prepare_threshold=None, **self._settings | settings)
        # Whatever the server's default, a statement must see what was committed while it waited for a lock.
        db.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        return db
