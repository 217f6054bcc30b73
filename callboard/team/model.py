"""Which model an agent uses, where it is served, and who keeps its history."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeGuard, get_args
from urllib.parse import urlsplit

from callboard.messages.errors import TeamError
from callboard.messages.values import well_formed_json
from callboard.team.checks import check_amount, check_choice, check_count, check_seconds

Api = Literal["responses", "chat", "messages"]
State = Literal["local", "chain", "conversation"]
VendorName = Literal[
    "openai",
    "azure",
    "anthropic",
    "gemini",
    "deepseek",
    "mistral",
    "groq",
    "xai",
    "openrouter",
    "vllm",
    "llama.cpp",
    "ollama",
    "generic",
]

ANSWER_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens")

_RESERVED_SETTINGS = {
    name: advice
    for names, advice in {
        "model": "Give the model's name as the first argument.",
        "input messages": "Callboard builds it from the conversation.",
        "instructions": "Use Agent(instructions=...).",
        "tools functions": "Use Agent(tools=...).",
        "response_format text.format output_config.format": "Use Agent(output=...).",
        "store previous_response_id conversation": "Use Model(state=...).",
        "stream stream_options background n": "Callboard always streams one response.",
        "extra_body": "Put its fields directly into settings.",
        "extra_headers": "Use Model(headers=...).",
        "extra_query": "Put the query into base_url.",
        "api_key": "Put the key into an environment variable and name that in Model(api_key_env=...).",
        "timeout": "Use Model(timeout=...).",
        "max_retries": "Use Model(retries=...).",
    }.items()
    for name in names.split()
}
_RESERVED_HEADERS = ("content-length", "content-type", "transfer-encoding", "idempotency-key")


@dataclass(frozen=True, kw_only=True)
class Retries:
    """How often, and how patiently, a model call is tried when its failure may pass."""

    attempts: int = 4
    """Counts the first, so 1 means no retry."""
    first_wait: float = 0.5
    """Seconds before the first retry. Each further wait is twice as long, less up to half for jitter."""
    longest_wait: float = 60.0
    """Caps each wait. A server whose `Retry-After` asks for more counts as down."""

    def __post_init__(self) -> None:
        check_count("Retries: attempts", self.attempts, least=1)
        check_amount("Retries: first_wait", self.first_wait)
        check_amount("Retries: longest_wait", self.longest_wait)


@dataclass(frozen=True)
class Price:
    """US dollars for a million tokens."""

    input: float
    output: float
    cached: float | None = None
    """For input that is read from the vendor's cache. By default, the same as other input."""
    cache_write: float | None = None
    """For input that the server says it wrote to its cache. By default, 1.25 times `input`."""

    def __post_init__(self) -> None:
        check_amount("Price: input", self.input)
        check_amount("Price: output", self.output)
        if self.cached is not None:
            check_amount("Price: cached", self.cached)
        if self.cache_write is not None:
            check_amount("Price: cache_write", self.cache_write)


_NAME_BYTES = 500


class _NoKey(str):
    """Unlike None and empty text, which a failed look-up gives, it lets the environment's key be used."""


@dataclass(frozen=True)
class Model:
    """A model at an endpoint. One that is declared holds the name of a key's variable, never the key."""

    name: str
    _: KW_ONLY
    api: Api = "responses"
    state: State = "local"
    base_url: str | None = field(default=None, repr=False)  # It may hold a password.
    api_key_env: str | None = None
    api_key: str = field(default=_NoKey(), repr=False)
    """Only in a model that a function gives, such as a tenant's own."""
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Further fields of each request, such as `temperature`."""
    vendor: VendorName | None = None
    """Whose dialect the server speaks, where its host name does not tell."""
    fallback: "Model | None" = None
    """Takes a call when this model's endpoint stays down."""
    retries: Retries = field(default_factory=Retries)
    timeout: float = 300.0
    """The longest silence from the server, in seconds, before an attempt is given up."""
    context_window: int | None = None
    """In tokens. When given, an agent's view is summarised before it fills the window."""
    max_concurrent: int | None = None
    requests_per_minute: int | None = None
    headers: Mapping[str, str] | None = field(default=None, repr=False, hash=False)
    """Sent with each request. Their values are kept out of errors and logs."""
    token_provider: Callable[[], str | Awaitable[str]] | None = field(default=None, repr=False)
    """Gives a bearer token before each request, in place of a key."""
    price: Price | None = None
    """For a model that the bundled price table lacks, or for your own rate."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise TeamError(f"A model needs a name, such as Model('gpt-5.4-mini'), not {self.name!r}.")
        # It may be a tenant's choice, and what is spent under a name that the store rejects would be free.
        if not self.name.isprintable() or len(self.name.encode()) > _NAME_BYTES:
            raise TeamError(
                f"A model's name is printable text of up to {_NAME_BYTES} bytes, not {self.name!r:.80}."
            )
        if isinstance(self.fallback, str):
            raise self._wrong(f"fallback must be a Model. Write fallback=Model({self.fallback!r}, ...).")
        self._check_choices()
        self._check_address()
        self._check_limits()
        # A copy, so that later changes to the caller's dict cannot get past the checks.
        object.__setattr__(self, "settings", self._checked_settings())
        object.__setattr__(self, "headers", self._checked_headers())

    def _about(self, text: str) -> str:
        return f"Model {self.name!r}: {text}"

    def _wrong(self, problem: str) -> TeamError:
        return TeamError(self._about(problem))

    def _check_choices(self) -> None:
        check_choice(self._about("api"), self.api, get_args(Api))
        check_choice(self._about("state"), self.state, get_args(State))
        if self.vendor is not None:
            check_choice(self._about("vendor"), self.vendor, get_args(VendorName))
        if self.api != "responses" and self.state != "local":
            name = "Chat Completions" if self.api == "chat" else "Messages"
            raise self._wrong(
                f"the {name} API keeps no history, so state={self.state!r} "
                "cannot work. Use api='responses' or state='local'."
            )
        if not isinstance(self.fallback, Model | None):
            raise self._wrong(f"fallback must be a Model, not {type(self.fallback).__name__}.")

    def _check_address(self) -> None:
        # Neither message repeats the value, which may be or hold a secret.
        if self.base_url is not None and (problem := base_url_problem(self.base_url)):
            raise self._wrong(f"base_url {problem}.")
        if self.api_key_env is not None and not is_variable_name(self.api_key_env):
            raise self._wrong(
                "api_key_env takes the name of an environment variable, such as 'OPENAI_API_KEY', "
                "never the key itself."
            )
        if self.token_provider is not None and not callable(self.token_provider):
            raise self._wrong("token_provider must be a function that gives a token, never the token itself.")
        if not isinstance(self.api_key, _NoKey):
            if not (is_header_value(self.api_key) and self.api_key.strip()):
                raise self._wrong("api_key must be a key: printable ASCII text, on one line, and not empty.")
            if self.token_provider or self.api_key_env:
                raise self._wrong("give only one of api_key, api_key_env and token_provider.")
            object.__setattr__(self, "api_key", self.api_key.strip())
        if self.token_provider and self.api_key_env:
            raise self._wrong("give either api_key_env or token_provider, and not both.")

    def _checked_headers(self) -> dict[str, str] | None:
        if self.headers is None:
            return None
        if not isinstance(self.headers, Mapping):
            raise self._wrong("headers must map names to text, such as {'X-Title': 'Support desk'}.")
        for name, value in self.headers.items():
            if not isinstance(name, str) or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
                raise self._wrong("one of its headers has a name that HTTP does not allow.")
            if name.lower() in _RESERVED_HEADERS:
                raise self._wrong(f"Callboard sets the header {name!r} itself.")
            if not is_header_value(value):
                raise self._wrong(f"the header {name!r} must be printable ASCII text, on one line.")
        return dict(self.headers)

    def _check_limits(self) -> None:
        for name in ("context_window", "max_concurrent", "requests_per_minute"):
            if (value := getattr(self, name)) is not None:
                check_count(self._about(name), value, least=1)
        check_seconds(self._about("timeout"), self.timeout)
        if not isinstance(self.price, Price | None):
            raise self._wrong(f"price must be a Price, such as Price(0.25, 2.00), not {self.price!r}.")
        if not isinstance(self.retries, Retries):
            raise self._wrong(
                f"retries must be a Retries, such as Retries(attempts=2), not {self.retries!r}."
            )

    def _checked_settings(self) -> dict[str, Any]:
        if not isinstance(self.settings, Mapping) or not all(isinstance(key, str) for key in self.settings):
            raise self._wrong("settings must map names to values, such as {'temperature': 0}.")
        settings = {}
        for name, value in self.settings.items():
            try:
                settings[name] = well_formed_json(json.loads(json.dumps(value, allow_nan=False)))
            except (TypeError, ValueError) as error:
                raise self._wrong(f"the setting {name!r} cannot be sent as JSON: {error}.") from None
        if self.api == "messages" and "system" in settings:
            raise self._wrong(f"'system' cannot be a setting. {_RESERVED_SETTINGS['instructions']}")
        nested = []
        for name in ("text", "output_config", "thinking") if self.api == "messages" else ("text",):
            if not isinstance(settings.get(name, {}), dict):
                raise self._wrong(f"the setting {name!r} must be a dict of the API's fields.")
            nested += [f"{name}.{key}" for key in settings.get(name, ())]
        for name in (*settings, *nested):
            if name in _RESERVED_SETTINGS:
                raise self._wrong(f"{name!r} cannot be a setting. {_RESERVED_SETTINGS[name]}")
        return settings


def base_url_problem(url: object) -> str | None:
    """What is wrong with an endpoint's address, in words that do not repeat it."""
    example = "such as 'http://localhost:8080/v1'"
    if not isinstance(url, str) or not url.isprintable() or " " in url:
        return f"must be a URL without spaces, {example}"
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            return f"must start with http:// or https:// and name a host, {example}"
        parts.hostname.encode("idna")
    except ValueError:
        return f"has a malformed host or port. It must be a URL {example}"
    if parts.path.rstrip("/").endswith(("/chat/completions", "/responses", "/v1/messages")):
        return f"must end before '/responses', '/chat/completions' or '/messages', {example}"
    return None


def is_header_value(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value.isascii() and value.isprintable()


def is_variable_name(value: object) -> bool:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        return False
    # Some keys are valid names too. What gives them away is a long run without an underscore.
    is_mixed_case = not (value.isupper() or value.islower())
    has_digits = any(map(str.isdigit, value))
    is_random = max(map(len, value.split("_"))) >= 24 and (is_mixed_case or has_digits)
    return not (is_random or value.startswith("AIza"))
