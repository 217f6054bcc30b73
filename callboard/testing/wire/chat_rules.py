"""The rules of Chat Completions."""

import re

from callboard.testing.vendors import VendorProfile
from callboard.testing.wire.errors import Json, check_choice, check_length, check_not_empty, refused, require
from callboard.testing.wire.tool_rules import check_function, check_name, check_output_format

_ROLES = ("system", "assistant", "user", "tool", "developer")
_GPT_VERSION = re.compile(r"gpt-(\d+)(?:\.(\d+))?(?:-|$)")


def check_chat(body: Json, model: str, vendor: VendorProfile) -> None:
    messages = require(body, "messages", list)
    check_not_empty("no_input", messages, "messages")
    for index, message in enumerate(messages):
        _check_message(message, f"messages[{index}]", vendor)
    _check_calls_answered(messages)
    _check_tools(body, vendor)
    if body.get("tools") and "tools_with_reasoning_effort" not in vendor.waives:
        _check_reasoning_effort(model, body.get("reasoning_effort"))
    if (format := body.get("response_format") or {}).get("type") == "json_schema":
        schema = require(format, "json_schema", dict, "response_format")
        check_output_format(schema, "response_format.json_schema", vendor)
    if body.get("stream_options") and not body.get("stream"):
        message = "The 'stream_options' parameter is only allowed when 'stream' is enabled."
        raise refused("stream_options_without_stream", message, param="stream_options")


def _check_message(message: Json, path: str, vendor: VendorProfile) -> None:
    role = require(message, "role", str, path)
    check_choice("unknown_role", role, _ROLES, f"{path}.role")
    if "name" in message and "message_name" not in vendor.waives:
        check_name("message_name", message["name"], f"{path}.name")
    calls = message.get("tool_calls")
    check_not_empty("empty_tool_calls", calls, f"{path}.tool_calls")
    for index, call in enumerate(calls or ()):
        where = f"{path}.tool_calls[{index}]"
        check_length("call_id_too_long", require(call, "id", str, where), 40, f"{where}.id")
        function = require(call, "function", dict, where)
        check_name("tool_name", require(function, "name", str, f"{where}.function"), f"{where}.function.name")
        require(function, "arguments", str, f"{where}.function")
    if role == "tool":
        require(message, "tool_call_id", str, path)
    if isinstance(content := message.get("content"), list):
        allowed = ("text", "image_url", "input_audio", "file") if role == "user" else ("text", "refusal")
        for index, part in enumerate(content):
            check_choice("wrong_content_part", part.get("type"), allowed, f"{path}.content[{index}].type")
    elif content is not None or not (calls or message.get("refusal")):
        require(message, "content", str, path)


def _check_calls_answered(messages: list[Json]) -> None:
    unanswered: list[str] = []
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            if unanswered:
                break
            unanswered = [call["id"] for call in message.get("tool_calls") or ()]
        elif message["tool_call_id"] in unanswered:
            unanswered.remove(message["tool_call_id"])
        else:
            # The misspelling is the API's.
            text = (
                "Invalid parameter: messages with role 'tool' must be a response to a preceeding message "
                "with 'tool_calls'."
            )
            raise refused("output_without_call", text, param=f"messages.[{index}].role")
    if unanswered:
        text = (
            "An assistant message with 'tool_calls' must be followed by tool messages responding to each "
            "'tool_call_id'. The following tool_call_ids did not have response messages: "
            + ", ".join(unanswered)
        )
        raise refused("call_without_output", text, param="messages")


def _check_tools(body: Json, vendor: VendorProfile) -> None:
    check_not_empty("empty_tools", body.get("tools"), "tools")
    tools = body.get("tools") or []
    check_length("too_many_tools", tools, 128, "tools")
    for index, tool in enumerate(tools):
        path = f"tools[{index}]"
        check_choice("unknown_tool_type", tool.get("type"), ("function", "custom"), f"{path}.type")
        if tool["type"] == "function":
            check_function(require(tool, "function", dict, path), f"{path}.function", 64, vendor)
    for option in ("tool_choice", "parallel_tool_calls"):
        if not tools and body.get(option) is not None:
            message = f"Invalid value for '{option}': '{option}' is only allowed when 'tools' are specified."
            raise refused("tool_option_without_tools", message, param=option)


def _check_reasoning_effort(model: str, effort: str | None) -> None:
    named = _GPT_VERSION.match(model)
    # Azure spells gpt-3.5 without its dot.
    if named is None or named[1] == "35" or effort == "none":
        return
    # From 5.6 the models reason unless told not to, so leaving the setting out is refused as well.
    if (int(named[1]), int(named[2] or 0)) >= ((5, 6) if effort is None else (5, 4)):
        message = (
            f"Function tools with reasoning_effort are not supported for {model} in /v1/chat/completions. "
            "Please use /v1/responses instead."
        )
        raise refused("tools_with_reasoning_effort", message, param="reasoning_effort")
