"""Finding a model in the table that genai-prices bundles."""

import os
import re
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from callboard.team.model import Model

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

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
