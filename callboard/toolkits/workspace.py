"""Files for agents, and commands that run on them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

from callboard.messages.errors import InvalidInput, NotFound, TeamError
from callboard.messages.files.values import DEFAULT_WORKSPACE, WORKSPACE_BYTES, Scope, WorkspaceTerms
from callboard.team.checks import check_choice, check_count
from callboard.team.context import Context
from callboard.team.toolkit import Toolkit
from callboard.team.tools import FileUse, Tool, tool
from callboard.toolkits.bubblewrap import Bubblewrap
from callboard.toolkits.commands import Commands
from callboard.toolkits.file_tools import FileTools
from callboard.toolkits.sandbox import Sandbox

MEMORY_FILE = "MEMORY.md"
_MEMORY_CHARACTERS = 10_000
_SECONDS_FOR_FILES = 120
"""To lay them out before a command, and to read them back."""


class Workspace(Toolkit):
    """Files in the store, with tools to read and change them. Put it into an agent's `tools`.

    Args:
        name: Members whose workspaces have the same name share it. Any but the default precedes each tool's.
        scope: With `"owner"`, all of one owner's conversations have the same files.
        commands: Adds `run_command`. True runs it under bubblewrap, with the default bounds.
    """

    workspace: WorkspaceTerms

    def __init__(
        self,
        name: str = DEFAULT_WORKSPACE,
        *,
        scope: Scope = "conversation",
        commands: bool | Sandbox = False,
        max_bytes: int = WORKSPACE_BYTES,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
            raise TeamError(
                f"A workspace's name has up to 40 ASCII letters, digits, _ and -, unlike {name!r}."
            )
        check_choice(f"Workspace({name!r}): scope", scope, get_args(Scope))
        check_count(f"Workspace({name!r}): max_bytes", max_bytes, least=1)
        if not isinstance(commands, bool | Sandbox):
            raise TeamError(
                f"Workspace({name!r}): commands must be True, False or a Sandbox, not {commands!r}."
            )
        self.workspace = WorkspaceTerms(name=name, scope=scope, max_bytes=max_bytes)
        self.sandbox = Bubblewrap() if commands is True else commands or None

    def __repr__(self) -> str:
        return f"Workspace({self.workspace.name!r})"

    def tools(self) -> Sequence[Tool[..., Any]]:
        files = FileTools(self.workspace.name)
        reading = (files.read_file, files.list_files, files.search_files)
        writing = (files.write_file, files.edit_file, files.delete_file)
        tools = [self._own(tool(function, on_crash="retry"), "read") for function in reading]
        tools += (self._own(tool(function, on_crash="retry"), "write") for function in writing)
        if sandbox := self.sandbox:
            command = tool(
                Commands(self.workspace.name, sandbox).run_command,
                on_crash="report" if sandbox.network else "retry",
                timeout=sandbox.seconds + _SECONDS_FOR_FILES,
            )
            network = "It has the network" if sandbox.network else "It has no network"
            about = f"{command.description} {network}, and is stopped after {sandbox.seconds:g} seconds."
            tools.append(self._own(replace(command, description=about), "run"))
        return tools

    def _own(self, made: Tool[..., Any], use: FileUse) -> Tool[..., Any]:
        name, about = self.workspace.name, made.description
        if self.workspace.scope == "owner":
            about += (
                f" These files last through all conversations with this user, which begin with {MEMORY_FILE}."
            )
        prefix = "" if name == DEFAULT_WORKSPACE else f"{name}_"
        return replace(made, name=prefix + made.name, description=about, on_files=(name, use))

    def check(self) -> None:
        if self.sandbox:
            self.sandbox.check()

    async def opening(self, ctx: Context) -> str | None:
        if self.workspace.scope != "owner":
            return None
        try:
            text = await FileTools(self.workspace.name).whole_text(ctx, MEMORY_FILE)
        except (InvalidInput, NotFound):  # Without an owner the tools say so.
            return None
        more = (
            f"\n[It goes on. Read the rest with {self.tools()[0].name}.]"
            if len(text) > _MEMORY_CHARACTERS
            else ""
        )
        heading = f"Your {MEMORY_FILE}, from earlier conversations with this user:"
        return f"{heading}\n{text[:_MEMORY_CHARACTERS]}{more}" if text.strip() else None
