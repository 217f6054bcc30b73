"""Where an MCP server is. A place holds the names of its secrets, and reads them only to connect."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from callboard.messages.errors import TeamError, TurnFailed
from callboard.team.checks import listed
from callboard.team.model import base_url_problem, is_variable_name

_LAUNCHER = re.compile(r"(python[\d.]*|uvx?|pipx|node|npx|bunx?|deno)(\.exe)?")
_SCRIPT = re.compile(r"(?!-|.*://).+")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    env: Mapping[str, str]
    pass_env: tuple[str, ...]
    cwd: str | None

    @classmethod
    def checked(
        cls,
        command: Sequence[str | os.PathLike[str]],
        env: Mapping[str, str] | None,
        pass_env: Iterable[str],
        cwd: str | os.PathLike[str] | None,
    ) -> Self:
        is_list = isinstance(command, list | tuple) and all(
            isinstance(one, str | os.PathLike) for one in command
        )
        if not is_list or not command:
            raise TeamError(
                "MCPServer: a command is a list, such as ['python', 'server.py']. An address goes in url=."
            )
        names = listed("MCPServer: pass_env", pass_env)
        _check_variables("pass_env", names)
        return cls(
            tuple(os.fspath(word) for word in command),
            _texts("env", env),
            names,
            os.fspath(cwd) if cwd else None,
        )

    @property
    def label(self) -> str:
        """The program, and what it runs if it is a launcher. Any other argument may hold a password."""
        program, *arguments = self.words
        operands = [word for word in arguments if word not in ("-m", "-y", "run")][:1]
        is_telling = _LAUNCHER.fullmatch(Path(program).name) and operands and _SCRIPT.fullmatch(operands[0])
        return " ".join(Path(word).name for word in (program, *(operands if is_telling else ())))

    def environment(self) -> dict[str, str]:
        return {**self.env, **{name: _read(self.label, name) for name in self.pass_env}}

    def secrets(self) -> list[str]:
        return [os.environ.get(name, "").strip() for name in self.pass_env]


@dataclass(frozen=True)
class Endpoint:
    url: str
    token_env: str | None
    header_env: Mapping[str, str]
    given: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The headers that a function gave. Only a replica's own copy has any."""

    @classmethod
    def checked(cls, url: str, token_env: str | None, header_env: Mapping[str, str] | None) -> Self:
        if base_url_problem(url):
            raise TeamError("MCPServer: url must be an address such as 'http://localhost:8000/mcp'.")
        headers = _texts("header_env", header_env)
        _check_variables("header_env", headers.values())
        _check_variables("token_env", [] if token_env is None else [token_env])
        return cls(url, token_env, headers)

    @property
    def label(self) -> str:
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def headers(self) -> dict[str, str]:
        token = {"Authorization": f"Bearer {_read(self.label, self.token_env)}"} if self.token_env else {}
        headers = {header: _read(self.label, name) for header, name in self.header_env.items()} | token
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise TurnFailed(
                f"A variable for the MCP server {self.label!r} holds a character that no header has."
            )
        return {name.lower(): value for name, value in headers.items()} | dict(self.given)

    def secrets(self) -> list[str]:
        parts, names = urlsplit(self.url), (self.token_env or "", *self.header_env.values())
        in_url = [parts.password or "", *(value for _, value in parse_qsl(parts.query))]
        given = [part for _, value in self.given for part in (value, value.rpartition(" ")[2])]
        return [*in_url, *given, *(os.environ.get(name, "").strip() for name in names)]


def _texts(option: str, given: Mapping[str, str] | None) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(one, str) for pair in given.items() for one in pair
    ):
        raise TeamError(f"MCPServer: {option} must map names to text.")
    return dict(given)


def _check_variables(option: str, names: Iterable[str]) -> None:
    if not all(map(is_variable_name, names)):
        raise TeamError(
            f"MCPServer: {option} takes the name of an environment variable, never the secret itself."
        )


def _read(label: str, variable: str) -> str:
    if not (value := os.environ.get(variable, "").strip()):
        raise TurnFailed(f"The MCP server {label!r} needs the variable {variable}, which is not set.")
    return value
