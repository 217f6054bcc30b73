"""An MCP server as a source of tools. Its client is in `actors/tools`."""

import importlib.util
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from callboard.messages.errors import TeamError
from callboard.team.checks import check_seconds, install_extra, listed
from callboard.team.context import Context
from callboard.team.mcp_places import Command, Endpoint
from callboard.team.names import TOOL_NAME, suggestion
from callboard.team.tools import Terms, tool


class MCPServer:
    """Among an agent's `tools`, offers those of an MCP server. Each replica connects on its first turn.

    Args:
        command: A program and its arguments, which each replica starts and speaks to over stdio.
        url: In place of a command, the address of a server that speaks streamable HTTP.
        tools: The server's tools to offer. By default, all.
        prefix: Put before each tool's name, to tell it from another server's.
        per_tool: The terms of single tools, by the server's name for them, as `tool` takes them.
        env: Variables for the command. Of the replica's own it inherits only PATH, HOME and the like.
        pass_env: The names of further variables that the command inherits, such as its key's.
        shared: Let one process of the command serve all owners. Otherwise each gets their own.
        token_env: The name of the variable that holds a bearer token for the URL.
        header_env: For each further header, the name of the variable that holds its value.
        headers: Takes a `Context` and gives further headers, such as a customer's token. It may be async.
        start_timeout: Seconds in which the server must list its tools.
        terms: The terms of all its tools, such as `approval=True`.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]] | None = None,
        *,
        url: str | None = None,
        tools: Iterable[str] | None = None,
        prefix: str = "",
        per_tool: Mapping[str, Terms] | None = None,
        env: Mapping[str, str] | None = None,
        pass_env: Iterable[str] = (),
        cwd: str | os.PathLike[str] | None = None,
        shared: bool = False,
        token_env: str | None = None,
        header_env: Mapping[str, str] | None = None,
        headers: Callable[[Context], Mapping[str, str] | Awaitable[Mapping[str, str]]] | None = None,
        start_timeout: float = 30.0,
        **terms: Unpack[Terms],
    ) -> None:
        if not importlib.util.find_spec("mcp"):
            raise TeamError(f"MCPServer needs the mcp package. {install_extra('mcp')}")
        self.place: Command | Endpoint
        if command is not None and url is None and not (token_env or header_env or headers):
            self.place = Command.checked(command, env, pass_env, cwd)
        elif url is not None and command is None and not (env or pass_env or cwd or shared):
            self.place = Endpoint.checked(url, token_env, header_env)
        else:
            raise TeamError(
                "MCPServer takes either a command (with env, pass_env, cwd and shared) "
                "or a url (with token_env, header_env and headers)."
            )
        self.chosen = None if tools is None else listed(f"{self}: tools", tools)
        if not (headers is None or callable(headers)):
            raise TeamError(
                f"{self}: headers must be a function that takes a Context. Fixed ones go in header_env."
            )
        self.headers = headers
        self.shared = shared
        self.prefix = prefix
        self.terms = terms
        self.per_tool = {} if per_tool is None else per_tool
        self.start_timeout = start_timeout
        self._check()

    def __repr__(self) -> str:
        return f"MCPServer({self.place.label!r})"

    @property
    def has_on_demand(self) -> bool:
        return any(terms.get("on_demand") for terms in (self.terms, *self.per_tool.values()))

    def _check(self) -> None:
        check_seconds(f"{self}: start_timeout", self.start_timeout)
        if not isinstance(self.prefix, str) or (self.prefix and not TOOL_NAME.fullmatch(self.prefix)):
            raise TeamError(f"{self}: a prefix has ASCII letters, digits, _ and -, unlike {self.prefix!r}.")
        if not all(isinstance(name, str) for name in self.chosen or ()):
            raise TeamError(f"{self}: tools must be the names of the server's tools, not {self.chosen!r}.")
        if not isinstance(self.per_tool, Mapping) or not all(
            isinstance(terms, Mapping) for terms in self.per_tool.values()
        ):
            raise TeamError(f"{self}: write per_tool as in {{'delete': {{'approval': True}}}}.")
        if shared := {"name", "description"} & self.terms.keys():
            raise TeamError(f"{self}: each tool has its own {min(shared)}. Set it in per_tool.")
        for name in self.per_tool:
            if self.chosen is not None and name not in self.chosen:
                raise TeamError(
                    f"{self}: per_tool names {name!r}, but tools does not. {suggestion(name, self.chosen)}"
                )
        for terms in (self.terms, *self.per_tool.values()):
            self._check_terms({"name": "any", **terms})

    def _check_terms(self, terms: dict[str, Any]) -> None:
        if callable(terms.get("approval")):  # Its parameters are checked once the tool's are known.
            del terms["approval"]
        try:
            tool(lambda: None, **terms)
        except TeamError as error:
            raise TeamError(f"{self}: {str(error).partition(': ')[2]}") from None
