"""Where a model's requests go and how they are authorised. Secrets leave here only as headers and query."""

import base64
import ipaddress
import os
import re
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from callboard.models.vendors import VENDORS, Vendor, vendor_of_host
from callboard.models.view import ModelError
from callboard.team.model import Model, VendorName, base_url_problem

_OPENAI_URL = "https://api.openai.com/v1"
_DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
_PLACEHOLDER_KEY = "no-key"
# Shorter values are dummies such as "x", and hiding those would garble every message.
_SHORTEST_SECRET = 4
_PUBLIC_QUERY = "api-version"


@dataclass(frozen=True, slots=True)
class Site:
    """A base URL, taken apart."""

    url: str
    """Without password and query, so fit for messages and the journal."""
    vendor: Vendor
    is_hosted: bool
    is_loopback: bool
    query: str = field(repr=False)
    login: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class Address:
    site: Site
    key_variable: str
    key: str | None = field(repr=False)

    def url_of(self, path: str, model: str) -> str:
        """The full URL of a path such as `/responses`, which may have a query of its own."""
        base = self.site.url
        if self.site.vendor.has_deployments:
            base = _deployment_base(base, path, model, is_dated=f"{_PUBLIC_QUERY}=2" in self.site.query)
        if not self.site.query:
            return base + path
        return f"{base}{path}{'&' if '?' in path else '?'}{self.site.query}"

    def credentials(self) -> dict[str, str]:
        """The headers that authorise a request."""
        headers = {}
        # A JSON web token, unlike a key, is a bearer token everywhere.
        if self.key and self.site.vendor.key_header and not self.key.startswith("eyJ"):
            headers[self.site.vendor.key_header] = self.key
        else:
            headers["Authorization"] = f"Bearer {self.key or _PLACEHOLDER_KEY}"
        if self.site.login:
            headers["Authorization"] = f"Basic {_base64(self.site.login)}"
        return headers

    def without_secrets(self, text: str) -> str:
        """For text from a server or a library, which may repeat what it was sent."""
        secrets = [self.key or "", self.site.query]
        secrets += [value for name, value in parse_qsl(self.site.query) if name != _PUBLIC_QUERY]
        if self.site.login:
            user, _, password = self.site.login.partition(":")
            secrets += [password or user, _base64(self.site.login)]
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]").replace(quote(secret, safe=""), "[hidden]")
        # Servers like to show a key's two ends around a row of stars.
        return re.sub(r"(?<![\w-])[\w-]*\*{3,}[\w-]*", "[hidden]", text)


def address_of(model: Model) -> Address:
    """Reads the environment anew, so that a changed key takes effect with the next call."""
    site = _site(model.base_url or os.environ.get("OPENAI_BASE_URL", "").strip() or _OPENAI_URL, model.vendor)
    variable = model.api_key_env or site.vendor.key_variable or _DEFAULT_KEY_VARIABLE
    key = os.environ.get(variable, "").strip()
    if not key and model.api_key_env is None and (key := os.environ.get(_DEFAULT_KEY_VARIABLE, "").strip()):
        variable = _DEFAULT_KEY_VARIABLE
    if not key and (model.api_key_env or site.is_hosted):
        raise ModelError(
            f"Model {model.name!r} at {site.url} needs an API key, but {variable} is not set. Set it, or "
            "name another variable with Model(api_key_env=...), or another server with Model(base_url=...)."
        )
    if not (key.isascii() and key.isprintable()):
        raise ModelError(f"{variable} holds a line break or another character that no key has. Set it again.")
    return Address(site, variable, key or None)


@lru_cache(maxsize=256)
def _site(base_url: str, vendor: VendorName | None) -> Site:
    # A Model has checked its own URL, so a wrong one is the environment's.
    if problem := base_url_problem(base_url):
        raise ModelError(f"OPENAI_BASE_URL {problem}.")
    parts = urlsplit(base_url)
    login, _, host_and_port = parts.netloc.rpartition("@")
    hosted = vendor_of_host(parts.hostname or "")
    return Site(
        url=f"{parts.scheme}://{host_and_port.lower()}{parts.path.rstrip('/')}",
        vendor=VENDORS[vendor] if vendor else hosted or VENDORS["generic"],
        is_hosted=hosted is not None,
        is_loopback=_is_loopback(parts.hostname or ""),
        query=parts.query,
        login=f"{unquote(parts.username or '')}:{unquote(parts.password or '')}" if login else None,
    )


def _deployment_base(base: str, path: str, model: str, *, is_dated: bool) -> str:
    """Accepts a resource's bare URL, its `/openai/v1`, or a deployment's URL."""
    if base.endswith("/v1"):
        return base
    resource, deployment = re.split(r"/openai(?:/deployments/([^/]+))?$|$", base, maxsplit=1)[:2]
    if not is_dated:
        return f"{resource}/openai/v1"
    if path == "/chat/completions":
        return f"{resource}/openai/deployments/{deployment or quote(model, safe='')}"
    return f"{resource}/openai"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
