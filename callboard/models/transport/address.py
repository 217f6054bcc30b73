"""Where a model's requests go and how they are authorised. Secrets leave here only as headers and query."""

import base64
import hashlib
import importlib.util
import ipaddress
import os
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from urllib.request import getproxies

from callboard.models.apis import APIS, Sdk
from callboard.models.vendors import VENDORS, Vendor, vendor_of_host
from callboard.models.view import ModelError
from callboard.team.checks import install_extra
from callboard.team.model import Model, VendorName, base_url_problem, is_header_value

_PLACEHOLDER_KEY = "no-key"
# Shorter values are dummies such as "x", and hiding those would garble every message.
_SHORTEST_SECRET = 4
_KEY_HEADERS = {"authorization", "api-key", "x-api-key"}
_KEY_WORDS = re.compile("auth|key|token|secret")
_PUBLIC_QUERY = "api-version"
_ANY_VARIABLE = "a variable to this server's key, and name it with Model(api_key_env=...)"
_MODEL_SERVER_PORTS = (11434, 1234)
"""Ollama's and LM Studio's. What listens there is no stand-in for a hosted vendor."""


@dataclass(frozen=True, slots=True)
class Site:
    """A base URL, taken apart."""

    url: str
    """Without password and query, so fit for messages and the journal."""
    sdk: Sdk = field(hash=False)
    vendor: Vendor = field(hash=False)
    is_hosted: bool
    is_loopback: bool
    gets_account_headers: bool
    """Whether it is, or stands in for, the SDK's own vendor."""
    key_variables: tuple[str, ...]
    """Those that are meant for this server. The first that is set counts."""
    query: str = field(repr=False)
    login: str | None = field(repr=False)

    def proxy(self) -> str | None:
        """The one that the environment names. A proxy has a loopback of its own, so that goes direct."""
        named = getproxies()
        proxy = named.get(urlsplit(self.url).scheme) or named.get("all")
        exempt = named.get("no", "").lower().replace(",", " ").split()
        if not proxy or self.is_loopback or any(_covers(entry, self.url) for entry in exempt):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"


@dataclass(frozen=True, slots=True)
class Address:
    site: Site
    key_variable: str
    """As messages name it. Empty if the model brings its own credential."""
    key: str | None = field(repr=False)
    own_headers: tuple[tuple[str, str], ...] = field(repr=False)

    def url_of(self, path: str, model: str) -> str:
        """The full URL of a path such as `/responses`, which may have a query of its own."""
        base = self.site.url
        if self.site.vendor.has_deployments:
            base = _deployment_base(base, path, model, is_dated=f"{_PUBLIC_QUERY}=2" in self.site.query)
        if not self.site.query:
            return base + path
        return f"{base}{path}{'&' if '?' in path else '?'}{self.site.query}"

    def headers(self, token: str | None) -> dict[str, str]:
        """Those that authorise a request, and the model's own, with names in lower case."""
        key_header = self.site.vendor.key_header
        # A JSON web token, unlike a key, is a bearer token everywhere.
        if self.key and key_header and not self.key.startswith("eyJ"):
            headers = {key_header: self.key}
        elif token or self.key or not _holds_a_key(self.own_headers):
            headers = {"authorization": f"Bearer {token or self.key or _PLACEHOLDER_KEY}"}
        else:
            headers = {}
        if self.site.login:
            headers["authorization"] = f"Basic {_base64(self.site.login)}"
        headers.update(self.own_headers)
        return headers

    def fingerprint(self, token: str | None = None) -> str:
        """Tells credentials apart, and gives none away. Empty if there is none."""
        keys = [value for name, value in self.own_headers if _KEY_WORDS.search(name)]
        keys += [value for name, value in parse_qsl(self.site.query) if name != _PUBLIC_QUERY]
        secret = "\n".join(filter(None, (token, self.key, self.site.login, *keys))).replace("Bearer ", "")
        return hashlib.sha256(secret.encode()).hexdigest()[:12] if secret else ""

    def without_secrets(self, text: str) -> str:
        """For text from a server or a library, which may repeat what it was sent."""
        secrets = [self.key or "", self.site.query]
        secrets += [value for name, value in parse_qsl(self.site.query) if name != _PUBLIC_QUERY]
        secrets += [value.removeprefix("Bearer ") for _, value in self.own_headers]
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
    sdk = APIS[model.api].sdk
    default = os.environ.get(sdk.url_variable, "").strip() or sdk.url
    site = _site(model.base_url, default, sdk, model.vendor)
    headers = tuple((name.lower(), value) for name, value in model.headers.items()) if model.headers else ()
    if model.api_key:  # The environment's organisation and project belong to the environment's key.
        return Address(replace(site, gets_account_headers=False), "", model.api_key, headers)
    if model.token_provider or (site.is_hosted and not model.api_key_env and _holds_a_key(headers)):
        return Address(site, "", None, headers)
    variables = (model.api_key_env,) if model.api_key_env else site.key_variables
    keys = {name: key for name in variables if (key := os.environ.get(name, "").strip())}
    variable = next(iter(keys or variables), _ANY_VARIABLE)
    key = keys.get(variable, "")
    if not key and (model.api_key_env or site.is_hosted):
        raise ModelError(
            f"Model {model.name!r} at {site.url} needs an API key, but {variable} is not set. Set it, or "
            "name another variable with Model(api_key_env=...), or another server with Model(base_url=...).",
            code="auth",
        )
    if not is_header_value(key):
        problem = f"{variable} holds a line break or another character that no key has. Set it again."
        raise ModelError(problem, code="auth")
    return Address(site, variable, key or None, headers)


def _holds_a_key(headers: tuple[tuple[str, str], ...]) -> bool:
    return any(name in _KEY_HEADERS for name, _ in headers)


@lru_cache(maxsize=256)
def _site(given: str | None, default: str, sdk: Sdk, named: VendorName | None) -> Site:
    base_url = given or default
    # A Model has checked its own URL, so a wrong one is the environment's.
    if problem := base_url_problem(base_url):
        raise ModelError(f"{sdk.url_variable} {problem}.", code="rejected")
    if not importlib.util.find_spec(sdk.name):
        raise ModelError(f"This API needs the {sdk.name} package. {install_extra(sdk.name)}", code="rejected")
    parts = urlsplit(base_url)
    login, _, host_and_port = parts.netloc.rpartition("@")
    hosted, is_loopback = vendor_of_host(parts.hostname or ""), _is_loopback(parts.hostname or "")
    vendor = named or hosted or "generic"
    # `vendor=` names a dialect. A hosted service stays who it is, whatever dialect it is spoken to in.
    operator = hosted or vendor
    is_stand_in = given is None or (is_loopback and parts.port not in _MODEL_SERVER_PORTS)
    gets_account_headers = operator == sdk.name or (operator == "generic" and is_stand_in)
    # The environment's URL and key are a pair, whichever server that URL names.
    is_the_environments = given is None or (named is None and given.rstrip("/") == default.rstrip("/"))
    own, gets_sdk_key = VENDORS[operator].key_variable, gets_account_headers or is_the_environments
    path = parts.path.rstrip("/").removesuffix(sdk.url_ending) + sdk.url_ending
    return Site(
        url=f"{parts.scheme}://{host_and_port.lower()}{path}",
        sdk=sdk,
        vendor=VENDORS[vendor],
        is_hosted=hosted is not None,
        is_loopback=is_loopback,
        gets_account_headers=gets_account_headers,
        key_variables=tuple(filter(None, (own, sdk.key_variable if gets_sdk_key else None))),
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


def _covers(entry: str, url: str) -> bool:
    """For an entry of NO_PROXY. The standard library knows no ranges, and `requests` none of IPv6."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.removeprefix(f"{parts.scheme}://").lstrip("*.")
        return not domain or any(f".{name}".endswith(f".{domain}") for name in (host, parts.netloc))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
