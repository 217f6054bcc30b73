"""What an `Access` says about a token, a Host and an address to listen on."""

import hmac

from callboard.messages.errors import InvalidInput
from callboard.server.access import Access, host_name, is_loopback, tokens_of
from callboard.server.requester import Requester


def identify(access: Access, authorization: bytes) -> Requester | None:
    if not (tokens := tokens_of(access)):
        return Requester()
    scheme, _, given = authorization.partition(b" ")
    for token in tokens if scheme.lower() == b"bearer" else ():
        if hmac.compare_digest(token.encode(), given.strip()):
            return (
                Requester() if token == access.staff_token else Requester(token.encode(), access.show_tools)
            )
    return None


def admits_host(access: Access, host: str) -> bool:
    """A page that points its own name at this machine still has to send that name."""
    if not (name := host_name(host)):
        return False
    if is_loopback(name) or name in map(host_name, access.hosts):
        return True
    return bool(tokens_of(access)) and not access.hosts


def check_listening(access: Access, host: str) -> None:
    if not is_loopback(host) and not tokens_of(access):
        raise InvalidInput(
            f"Listening on {host!r} would let others use the team without a token. "
            "Set CALLBOARD_STAFF_TOKEN or CALLBOARD_CLIENT_TOKENS, or stay on 127.0.0.1."
        )
