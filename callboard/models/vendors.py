"""Every way in which one vendor's server differs from another's, as data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from callboard.team.model import Api, VendorName


@dataclass(frozen=True, slots=True)
class Vendor:
    """The defaults suit a server of which nothing is known."""

    hosts: tuple[str, ...] = ()
    """Domains of the hosted service, which always wants a key."""
    key_variable: str | None = None
    """Holds the key that this vendor issued."""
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
    """Each of the assistant's messages must carry `reasoning_content`."""
    stand_in_signature: str | None = None
    """Each message with calls must carry a thought signature. This one is accepted for calls that lack it."""
    binds_thinking: bool = False
    """Thinking is refused after a changed prompt, although the model's name does not say so."""
    plain_parameter_names: bool = False
    """The names of a tool's parameters have only ASCII letters, digits, `_`, `.` and `-`."""
    loads_tools_in: tuple[Api, ...] = ()
    """Where a tool can be added in the middle of the history, which keeps the prompt's cache."""
    encrypts_on_request: bool = False
    """Reasoning can be replayed only if `include` asked for it."""

    schema_apis: tuple[Api, ...] = ("responses", "chat")
    """Where it enforces an output's schema. Elsewhere the schema goes into the instructions."""
    schema_beside_tools: bool = False
    """Many servers refuse the two together, or make the schema a grammar that has no room for a call."""
    may_truncate: bool = False
    """It may cut a prompt that is too long, without an error."""
    reports_cutoff: bool = False
    """A response that reached `max_output_tokens` is sure to be marked incomplete."""


_SKIP_SIGNATURE = "skip_thought_signature_validator"

VENDORS: Mapping[VendorName, Vendor] = {
    "openai": Vendor(
        hosts=("api.openai.com",),
        key_variable="OPENAI_API_KEY",
        keeps_history=True,
        loads_tools_in=("responses",),
        reports_cutoff=True,
        cue_role="developer",
        schema_beside_tools=True,
    ),
    "azure": Vendor(
        hosts=("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com", "openai.azure.us"),
        key_variable="AZURE_OPENAI_API_KEY",
        key_header="api-key",
        has_deployments=True,
        cue_role="developer",
        reports_cutoff=True,
        schema_beside_tools=True,
    ),
    "anthropic": Vendor(
        hosts=("api.anthropic.com",),
        key_variable="ANTHROPIC_API_KEY",
        keeps_history=False,
        plain_parameter_names=True,
        loads_tools_in=("messages",),
        schema_apis=("messages",),
        schema_beside_tools=True,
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
        schema_apis=(),
    ),
    "mistral": Vendor(
        hosts=("api.mistral.ai",),
        key_variable="MISTRAL_API_KEY",
        keeps_history=False,
        user_may_follow_tool=False,
        nine_character_call_ids=True,
    ),
    "groq": Vendor(hosts=("api.groq.com",), key_variable="GROQ_API_KEY", keeps_history=False),
    "xai": Vendor(hosts=("api.x.ai",), key_variable="XAI_API_KEY"),
    "openrouter": Vendor(hosts=("openrouter.ai",), key_variable="OPENROUTER_API_KEY", keeps_history=False),
    "vllm": Vendor(alternates=True, user_may_follow_tool=False),
    # Only some of its chat templates insist on alternation, and those say so: see the corrections below.
    "llama.cpp": Vendor(keeps_history=False, schema_apis=("chat",), cue_role="system"),
    "ollama": Vendor(keeps_history=False, unsupported_fields=frozenset({"tool_choice"}), may_truncate=True),
    "generic": Vendor(may_truncate=True),
}

_UNSUPPORTED = r"(not support|unsupported|unknown (parameter|field)|unrecognized|not permitted|not allowed)"


def _refuses(name: str) -> str:
    return rf"{name}.*{_UNSUPPORTED}|{_UNSUPPORTED}.*{name}"


# A proxy or a local server hides its vendor, but its errors say what it needs.
_CORRECTIONS: tuple[tuple[str, dict[str, Any]], ...] = (
    (r"roles must alternate", {"alternates": True, "user_may_follow_tool": False, "cue_role": "user"}),
    (r"system message must be at the beginning", {"cue_role": "user"}),
    (r"unexpected role 'user' after role 'tool'", {"user_may_follow_tool": False}),
    (r"tool call id.*length of 9|^3280 ", {"nine_character_call_ids": True}),
    (r"reasoning_content.*must be passed back", {"wants_reasoning_content": True}),
    (r"bound to a different conversation", {"binds_thinking": True}),
    (r"property keys should match pattern", {"plain_parameter_names": True}),
    (r"additional_tools|missing namespace|tool.reference|defer_loading", {"loads_tools_in": ()}),
    (r"missing a thought_signature", {"stand_in_signature": _SKIP_SIGNATURE}),
    (
        r"cannot be combined with tool|function calling with a response mime type",
        {"schema_beside_tools": False},
    ),
    (r"response_format type is unavailable|schema is too complex|compiled grammar", {"schema_apis": ()}),
    (
        r"output_config\.format|" + _refuses(r"(response.format|json_schema|output.format)"),
        {"schema_apis": ()},
    ),
    (_refuses("cache_control"), {"unsupported_fields": frozenset({"cache_control"})}),
    (_refuses(r"\.phase\b"), {"unsupported_fields": frozenset({"phase"})}),
    (r"zero data retention", {"keeps_history": False}),
    (_refuses(r"(previous_response_id|['\"`](conversation|store)['\"`])"), {"keeps_history": False}),
    (_refuses("stream_options"), {"unsupported_fields": frozenset({"stream_options"})}),
    (
        r"encrypted content is not supported|" + _refuses(r"['\"`]include['\"`]"),
        {"unsupported_fields": frozenset({"include"})},
    ),
)


def vendor_of_host(host: str) -> VendorName | None:
    """The hosted service that a host name belongs to, if any."""
    for name, vendor in VENDORS.items():
        if any(host == domain or host.endswith(f".{domain}") for domain in vendor.hosts):
            return name
    return None


def adapted(vendor: Vendor, wording: str) -> Vendor:
    """The vendor, corrected by what a server's error gives away. Corrections only ever add up."""
    for pattern, changes in _CORRECTIONS:
        if re.search(pattern, wording, re.IGNORECASE | re.DOTALL):
            unsupported = vendor.unsupported_fields | changes.get("unsupported_fields", frozenset())
            vendor = replace(vendor, **{**changes, "unsupported_fields": unsupported})
    return vendor
