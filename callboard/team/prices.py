"""What a model's tokens cost: by its own `Price`, or by the table that genai-prices bundles."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from callboard.messages.errors import TeamError
from callboard.messages.usage import Usage, rounded
from callboard.team.model import ANSWER_LIMITS, Model, Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

# What the vendors that charge for writing to their cache take, as multiples.
_WRITE_OVER_INPUT = 1.25
_HOUR_OVER_WRITE = 1.6
_LONG_ANSWER_TOKENS = 16_000

Listing = tuple["Provider", "ModelInfo"]

_SELF_HOSTED = ("vllm", "llama.cpp", "ollama")
_PROVIDERS = {"gemini": "google", "xai": "x-ai", "mistralai": "mistral"}
"""The table's names for vendors, where they differ."""
_DECORATION = re.compile(r"^models/|:(nitro|floor|exacto|online)$")
"""What Gemini and OpenRouter allow around a name, and leaves the rate for its tokens alone."""
_OWN_SERVER = re.compile(r":(11434|1234)(/|$)")
"""Ollama's and LM Studio's ports."""
_OWN_COPY = re.compile(r":(latest|[0-9.x]+[bm])\b|\.gguf$")
"""Names such as deepseek-r1:8b."""


@dataclass(slots=True)
class Reported:
    """What a server said of one request, beyond its totals."""

    counts: Mapping[str, Any] = field(default_factory=dict)
    """Its `usage`, as it came."""
    tier: object = None
    searches: Mapping[str, int] = field(default_factory=dict)
    """Those that `counts` leaves out, by the table's names for them."""

    @property
    def cache_writes(self) -> int:
        details = self.counts.get("input_tokens_details") or self.counts.get("prompt_tokens_details")
        return _count(self.counts, "cache_creation_input_tokens") or _count(details, "cache_write_tokens")


def _count(counts: object, name: str) -> int:
    found = counts.get(name) if isinstance(counts, Mapping) else None
    return max(found, 0) if isinstance(found, int) else 0


def priced(model: Model, usage: Usage, reported: Reported | None = None) -> Usage:
    """One request's usage with its cost."""
    cost = None
    if model.price:
        cost = _own_cost(model.price, usage, reported or Reported())
    elif listing := listing_of(model):
        cost = _listed_cost(listing, model, usage, reported or Reported())
    return usage.model_copy(update={"cost": cost})


def _own_cost(price: Price, usage: Usage, reported: Reported) -> float:
    cached = min(usage.cached_tokens, usage.input_tokens)
    written = min(reported.cache_writes, usage.input_tokens - cached)
    for_an_hour = min(_count(reported.counts.get("cache_creation"), "ephemeral_1h_input_tokens"), written)
    write_rate = price.input * _WRITE_OVER_INPUT if price.cache_write is None else price.cache_write
    millionths = (
        (usage.input_tokens - cached - written) * price.input
        + cached * (price.input if price.cached is None else price.cached)
        + (written - for_an_hour + for_an_hour * _HOUR_OVER_WRITE) * write_rate
        + usage.output_tokens * price.output
    )
    return rounded(millionths / 1e6)


def _listed_cost(listing: Listing, model: Model, usage: Usage, reported: Reported) -> float | None:
    import genai_prices

    provider, listed = listing
    terms = {
        "service_tier": reported.tier or model.settings.get("service_tier"),
        "speed": reported.counts.get("speed") or model.settings.get("speed"),
    }
    context: Any = {name: value for name, value in terms.items() if isinstance(value, str)}
    # The totals are ours, since they may be estimates, or hold reasoning that the server counts apart.
    totals = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": min(usage.cached_tokens, usage.input_tokens),
    }
    written = {"cache_write_tokens": reported.cache_writes}  # A gateway may give them in Anthropic's words.
    for counts in ({**written, **_details(model, reported), **reported.searches, **totals}, totals):
        with suppress(ValueError):  # Details that contradict the totals must not make the call free.
            found = listed.calc_price(
                genai_prices.Usage(**{name: count for name, count in counts.items() if count}),
                provider,
                price_context=context or None,
            )
            return rounded(float(found.total_price))
    return None


def _details(model: Model, reported: Reported) -> dict[str, Any]:
    if reported.counts:
        reader, layout = reader_of(model.api)
        with suppress(ValueError):
            return vars(reader.extract_usage({"usage": reported.counts}, api_flavor=layout)[1])
    return {}


def check_priced(model: Model | None, limit: str) -> None:
    """`limit` names what needs the prices of the model and its fallbacks."""
    while model:
        if not (model.price or listing_of(model)):
            raise TeamError(
                f"{limit} cannot hold, because the price of model {model.name!r} is unknown. Give it in US "
                f"dollars for a million tokens: Model({model.name!r}, price=Price(input=..., output=...))."
            )
        model = model.fallback


def listing_of(model: Model) -> Listing | None:
    """The first look-up loads the table, which takes a moment."""
    if model.price or model.vendor in _SELF_HOSTED:
        return None
    variable = "ANTHROPIC_BASE_URL" if model.api == "messages" else "OPENAI_BASE_URL"
    return _listing(model.name, model.vendor, model.base_url or os.environ.get(variable, "").strip())


@cache
def _listing(name: str, vendor: str | None, url: str) -> Listing | None:
    name = _DECORATION.sub("", name.lower())
    maker, _, bare = name.rpartition("/")
    # A server that the table does not know is taken for a gateway to the vendor, or to the model's maker.
    if provider := _provider(url=url) or _provider(id=vendor):
        is_makers = maker and _provider(id=maker) is provider
        return _in(provider, name) or (_in(provider, bare) if is_makers else None)
    if _OWN_SERVER.search(url) or _OWN_COPY.search(name):
        return None
    first, _, rest = name.partition("/")
    return _in(_provider(id=first) if rest else None, rest) or _in(_provider(model=name), name)


def _provider(
    *, model: str | None = None, id: str | None = None, url: str | None = None
) -> "Provider | None":
    from genai_prices.data_snapshot import get_snapshot

    with suppress(LookupError):
        return get_snapshot().find_provider(model, _PROVIDERS.get(id or "", id), url)
    return None


def _in(provider: "Provider | None", name: str) -> Listing | None:
    from genai_prices.data_snapshot import get_snapshot

    listed = provider.find_model(name, all_providers=get_snapshot().providers) if provider else None
    return (provider, listed) if provider and listed else None


@cache
def reader_of(api: str) -> tuple["Provider", str]:
    """Who defines an API's counts, and the table's name for their layout."""
    provider = _provider(id="anthropic" if api == "messages" else "openai")
    assert provider
    return provider, "default" if api == "messages" else api


def most_cost(model: Model, input_tokens: int) -> float | None:
    """About the most that one call can cost, on the model or a fallback. None if a price is unknown."""
    written = next(filter(None, map(model.settings.get, ANSWER_LIMITS)), _LONG_ANSWER_TOKENS)
    cost = priced(model, Usage(model_calls=1, input_tokens=input_tokens, output_tokens=written)).cost
    other = most_cost(model.fallback, input_tokens) if model.fallback else 0
    return None if cost is None or other is None else max(cost, other)
