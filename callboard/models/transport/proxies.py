"""Which proxy the environment names for a server."""

import ipaddress
import urllib.request
from urllib.parse import urlsplit

from callboard.models.transport.address import Site


def proxy_for(site: Site) -> str | None:
    """A proxy has a loopback of its own, so that always goes direct."""
    parts, named = urlsplit(site.url), urllib.request.getproxies()
    proxy = named.get(parts.scheme) or named.get("all")
    exempt = [entry.strip().lower() for entry in named.get("no", "").split(",")]
    if not proxy or site.is_loopback or any(_covers(entry, site.url) for entry in exempt if entry):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, url: str) -> bool:
    """An entry of NO_PROXY is `*`, a range of addresses, or a domain, perhaps with a scheme or a port."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.removeprefix(f"{parts.scheme}://").lstrip("*.")
        return not domain or any(f".{name}".endswith(f".{domain}") for name in (host, parts.netloc))
