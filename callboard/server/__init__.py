"""A team over HTTP. A server remembers nothing about conversations, so several can share one deployment."""

from callboard.team.checks import install_extra as _install_extra

try:
    from callboard.server.access import Access, Principal
    from callboard.server.app import create_app
except ModuleNotFoundError as error:
    error.add_note(_install_extra("server"))
    raise

__all__ = ["Access", "Principal", "create_app"]
