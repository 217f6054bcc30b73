"""Hiding the credentials that the user's exceptions may quote, and their objects may hold."""

import logging
import os
import re
from urllib.parse import quote

_SECRET_NAME = r"(?:password|passwd|secret|token|(?:api|access|account|secret|private)[_-]?key|signature)"
_SECRET_VARIABLE = re.compile(rf"({_SECRET_NAME}|_key|_pass|_pwd)$", re.IGNORECASE)
_NAME_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Both are matched against a name's words, in lower case and joined by underscores.
_SECRET_FIELD = re.compile(
    r"pass_?(word|wd|phrase|code|hash)|(pwd?|pin)_?(hash|salt|digest)|secret(?!ar|ion)|token(?!s|i[sz])"
    r"|(api|access|account|private|session|auth|signing|encryption|activation|reset|master|ssh)_?key(?!word)"
    r"|(recovery|backup|reset|verification|security|auth|mfa)_?codes?(_|$)|signature(_hash|_digest)?$"
    r"|(^|_)(pwd?|t?otp|jwt|credentials?|cv[cv]|key_hash|hashed_key)(_|$)"
    r"|(access|refresh|auth|api)_?tokens|^((user|hashed|encrypted)_pass|(card_)?pin)$"
)
_ABOUT_A_SECRET = re.compile(
    r"^(has|is|num|needs|must)_|(^|_)(next|page|continuation)_token$"
    r"|_(at|on|date|time|count|expires|expiry|expiration|type|length|changed|updated|required|enabled"
    r"|name|used|limit|usage|price|symbol|attempts|policy|verified)$"
)
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\{[^}]{0,500}\})"""
_SHORTEST_SECRET = 8
HIDDEN = "[hidden]"
# In each, the first group stays and the rest of the match is hidden.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # A URL's password, which may hold @ and /. The user's name may be a mail address.
        r"(://[^\s:/]{0,200}:)(?!\d+[/?])\S{1,500}(?=@)",
        r"(://)[^\s:/@]{20,500}(?=@)",  # A token in place of the user's name.
        rf"((?:{_SECRET_NAME}|\bpwd|[?&](?:key|sig))=)(?:{_QUOTED}|[^\s&;,'\")]+)",
        rf"({_SECRET_NAME}['\"] ?: ?b?['\"])[^'\"]+",
        # As in a header or a settings file. Without quotes or a digit, it is taken for a word of a sentence.
        rf"({_SECRET_NAME}(?:: | = ))(?:(?=[^\s,;]{{0,500}}\d)[^\s,;'\"]{{6,}}|(?<=[^:] ){_QUOTED})",
        r"(\bbearer |authorization\W{1,5}(?:basic|token) )[\w.~+/=-]{16,}",
        r"(\b)(?:sk[-_]|rk_live_|gh[opsur]_|github_pat_|glpat-|xox[abp]-)[\w-]{16,}",
        r"(/bot)\d{6,}:[\w-]{20,}",  # Telegram has its token in each URL's path.
    )
]


def is_secret_field(name: str, value: object) -> bool:
    words = "_".join(_NAME_PART.findall(name)).lower()
    if words == "salt":  # A recipe's is an amount.
        return isinstance(value, str | bytes) and len(value) >= _SHORTEST_SECRET
    return bool(_SECRET_FIELD.search(words)) and not _ABOUT_A_SECRET.search(words)


def masked(text: str) -> str:
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN).replace(quote(os.fsencode(secret), safe=""), HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def mask_traceback(record: logging.LogRecord) -> bool:
    """A filter for a logger. A record that quotes no credential keeps its exception, for error trackers."""
    if record.exc_info:
        traceback = logging.Formatter().formatException(record.exc_info)
        if (safe := masked(traceback)) != traceback:
            record.exc_info, record.exc_text = None, safe
    return True
