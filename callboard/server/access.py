"""Who may use a server, from where, and how much."""

import ipaddress
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import Request

from callboard.messages import bounds
from callboard.messages.errors import InvalidInput
from callboard.runtime.inputs import ANYONE

SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Principal:
    """Someone who has signed in.

    Args:
        name: A client's is the owner of their conversations. A staff member's is recorded with what they do.
        data: Merged into the data of a client's conversation with each of their messages.
        tenant: Confines them, staff too, to this tenant's conversations. Those that they begin are its.
    """

    name: str
    staff: bool = False
    data: Mapping[str, Any] | None = None
    tenant: str = ANYONE

    def __post_init__(self) -> None:
        bounds.check_name("A principal's name", self.name)
        if not isinstance(self.staff, bool):  # A claim such as "false" must not make anyone staff.
            raise InvalidInput(f"staff must be True or False, not {self.staff!r:.80}.")
        if self.tenant is not ANYONE:  # A claim that is missing must not stand for every tenant.
            bounds.check_name("A principal's tenant", self.tenant)
        if self.data is not None:
            bounds.encode_data(self.data)


Authenticate = Callable[[Request], Principal | Awaitable[Principal | None] | None]


@dataclass(frozen=True, kw_only=True)
class Access:
    """Without any token or `authenticate`, the server makes a staff token at its start, and prints it.

    Args:
        staff_token: May use the console, see every conversation and decide any approval.
        staff_tokens: The same, by name. What is done with one is recorded under that name.
        authenticate: For a request without one of the tokens: who sent it, or None. It may be async.
        client_tokens: Each may only talk, in conversations that were started with it.
        show_tools: Whether clients see tool calls, their results and workers.
        hosts: The names, besides loopback's, under which the server is reached. By default, any.
        origins: Web pages elsewhere that may call the server, such as `https://shop.example`.
        client_rate, staff_rate: Requests a minute, for each token and address.
        max_body: The largest request, in bytes.
        max_followers: Event streams with `follow=true` that are open at once, for each token and address.
    """

    staff_token: str | None = field(default=None, repr=False)
    client_tokens: Sequence[str] = field(default=(), repr=False)
    staff_tokens: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    authenticate: Authenticate | None = None
    show_tools: bool = False
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()
    client_rate: int = 600
    staff_rate: int = 60_000
    max_body: int = 34_000_000
    max_followers: int = 100

    def __post_init__(self) -> None:
        for name in ("client_tokens", "hosts", "origins"):
            if isinstance(getattr(self, name), str):
                raise InvalidInput(f"{name} must be a list, not one string.")
        if not isinstance(self.staff_tokens, Mapping):
            raise InvalidInput("staff_tokens must be a dict from names to tokens.")
        for name in self.staff_tokens:
            bounds.check_name("The name of a staff token", name)
        if not (self.authenticate is None or callable(self.authenticate)):
            raise InvalidInput("authenticate must be a function that takes the request.")
        for token in tokens_of(self):
            if (
                not isinstance(token, str)
                or len(token) < SHORTEST_TOKEN
                or not all("!" <= character <= "~" for character in token)
            ):
                raise InvalidInput(
                    f"A token has at least {SHORTEST_TOKEN} ASCII characters and no spaces. "
                    "Make one with `openssl rand -hex 24`."
                )
        if any(
            tokens_of(self).count(token) > 1
            for token in (self.staff_token or "", *self.staff_tokens.values())
        ):
            raise InvalidInput(
                "A staff token must differ from every client token, and from the other staff's."
            )
        for origin in self.origins:
            scheme, _, place = origin.partition("://")
            if scheme not in ("http", "https") or not host_name(place):
                raise InvalidInput(f"An origin looks like https://shop.example, not {origin!r}.")
        for host in self.hosts:
            if not host_name(host):
                raise InvalidInput(f"A host is a name such as desk.example, not {host!r}.")
        for name in ("client_rate", "staff_rate", "max_body", "max_followers"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise InvalidInput(f"{name} must be a whole number of at least 1, not {value!r}.")


def tokens_of(access: Access) -> list[str]:
    shared = [] if access.staff_token is None else [access.staff_token]
    return [*shared, *access.staff_tokens.values(), *access.client_tokens]


def is_guarded(access: Access) -> bool:
    return bool(access.authenticate or tokens_of(access))


def with_new_token(access: Access) -> Access:
    return replace(access, staff_token=secrets.token_hex(24))


def console_address(url: str, token: str | None) -> str:
    """A browser sends no fragment, so the token reaches no log. The console takes it out of the address."""
    return f"{url}/#token={token}" if token else f"{url}/"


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
