"""The tool that runs a command on a workspace's files."""

import re
from dataclasses import dataclass
from pathlib import Path

from callboard.messages.errors import InvalidInput
from callboard.team.context import Context
from callboard.toolkits.file_tools import some_of
from callboard.toolkits.sandbox import CommandResult, Sandbox

SKILLS = "skills_folder"
"""The resource with the folder in which an agent's skills are laid out. A command sees it as `/skills`."""
_PATHS_NAMED = 20
_IN_GIT = re.compile(r"((?:^|/)\.git/).+")


@dataclass(frozen=True)
class Commands:
    workspace: str
    sandbox: Sandbox

    async def run_command(self, ctx: Context, command: str) -> str:
        """Run a shell command in the folder of the files. Each starts afresh, and only files are kept."""
        files, result = ctx.workspace(self.workspace), None
        skills: Path | None = ctx.resources.get(SKILLS)
        try:
            async with files.on_disk() as folder:
                result = await self.sandbox.run(command, folder.path, {"/skills": skills} if skills else {})
        except InvalidInput as refusal:
            if not result:
                raise
            raise InvalidInput(f"Nothing that it changed was kept. {refusal} {_told(result)}") from None
        remarks = []
        if folder.changed:
            kept = "Files changed" if files.can_write else "You may only read the files, so this was undone"
            # Git's own files are many, and would crowd out the rest.
            changed = dict.fromkeys(_IN_GIT.sub(r"\1", path) for path in folder.changed)
            remarks.append(f"[{kept}: {some_of(list(changed), _PATHS_NAMED)}]")
        if folder.left_out:
            named = some_of(folder.left_out, _PATHS_NAMED)
            remarks.append(f"[Links, devices and odd names are not kept: {named}]")
        return "\n".join([_told(result).rstrip("\n"), *remarks])


def _told(result: CommandResult) -> str:
    ending = f"Stopped: {result.stopped}" if result.stopped else f"Exit code {result.exit_code}."
    return f"{ending}\n{result.output}"
