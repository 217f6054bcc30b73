"""Hiding the credentials that an exception from the user's code may quote."""

import logging
import os
import re
from urllib.parse import quote

_SECRET_NAME = r"(?:password|passwd|secret|token|(?:api|access|account|secret|private)[_-]?key|signature)"
_SECRET_VARIABLE = re.compile(rf"({_SECRET_NAME}|_key|_pass|_pwd)$", re.IGNORECASE)
_SHORTEST_SECRET = 8
# In each, the first group stays and the rest of the match is hidden.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://[^\s:/@]{0,200}:)(?!\d+/)\S{1,500}(?=@)",  # A URL's password, which may hold @ and /.
        r"(://)[^\s:/@]{20,500}(?=@)",  # A token in place of the user's name.
        rf"((?:{_SECRET_NAME}|\bpwd|[?&](?:key|sig))=)(?:'[^']*'|\"[^\"]*\"|[^\s&;,'\")]+)",
        rf"({_SECRET_NAME}['\"]: b?['\"])[^'\"]+",
        r"(\bbearer |authorization\W{1,5}(?:basic|token) )[\w.~+/=-]{16,}",
        r"(\b)sk[-_][\w-]{16,}",
    )
]


def masked(text: str) -> str:
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[hidden]").replace(quote(os.fsencode(secret), safe=""), "[hidden]")
    for pattern in _PATTERNS:
        text = pattern.sub(r"\1[hidden]", text)
    return text


def mask_traceback(record: logging.LogRecord) -> bool:
    """A filter for a logger. A record that quotes no credential keeps its exception, for error trackers."""
    if record.exc_info:
        traceback = logging.Formatter().formatException(record.exc_info)
        if (safe := masked(traceback)) != traceback:
            record.exc_info, record.exc_text = None, safe
    return True
