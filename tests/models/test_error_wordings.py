"""Vendors' errors, in the words of their documentation and of public reports, and what each is taken for."""

import json

import pytest

from callboard.models.failures import Kind, reported


def error(message, **more):
    return {"error": {"message": message, "type": "invalid_request_error", **more}}


def relayed(raw):
    return {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}}


WORDINGS = {
    Kind.OVERFLOW: [
        "prompt is too long: 201000 tokens > 200000 maximum",
        "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000",
        "The input token count (1100000) exceeds the maximum number of tokens allowed (1048576).",
        "This model's maximum prompt length is 131072 but the request contains 140000 tokens.",
        "Please reduce the length of the messages or completion.",
        "Input is too long for requested model.",
        "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "Trying to keep the first 9000 tokens when context the overflows. However, the model is loaded with "
        "context length of only 4096 tokens, which is not enough.",
        "Your request exceeded model token limit: 262144",
        "prompt token count of 70000 exceeds the limit of 64000",
        "invalid params, context window exceeds limit",
        "Range of input length should be [1, 129024]",
        "Prompt exceeds max length",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.",
        "too many tokens: total number of tokens in the prompt cannot exceed 4081",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "Context size has been exceeded.",
        "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
    ],
    Kind.FILTERED: [
        "Content Exists Risk",
        "InternalError.Algo.DataInspectionFailed: Input text data may contain inappropriate content.",
        "The request was rejected because it was considered high risk",
        "System detected potentially unsafe or sensitive content in input or generation.",
        "Output blocked by content filtering policy",
        "input new_sensitive (1026)",
    ],
    Kind.BAD_ATTACHMENT: [
        "Timeout while downloading https://example.com/a.png.",
        "Could not process image",
        "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum",
        "Unable to download the file. Please verify the URL and try again.",
        "Invalid content type. image_url is only supported by certain models.",
        "Failed to deserialize the JSON body: messages[0]: unknown variant `image_url`, expected `text`",
        "image input is not supported - hint: you may need to provide the mmproj",
        "Files [file-1] were not found",
    ],
    Kind.REJECTED: [
        "max_tokens is too large: 100000. This model supports at most 16384 completion tokens.",
        "Invalid schema for function 'invalid_image': 'uri' is not a valid format.",
        "Unknown parameter: 'image'.",
        "The file_search tool needs a vector store.",
    ],
}


@pytest.mark.parametrize(("kind", "message"), [(kind, one) for kind in WORDINGS for one in WORDINGS[kind]])
def test_a_wording_is_known_in_every_envelope(kind, message):
    bodies = [error(message), {"error": message}, [error(message)], {"message": message}, message]
    bodies += [relayed(json.dumps(error(message))), relayed(message)]
    for failure in (reported(body, 400) for body in bodies):
        assert failure.kind is kind and message in failure.detail


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (413, "<html>Request Entity Too Large</html>", Kind.OVERFLOW),
        (
            429,
            error("Request too large for gpt-4o on tokens per min", code="rate_limit_exceeded"),
            Kind.OVERFLOW,
        ),
        (429, error("Too many tokens, please wait before trying again."), Kind.RATE_LIMITED),
        (None, error("ThrottlingException: Too many tokens, please wait."), Kind.RATE_LIMITED),
        (
            403,
            {"error": "Content violates usage guidelines. Failed check: SAFETY_CHECK_TYPE_BIO"},
            Kind.FILTERED,
        ),
        (403, error('The model requires moderation. Your input was flagged for "x".'), Kind.FILTERED),
        (403, error("Forbidden"), Kind.BAD_KEY),
        (400, {"error": "Incorrect API key provided: xa***."}, Kind.BAD_KEY),
        (404, error("No endpoints found that support image input"), Kind.BAD_ATTACHMENT),
        (402, error("Insufficient Balance"), Kind.QUOTA),
        (529, error("Overloaded", type="overloaded_error"), Kind.OVERLOADED),
        (None, error("Overloaded", type="overloaded_error"), Kind.OVERLOADED),
        (
            None,
            error("Its model: prompt is too long, insufficient_quota", code="turn_failed"),
            Kind.TURN_FAILED,
        ),
    ],
)
def test_the_status_alone_does_not_decide(status, body, kind):
    assert reported(body, status).kind is kind


@pytest.mark.parametrize(
    ("words", "seconds"),
    [
        ("Please try again in 1.5s.", 1.5),
        ("Please try again in 250ms.", 0.25),
        ("Please try again in 1h2m3s.", 3723),
        ("Please retry after 20 seconds.", 20),
        ("Please retry in 3.25s.", 3.25),
        ("Please try again later.", None),
    ],
)
def test_a_wait_is_read_from_the_message(words, seconds):
    assert reported(error(words, code="rate_limit_exceeded")).retry_after == seconds
