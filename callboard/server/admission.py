"""What an `Access` says about who is asking, a Host and an address to listen on."""

import hmac
import logging

from starlette.requests import Request

from callboard.actors import user_code
from callboard.messages.errors import InvalidInput
from callboard.runtime.inputs import ANYONE
from callboard.server.access import Access, Principal, host_name, is_guarded, is_loopback, tokens_of
from callboard.server.requester import Requester

log = logging.getLogger("callboard")


async def identify(access: Access, request: Request) -> Requester | None:
    scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    for token in tokens_of(access) if scheme.lower() == b"bearer" else ():
        if hmac.compare_digest(token.encode(), given.strip()):
            if token in access.client_tokens:
                return Requester(is_staff=False, sees_tools=access.show_tools, key=token.encode())
            return Requester(
                name=next((name for name, own in access.staff_tokens.items() if own == token), None)
            )
    if not (principal := await _signed_in(access, request)):
        return None
    tenant = None if principal.tenant is ANYONE else principal.tenant
    within = f"tenant {tenant}\n" if tenant else ""  # No token has a space, and no name a line break.
    if principal.staff:
        return Requester(name=principal.name, tenant=tenant, key=within.encode())
    return Requester(
        is_staff=False,
        sees_tools=access.show_tools,
        name=principal.name,
        tenant=tenant,
        key=f"{within}owner {principal.name}".encode(),
        data=principal.data,
    )


async def _signed_in(access: Access, request: Request) -> Principal | None:
    """Whatever goes wrong in the application's function, nobody is let in by it."""
    try:
        principal = await user_code.call(access.authenticate, request) if access.authenticate else None
    except Exception as error:
        log.warning("The function given as `authenticate` raised %s", user_code.describe(error))
        return None
    if not isinstance(principal, Principal | None):
        log.error("`authenticate` must give a Principal or None, and gave %s", type(principal).__name__)
        return None
    return principal


def admits_host(access: Access, host: str) -> bool:
    """A page that points its own name at this machine still has to send that name."""
    if not (name := host_name(host)):
        return False
    if is_loopback(name) or name in map(host_name, access.hosts):
        return True
    return not access.hosts


def check_listening(access: Access, host: str) -> None:
    if not is_loopback(host) and not is_guarded(access):
        raise InvalidInput(
            f"Listening on {host!r} needs a token of your own. "
            "Set CALLBOARD_STAFF_TOKEN or CALLBOARD_CLIENT_TOKENS, or stay on 127.0.0.1."
        )
