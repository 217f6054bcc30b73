"""A team over HTTP. A server remembers nothing about conversations, so several can share one deployment."""

from callboard.server.access import Access
from callboard.server.app import create_app

__all__ = ["Access", "create_app"]
