"""Every way in which an OpenAI-compatible server differs, as data. No other module names a vendor."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from callboard.team.model import VendorName


@dataclass(frozen=True, slots=True)
class Vendor:
    """The defaults suit a server of which nothing is known."""

    hosts: tuple[str, ...] = ()
    """Domains of the hosted service, which always wants a key."""
    key_variable: str | None = None
    """Read before OPENAI_API_KEY."""
    key_header: str | None = None
    """Carries the key in place of `Authorization`."""
    has_deployments: bool = False
    """Paths begin with `/openai`, and name the deployment where an `api-version` is given."""
    keeps_history: bool | None = None
    """Whether `previous_response_id` and `conversation` work. None: find out before relying on them."""
    unsupported_fields: frozenset[str] = frozenset()

    cue_role: Literal["user", "system", "developer"] = "user"
    """A system message steers best, but some servers move it to the top or refuse it in mid-conversation."""
    alternates: bool = False
    """The user speaks first, and neither side speaks twice in a row."""
    user_may_follow_tool: bool = True
    nine_character_call_ids: bool = False

    wants_reasoning_content: bool = False
    """Each message with calls must carry `reasoning_content`."""
    stand_in_signature: str | None = None
    """Each message with calls must carry a thought signature. This one is accepted for calls that lack it."""
    encrypts_on_request: bool = False
    """Reasoning can be replayed only if `include` asked for it."""

    enforces_schema: Literal["always", "in_chat_without_tools", "never"] = "always"
    """Where it does not, an output's schema goes into the instructions."""
    reports_cutoff: bool = False
    """A response that reached `max_output_tokens` is sure to be marked incomplete."""


_SKIP_SIGNATURE = "skip_thought_signature_validator"

VENDORS: Mapping[VendorName, Vendor] = {
    "openai": Vendor(
        hosts=("api.openai.com",), keeps_history=True, reports_cutoff=True, cue_role="developer"
    ),
    "azure": Vendor(
        hosts=("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com", "openai.azure.us"),
        key_variable="AZURE_OPENAI_API_KEY",
        key_header="api-key",
        has_deployments=True,
        cue_role="developer",
        reports_cutoff=True,
    ),
    "anthropic": Vendor(
        hosts=("api.anthropic.com",),
        key_variable="ANTHROPIC_API_KEY",
        keeps_history=False,
        enforces_schema="never",
    ),
    "gemini": Vendor(
        hosts=("generativelanguage.googleapis.com",),
        key_variable="GEMINI_API_KEY",
        keeps_history=False,
        stand_in_signature=_SKIP_SIGNATURE,
    ),
    "deepseek": Vendor(
        hosts=("api.deepseek.com",),
        key_variable="DEEPSEEK_API_KEY",
        keeps_history=False,
        wants_reasoning_content=True,
    ),
    "mistral": Vendor(
        hosts=("api.mistral.ai",),
        key_variable="MISTRAL_API_KEY",
        keeps_history=False,
        user_may_follow_tool=False,
        nine_character_call_ids=True,
    ),
    "vllm": Vendor(alternates=True, user_may_follow_tool=False),
    # Only some of its chat templates insist on alternation, and those say so: see the lessons below.
    "llama.cpp": Vendor(keeps_history=False, enforces_schema="in_chat_without_tools", cue_role="system"),
    "ollama": Vendor(keeps_history=False, unsupported_fields=frozenset({"tool_choice"})),
    "generic": Vendor(),
}

_UNSUPPORTED = r"(not support|unsupported|unknown (parameter|field)|unrecognized|not permitted|not allowed)"


def _refuses(name: str) -> str:
    return rf"{name}.*{_UNSUPPORTED}|{_UNSUPPORTED}.*{name}"


# A proxy or a local server hides its vendor, but its complaints say what it needs.
_LESSONS: tuple[tuple[str, dict[str, Any]], ...] = (
    (r"roles must alternate", {"alternates": True, "user_may_follow_tool": False, "cue_role": "user"}),
    (r"system message must be at the beginning", {"cue_role": "user"}),
    (r"unexpected role 'user' after role 'tool'", {"user_may_follow_tool": False}),
    (r"tool call id.*length of 9|^3280 ", {"nine_character_call_ids": True}),
    (r"reasoning_content.*must be passed back", {"wants_reasoning_content": True}),
    (r"missing a thought_signature", {"stand_in_signature": _SKIP_SIGNATURE}),
    (r"zero data retention", {"keeps_history": False}),
    (_refuses(r"(previous_response_id|['\"`](conversation|store)['\"`])"), {"keeps_history": False}),
    (_refuses("stream_options"), {"unsupported_fields": frozenset({"stream_options"})}),
    (
        r"encrypted content is not supported|" + _refuses(r"['\"`]include['\"`]"),
        {"unsupported_fields": frozenset({"include"})},
    ),
)


def vendor_of_host(host: str) -> Vendor | None:
    """The hosted service that a host name belongs to, if any."""
    for vendor in VENDORS.values():
        if any(host == domain or host.endswith(f".{domain}") for domain in vendor.hosts):
            return vendor
    return None


def adapted(vendor: Vendor, complaint: str) -> Vendor:
    """The vendor, corrected by what a server's complaint gives away. Lessons only ever add up."""
    for pattern, changes in _LESSONS:
        if re.search(pattern, complaint, re.IGNORECASE | re.DOTALL):
            unsupported = vendor.unsupported_fields | changes.get("unsupported_fields", frozenset())
            vendor = replace(vendor, **{**changes, "unsupported_fields": unsupported})
    return vendor
