"""What servers say when they refuse a request, sorted by meaning. Matched against code and message."""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# The codes of a served Callboard team whose turn has begun, and may have run tools.
TURN_FAILED = re.compile(
    r"(turn_failed|limit_reached|blocked|cancelled|text_withdrawn|conversation_closed)\b"
)

QUOTA = _any_of(
    r"insufficient_quota|billing_(hard_limit|error)|credit balance is too low",
    r"insufficient (balance|credits)|reached your specified (workspace )?API usage limits",
    r"used all available credits|exceeded_current_quota",
)
BAD_KEY = _any_of(r"invalid_api_key|authentication_error|api key not valid|valid api key|incorrect api key")
UNKNOWN_MODEL = _any_of(
    r"model_not_found|DeploymentNotFound|invalid.model|unknown model|model not exist|not_found_error model:",
    r"\bmodels?\b[ /]\S+ (is )?(not found|does not exist)",
)
RATE_LIMIT = _any_of(r"rate_limit|RESOURCE_EXHAUSTED|ThrottlingException|too many requests")
# Sent as a rate limit, although no wait makes room for the request.
LARGER_THAN_RATE = _any_of(r"request too large for")

OVERFLOW = _any_of(
    r"context.(length|window|size).(has been )?exceed|exceed_context_size|context overflow",
    r"(exceed|greater than|longer than|larger than|overflow)\D{0,40}context.(length|window|size|limit)",
    r"loaded with context length of only",
    r"maximum (context|prompt|input|model|sequence) length|max_prompt_tokens|max_seq_len",
    r"\b(prompt|input|messages?|request|conversation) (is |was )?too (long|large)|request_too_large",
    r"\b(prompt|input|request) exceed(s|ed) (the )?max(imum)? (length|size)",
    r"exceed\w* (the )?(model('s)? )?token limit|token limit exceeded|tokens_limit_reached",
    r"(input|prompt) (tokens|token count|length)\b.{0,30}exceed|exceeds the maximum number of tokens",
    r"too many (input tokens|tokens|total text bytes)|`inputs` tokens \+ `max_new_tokens` must be",
    r"reduce the length of the (messages|prompt)|range of input length should be",
    r"string_above_max_length.*\.(content|output|text)'",
)

FILTERED = _any_of(
    r"content_filter|invalid_prompt|content.(management.|filtering.)?policy",  # OpenAI, Azure, Anthropic
    r"ResponsibleAIPolicyViolation|cyber_policy|bio_policy|moderation_blocked",
    r"requires moderation|(input|prompt) was flagged",  # OpenRouter
    r"content violates usage guidelines",  # xAI
    r"content exists risk",  # DeepSeek
    r"data_?inspection_?failed",  # Alibaba
    r"PROHIBITED_CONTENT",  # Gemini
    r"unsafe or sensitive content|^1301\b",  # Z.ai
    r"considered high risk|new_sensitive|SensitiveContentDetected",  # Moonshot, MiniMax, Volcengine
)
BAD_ATTACHMENT = _any_of(
    r"\b(invalid|unsupported|empty)_(base64|image|file)|\bimage_(parse_error|too_|file_)|failed_to_download",
    r"(error|timeout) while downloading|files? \S+ (was |were )?not found",
    r"(unable to|failed to|could not) (download|fetch|load|process) (the |input )?(file|image|pdf)",
    r"image (exceeds|dimensions exceed)|(unsupported|invalid) image\b|unsupported (mime|file) type",
    r"(not|that) support (image|vision|pdf|file)|image_url is only supported|not a multimodal model",
    r"(image|file) (inputs?|urls?) (is|are) (not support|not allow|only allow)",
    r"at most \d+ image|too many images|too much media",
    r"(invalid value:|unknown variant) ['`](input_)?(file|image|image_url)['`]",
    r"content(\[\d+\]|\.\d+)\.(image|document|pdf|file)",
)
MALFORMED_CALL = _any_of(r"tool_use_failed|json_validate_failed|output_parse_failed|error parsing tool call")
MISSING_STATE = _any_of(r"\b(item|conversation|response|container|file)\b.*(not found|expired)")
# About reasoning, item ids and hosted calls, which a request can do without.
NATIVE_STALE = _any_of(r"encrypted|container")
NATIVE_SUSPECTED = _any_of(
    r"encrypted|container|reasoning|thinking|signature|extra_content|item|input\[",
    r"no tool output found|approval request|server_tool_use|tool_result|citation",
)
# Only a short cut: without one of these, an experiment finds out that the conversation is not at fault.
NOT_THE_VIEW = _any_of(
    r"(unknown|unsupported|unrecognized) (request )?(parameter|field|argument)",
    r"extra inputs are not permitted|\btool ['\"`]|\btools[.\[]\d|tool_choice|\bquota\b",
)
SCHEMA_SUSPECTED = _any_of(r"schema|grammar|structured.output|(response|output|text).format")
LASTING = _any_of(r"invalid|policy|not_found|unsupported|permission")
"""For an error inside a stream, which has no status."""

WAIT = _any_of(r"(?:try again|retry) (?:in|after) ((?:[0-9]+(?:\.[0-9]+)? ?(?:ms|[hms]))+)")
