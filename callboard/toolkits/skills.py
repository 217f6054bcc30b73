"""An agent's skills: the model sees each one's description, and loads the one that it needs."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from callboard.messages.errors import TeamError
from callboard.messages.files import disk, temporary
from callboard.team.context import Context
from callboard.team.names import suggestion
from callboard.team.toolkit import Toolkit
from callboard.team.tools import Tool, tool
from callboard.toolkits.commands import SKILLS
from callboard.toolkits.file_tools import shown, some_of
from callboard.toolkits.skill_copies import IN_ACTOR
from callboard.toolkits.skill_files import BYTES, MAIN_FILE, Skill, read_skills

_KEPT = 60_000
"""Characters of a skill's instructions. No summary shortens them."""
_FILES_NAMED = 50


class Skills(Toolkit):
    _problem: str | None = None

    def __init__(self, folders: Iterable[str | os.PathLike[str]], *, can_run: bool) -> None:
        self.found: dict[str, Skill] = {}
        self._can_run = can_run
        try:
            self._read(folders)
        except TeamError as error:
            if not IN_ACTOR.is_set():
                raise
            self._problem = str(error)  # It matters only if this second declaration is ever run.
        self._offered = {name: skill for name, skill in self.found.items() if skill.is_offered}
        self._versions = {name: _digest_of(skill) for name, skill in self._offered.items()}
        self._digest = " ".join(sorted(self._versions.values()))
        """As text, it is part of the team's digest, by which a batch knows of an edit."""

    def _read(self, folders: Iterable[str | os.PathLike[str]]) -> None:
        for folder in folders:
            if not isinstance(folder, str | os.PathLike):
                raise TeamError(f"skills must be folders, not {folder!r}.")
            for skill in read_skills(Path(os.path.abspath(os.path.expanduser(folder)))):
                if (other := self.found.setdefault(skill.name, skill)).files != skill.files:
                    raise TeamError(
                        f"two skills are named {skill.name!r}: {other.folder} and {skill.folder}."
                    )
        if (size := sum(len(one) for skill in self.found.values() for one in skill.files.values())) > BYTES:
            raise TeamError(f"its skills have {size:,} bytes, and the limit is {BYTES:,}.")

    def check(self) -> None:
        if self._problem:
            raise TeamError(
                f"An agent that is declared in an actor reads its skills there, but {self._problem} "
                "Name the folder in `ship`."
            )

    def instructions(self) -> str:
        lines = [f"- {name}: {skill.description}" for name, skill in self._offered.items()]
        heading = "You have these skills. When a task fits one, call load_skill first, and follow it."
        return "\n".join([heading, *lines]) if lines else ""

    def tools(self) -> Sequence[Tool[..., Any]]:
        load = tool(self.load_skill, on_crash="retry", keep=True)
        both = (load, tool(self.read_skill_file, on_crash="retry"))
        if not (self._offered or self._problem):  # Even unread, since an edge may name them in `share`.
            return []
        return [replace(one, reads_team=True, versions=self._versions) for one in both]

    def resources(self) -> Mapping[str, Callable[[], Any]]:
        return {SKILLS: self._lay_out} if self._can_run else {}

    async def load_skill(self, ctx: Context, name: str) -> str:
        """Get a skill's instructions."""
        if not (skill := self._offered.get(name)):
            return self._unknown(name)
        if f"skill {name}" in ctx.memo:
            return f"You have loaded {name} before, and its instructions still hold."
        ctx.memo[f"skill {name}"] = "loaded"
        parts = [skill.instructions[:_KEPT]]
        if len(skill.instructions) > _KEPT:
            parts.append(f"[It goes on. read_skill_file gives all of {MAIN_FILE}.]")
        if others := [path for path in skill.files if path.lower() != MAIN_FILE.lower()]:
            where = f" Commands find them in /skills/{name}." if self._can_run else ""
            parts.append(f"[Its files, for read_skill_file: {some_of(others, _FILES_NAMED)}.{where}]")
        return "\n\n".join(parts)

    async def read_skill_file(self, name: str, path: str) -> str | list[object]:
        """Read one of a skill's files, or list one of its folders.

        Args:
            name: The skill's.
            path: As in references/forms.md.
        """
        if not (skill := self._offered.get(name)):
            return self._unknown(name)
        wanted = os.path.normpath(path.removeprefix(f"/skills/{name}/")).replace(os.sep, "/")
        if wanted in skill.files:
            return shown(wanted, skill.files[wanted])
        below = [one for one in skill.files if wanted == "." or one.startswith(f"{wanted}/")]
        return (
            "\n".join(below) or f"{name} has no file {path!r:.200}. {suggestion(wanted, list(skill.files))}"
        )

    def _unknown(self, name: str) -> str:
        return f"There is no skill {name!r:.80}. {suggestion(name, list(self._offered))}"

    def _lay_out(self) -> Iterator[Path]:
        with ExitStack() as owned:
            root = temporary.new_folder(owned)
            owned.callback(temporary.remove, root.parent)
            for name, skill in self._offered.items():
                for path, content in skill.files.items():
                    disk.write(root, f"{name}/{path}", content, path in skill.executables)
            yield root


def _digest_of(skill: Skill) -> str:
    contents = sorted((path, hashlib.sha256(content).hexdigest()) for path, content in skill.files.items())
    return hashlib.sha256(ascii((skill.name, contents)).encode()).hexdigest()[:20]
