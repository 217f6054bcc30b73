"""Joining a Ray cluster. Ray itself retries a bad address for minutes, so the address is tried first."""

import os
import socket

import ray
from ray._private import services
from ray.exceptions import AuthenticationError

from callboard.cluster.on_ray.embedded import init
from callboard.messages.errors import ClusterError

_CONNECT_SECONDS = 4
# How an HTTP/2 client begins: the preface and an empty SETTINGS frame. A server answers with its own.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_SETTINGS = b"\4"


def join(address: str) -> None:
    head = _locate(address)
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if current != head and _resolved(current) != _resolved(head):
            raise ClusterError(
                f"This process already uses the Ray at {current}, so it cannot join the one at {address}."
            )
        return
    _probe(head)
    if not services._find_address_from_flag("--node_id"):  # No public name for it is in every allowed Ray.
        raise ClusterError(
            f"A program joins a Ray cluster through a node on its own machine, and this one has none. "
            f"Run it on a node, or first: ray start --address {head} --num-cpus 0"
        )
    try:
        init(address=head)
    except Exception as error:
        ray.shutdown()
        raise ClusterError(f"The Ray cluster at {head} cannot be joined. {_cause(error)}") from None


def uses_tls() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


def _locate(address: str) -> str:
    wanted = "A Ray cluster's address is the head node's host:port, such as 10.0.0.5:6379, or 'auto'."
    if address == "auto" and ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    if address == "auto" and os.environ.get("RAY_ADDRESS"):
        address, wanted = os.environ["RAY_ADDRESS"], f"RAY_ADDRESS cannot be used. {wanted}"
    if "://" in address or "@" in address:  # Not repeated, as it may hold a password.
        raise ClusterError(f"{wanted} A URL will not do, and Ray Client (ray://) is not supported.")
    try:
        head = services.canonicalize_bootstrap_address(address)
    except ConnectionError:
        raise ClusterError("No Ray cluster runs on this machine. Give its address as host:port.") from None
    except ValueError:
        head = None
    port = (head or "").rpartition(":")[2]
    if not head or not port.isdecimal() or not 0 < int(port) < 65_536:
        raise ClusterError(f"{wanted} {address!r} is neither.")
    return head


def _split(head: str) -> tuple[str, int]:
    host, _, port = head.rpartition(":")
    return host.strip("[]"), int(port)


def _resolved(head: str) -> tuple[str, int]:
    host, port = _split(head)
    try:
        return socket.gethostbyname(host), port
    except OSError:
        return host, port


def _probe(head: str) -> None:
    try:
        connection = socket.create_connection(_split(head), _CONNECT_SECONDS)
    except (OSError, UnicodeError) as error:
        raise ClusterError(
            f"No Ray cluster answers at {head} ({getattr(error, 'strerror', None) or error}). "
            "Check the address, and that the head node is up."
        ) from None
    with connection:
        if uses_tls():
            return
        try:
            connection.sendall(_GREETING)
            header = connection.recv(9, socket.MSG_WAITALL)
        except OSError:
            header = b""
    if header[3:4] != _SETTINGS:
        raise ClusterError(
            f"What listens at {head} is not a Ray head node. Give the port of `ray start --head`, "
            "which is 6379 by default, and not the dashboard's."
        )


def _cause(error: Exception) -> str:
    if isinstance(error, AuthenticationError):
        return "Its token is wrong or missing. Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the cluster's."
    return " ".join(str(error).split())
