"""What a model's tokens cost: by its own `Price`, or by the table that genai-prices bundles."""

import os
from functools import cache
from typing import TYPE_CHECKING

from callboard.messages.errors import TeamError
from callboard.messages.usage import Usage, rounded
from callboard.team.model import Model

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

_SELF_HOSTED = ("vllm", "llama.cpp", "ollama")
_PROVIDERS = {"gemini": "google", "xai": "x-ai"}
"""The table's names for our vendors, where they differ."""


def priced(model: Model, usage: Usage, cache_writes: int = 0) -> Usage:
    """One request's usage with its cost. `cache_writes` of its input tokens were written to a cache."""
    cached, cost = min(usage.cached_tokens, usage.input_tokens), None
    if price := model.price:
        rate = price.input if price.cached is None else price.cached
        fresh = usage.input_tokens - cached
        cost = rounded((fresh * price.input + cached * rate + usage.output_tokens * price.output) / 1e6)
    elif listing := listing_of(model):
        cost = _listed_cost(listing, model, usage, cached, cache_writes)
    return usage.model_copy(update={"cost": cost})


def _listed_cost(
    listing: "tuple[Provider, ModelInfo]", model: Model, usage: Usage, cached: int, cache_writes: int
) -> float | None:
    import genai_prices

    provider, listed = listing
    tier = model.settings.get("service_tier")
    try:
        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=cached,
            cache_write_tokens=cache_writes,
        )
        found = listed.calc_price(counts, provider, price_context={"service_tier": tier} if tier else None)
    except ValueError:  # Counts that contradict each other must not cost the answer.
        return None
    return rounded(float(found.total_price))


def listing_of(model: Model) -> "tuple[Provider, ModelInfo] | None":
    """The first look-up loads the table, which takes a moment."""
    if model.price or model.vendor in _SELF_HOSTED:
        return None
    variable = "ANTHROPIC_BASE_URL" if model.api == "messages" else "OPENAI_BASE_URL"
    return _listing(model.name, model.vendor, model.base_url or os.environ.get(variable, "").strip())


@cache
def _listing(name: str, vendor: str | None, url: str) -> "tuple[Provider, ModelInfo] | None":
    from genai_prices.data_snapshot import get_snapshot

    table = get_snapshot()
    # A server that the table does not know is taken for a gateway to the vendor, or to the model's maker.
    for clue in (
        (None, None, url),
        (None, _PROVIDERS.get(vendor or "", vendor), None),
        (name.lower(), None, None),
    ):
        try:
            provider = table.find_provider(*clue)
        except LookupError:
            continue
        listed = provider.find_model(name.lower(), all_providers=table.providers)
        return (provider, listed) if listed else None
    return None


def check_priced(model: Model | None, limit: str) -> None:
    """`limit` names what needs the prices of the model and its fallbacks."""
    while model:
        if not (model.price or listing_of(model)):
            raise TeamError(
                f"{limit} cannot hold, because the price of model {model.name!r} is unknown. Give it in US "
                f"dollars for a million tokens: Model({model.name!r}, price=Price(input=..., output=...))."
            )
        model = model.fallback
