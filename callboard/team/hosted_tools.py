"""Which of a provider's tools can be offered: those that the provider also runs."""

import re
from collections.abc import Mapping
from typing import Any

from callboard.messages.errors import TeamError

# Anthropic's have a date after their name.
_RUN_BY_THE_CLIENT = re.compile(
    r"computer(_use_preview)?|local_shell|apply_patch|custom|namespace"
    r"|(bash|text_editor|computer|browser|memory)(_toolset)?_\d+"
)


def check_hosted_tool(owner: str, tool: Mapping[str, Any]) -> None:
    kind = tool.get("type")
    if not isinstance(kind, str) or kind == "function":
        raise TeamError(f"{owner}: a dict among the tools declares a hosted tool by its 'type': {tool!r}.")
    if advice := _advice(kind, tool):
        raise TeamError(
            f"{owner}: the provider would wait for Callboard to answer each use of the tool {kind!r}, "
            f"which Callboard cannot do. {advice}"
        )


def _advice(kind: str, tool: Mapping[str, Any]) -> str | None:
    if _RUN_BY_THE_CLIENT.fullmatch(kind):
        return "Write it as a function of your own."
    if kind == "shell" and not str(_field(tool, "environment", "type")).startswith("container"):
        return "Give it environment={'type': 'container_auto'}, or write it as a function of your own."
    if kind == "tool_search" and tool.get("execution") == "client":
        return "Give it execution='server'."
    if kind == "mcp" and not _never_asks(tool):
        return "Give it require_approval='never', or use MCPServer(..., approval=True)."
    return None


def _never_asks(mcp: Mapping[str, Any]) -> bool:
    """The provider asks for approval of every tool that is not exempt."""
    if mcp.get("require_approval") == "never":
        return True
    allowed = _field(mcp, "allowed_tools", "tool_names") or mcp.get("allowed_tools")
    exempt = _field(mcp, "require_approval", "never", "tool_names") or ()
    return isinstance(allowed, list | tuple) and all(name in exempt for name in allowed)


def _field(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, Mapping) else None
    return value
