"""Who may use a server, from where, and how much."""

import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import urlsplit

from callboard.messages.errors import InvalidInput
from callboard.server.visitor import Visitor

SHORTEST_TOKEN = 16


@dataclass(frozen=True, kw_only=True)
class Access:
    """Without any token, only this machine is served, and everyone on it is staff.

    Args:
        staff_token: May use the console, see every conversation and decide any approval.
        client_tokens: Each may only talk, in conversations that were started with it.
        show_tools: Whether clients see tool calls, their results and workers.
        hosts: The names, besides loopback's, under which the server is reached. With a token, any by default.
        origins: Web pages elsewhere that may call the server, such as `https://shop.example`.
        client_rate, staff_rate: Requests a minute, for each token and address.
        max_body: The largest request, in bytes.
    """

    staff_token: str | None = field(default=None, repr=False)
    client_tokens: Sequence[str] = field(default=(), repr=False)
    show_tools: bool = False
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()
    client_rate: int = 600
    staff_rate: int = 60_000
    max_body: int = 34_000_000

    def __post_init__(self) -> None:
        for name in ("client_tokens", "hosts", "origins"):
            if isinstance(getattr(self, name), str):
                raise InvalidInput(f"{name} is a list, not one string.")
        for token in self.tokens:
            if len(token) < SHORTEST_TOKEN or not all("!" <= character <= "~" for character in token):
                raise InvalidInput(
                    f"A token has at least {SHORTEST_TOKEN} ASCII characters and no spaces. "
                    "Make one with `openssl rand -hex 24`."
                )
        if self.staff_token in self.client_tokens:
            raise InvalidInput("The staff token must differ from every client token.")
        for origin in self.origins:
            scheme, _, place = origin.partition("://")
            if scheme not in ("http", "https") or not host_name(place):
                raise InvalidInput(f"An origin looks like https://shop.example, not {origin!r}.")
        for host in self.hosts:
            if not host_name(host):
                raise InvalidInput(f"A host is a name such as desk.example, not {host!r}.")
        if min(self.client_rate, self.staff_rate, self.max_body) < 1:
            raise InvalidInput("The rates and the largest body must be above 0.")

    @property
    def tokens(self) -> list[str]:
        return [*([] if self.staff_token is None else [self.staff_token]), *self.client_tokens]

    def identify(self, authorization: bytes) -> Visitor | None:
        if not self.tokens:
            return Visitor()
        scheme, _, given = authorization.partition(b" ")
        for token in self.tokens if scheme.lower() == b"bearer" else ():
            if hmac.compare_digest(token.encode(), given.strip()):
                return Visitor() if token == self.staff_token else Visitor(token.encode(), self.show_tools)
        return None

    def admits_host(self, host: str) -> bool:
        """A page that points its own name at this machine still has to send that name."""
        if not (name := host_name(host)):
            return False
        if is_loopback(name) or name in map(host_name, self.hosts):
            return True
        return bool(self.tokens) and not self.hosts

    def check_listening(self, host: str) -> None:
        if not is_loopback(host) and not self.tokens:
            raise InvalidInput(
                f"Listening on {host!r} would let others use the team without a token. "
                "Set CALLBOARD_STAFF_TOKEN or CALLBOARD_CLIENT_TOKENS, or stay on 127.0.0.1."
            )


@lru_cache(maxsize=256)
def host_name(host: str) -> str | None:
    """The name in `name[:port]`, or None if that is not its form."""
    try:
        parts = urlsplit(f"//{host}")
    except ValueError:
        return None
    return parts.hostname if parts.netloc == host and "@" not in host else None


@lru_cache(maxsize=256)
def is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
