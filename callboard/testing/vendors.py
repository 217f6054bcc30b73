"""How each server departs from OpenAI's. Only data: the wire modules act on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from callboard.testing.faults import HttpError


@dataclass(frozen=True)
class VendorProfile:
    prefix: str
    """The path of the base URL."""
    deployments: bool = False
    """Also serves Azure's dated addresses, and reads the `api-key` header."""
    responses: bool = True
    conversations: bool = False
    """Without the Conversations API, a request's `conversation` is silently ignored."""
    stores: bool = False
    previous_response: Literal["followed", "ignored"] = "followed"
    rules: Mapping[str, HttpError] = field(default_factory=dict)
    """Rules of its own, in the order of checking, each with its error."""
    waives: frozenset[str] = frozenset()
    """OpenAI's rules on tools and names that it does not have."""
    unstored_item_status: int = 404
    overflow: HttpError | None = None
    errors_in_array: bool = False
    hoists_system_messages: bool = False
    echoes_trailing_assistant: bool = False
    call_ids: Literal["prefixed", "nine_characters", "empty"] = "prefixed"
    signs_calls: bool = False
    reasoning_content: bool = False
    reasoning_details: bool = False
    """Reasoning streams in pieces, the last of which signs the whole."""
    reasoning_counted_apart: bool = False
    """Its tokens are in the total, but not in `completion_tokens`."""
    relays_errors: bool = False
    """The provider's error is JSON in `metadata.raw`."""
    schema_hides_tools: bool = False
    """An output's schema becomes a grammar, so the model cannot call its tools."""
    truncates: bool = False
    """The oldest messages are dropped, without an error, until the rest fits the window."""
    filter_chunks: bool = False
    """Chat streams have chunks without choices, and choices without a delta."""
    streamed_calls_finish: str = "tool_calls"
    calls_share_index: bool = False
    bare_responses: bool = False
    """Events are not numbered, calls have no item id, and a response that was cut off counts as completed."""


_OPENAI_ONLY = frozenset({"strict_schema", "tools_with_reasoning_effort", "message_name"})
_ALTERNATE = "Conversation roles must alternate user/assistant/user/assistant/..."

VENDORS: Mapping[str, VendorProfile] = {
    "openai": VendorProfile("/v1", conversations=True, stores=True),
    "azure": VendorProfile(
        "/openai/v1",
        deployments=True,
        conversations=True,
        stores=True,
        unstored_item_status=400,
        filter_chunks=True,
    ),
    "anthropic": VendorProfile(
        "/anthropic/v1",
        responses=False,
        waives=_OPENAI_ONLY,
        hoists_system_messages=True,
        rules={
            "trailing_assistant": HttpError(
                400,
                "This model does not support assistant message prefill. "
                "The conversation must end with a user message.",
            )
        },
    ),
    "gemini": VendorProfile(
        "/gemini/v1",
        responses=False,
        waives=_OPENAI_ONLY,
        errors_in_array=True,
        call_ids="empty",
        signs_calls=True,
        streamed_calls_finish="stop",
        rules={
            "missing_thought_signature": HttpError(
                400,
                "Function call is missing a thought_signature in functionCall parts.",
                "INVALID_ARGUMENT",
            ),
            "schema_beside_tools": HttpError(
                400,
                "Function calling with a response mime type: 'application/json' is unsupported",
                "INVALID_ARGUMENT",
            ),
        },
    ),
    "deepseek": VendorProfile(
        "/deepseek/v1",
        responses=False,
        waives=_OPENAI_ONLY,
        reasoning_content=True,
        rules={
            "missing_reasoning_content": HttpError(
                400, "The `reasoning_content` in the thinking mode must be passed back to the API."
            ),
            "schema_unsupported": HttpError(400, "This response_format type is unavailable now"),
        },
    ),
    "mistral": VendorProfile(
        "/mistral/v1",
        responses=False,
        waives=_OPENAI_ONLY,
        call_ids="nine_characters",
        rules={
            "call_id_format": HttpError(
                400, "Tool call id must be a-z, A-Z, 0-9, with a length of 9.", "3280"
            ),
            "trailing_assistant": HttpError(
                400, "Expected last role User or Tool (or Assistant with prefix True) for serving", "3230"
            ),
            "user_after_tool": HttpError(400, "Unexpected role 'user' after role 'tool'", "3230"),
        },
    ),
    "groq": VendorProfile(
        "/groq/v1",
        responses=False,
        waives=_OPENAI_ONLY,
        rules={
            "schema_beside_tools": HttpError(400, "json mode cannot be combined with tool/function calling")
        },
    ),
    "xai": VendorProfile(
        "/xai/v1",
        responses=False,
        waives=_OPENAI_ONLY,
        reasoning_counted_apart=True,
        overflow=HttpError(
            400, "This model's maximum prompt length is 131072 but the request contains more."
        ),
    ),
    "openrouter": VendorProfile(
        "/openrouter/v1",
        responses=False,
        waives=_OPENAI_ONLY,
        reasoning_details=True,
        relays_errors=True,
        rules={
            "missing_reasoning_details": HttpError(
                400, "Gemini models require OpenRouter reasoning details to be preserved in each request."
            )
        },
    ),
    "vllm": VendorProfile(
        "/vllm/v1",
        waives=_OPENAI_ONLY,
        schema_hides_tools=True,
        rules={"roles_must_alternate": HttpError(400, _ALTERNATE)},
    ),
    "llama.cpp": VendorProfile(
        "/llama.cpp/v1",
        waives=_OPENAI_ONLY,
        echoes_trailing_assistant=True,
        bare_responses=True,
        schema_hides_tools=True,
        overflow=HttpError(
            400,
            "the request exceeds the available context size, try increasing it",
            type="exceed_context_size_error",
        ),
        rules={
            "previous_response_unsupported": HttpError(
                400, "llama.cpp does not support 'previous_response_id'."
            ),
            "untyped_assistant_message": HttpError(400, "Cannot determine type of 'item'"),
            "item_reference_unsupported": HttpError(400, "Cannot determine type of 'item'"),
            "reasoning_without_text": HttpError(400, "item['content'] is not an array"),
            "two_trailing_assistants": HttpError(
                400, "Cannot have 2 or more assistant messages at the end of the list."
            ),
            "malformed_arguments": HttpError(
                500, "Failed to parse tool call arguments as JSON", type="server_error"
            ),
            "roles_must_alternate": HttpError(500, _ALTERNATE, type="server_error"),
        },
    ),
    "ollama": VendorProfile(
        "/ollama/v1",
        waives=_OPENAI_ONLY,
        previous_response="ignored",
        streamed_calls_finish="stop",
        calls_share_index=True,
        schema_hides_tools=True,
        truncates=True,
    ),
    # Hands out response ids and accepts them back, but remembers nothing.
    "mlx": VendorProfile("/mlx/v1", waives=_OPENAI_ONLY, previous_response="ignored"),
}
