"""Reading Agent Skills from folders. A flaw in one is noted, and as much as can be used is."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from callboard.messages.errors import TeamError
from callboard.messages.files import disk, paths
from callboard.toolkits.file_tools import as_text

MAIN_FILE = "SKILL.md"
BYTES = 50 * 2**20
_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_PLAIN_VALUE = re.compile(r"^([\w-]+):[ \t]+(?![|>][-+]?$)(\S.*)$", re.MULTILINE)
_DESCRIPTION = 1_024
_DEPTH = 4
_NOT_PART = frozenset({".git", ".venv", "node_modules", ".DS_Store"})


@dataclass(slots=True)
class Skill:
    name: str
    folder: str
    description: str = ""
    instructions: str = ""
    files: dict[str, bytes] = field(default_factory=dict)
    executables: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    is_offered: bool = True


def read_skills(given: Path) -> list[Skill]:
    """From a skill's folder, or a folder of such folders."""
    given = given.parent if given.name == MAIN_FILE else given
    if not given.is_dir():
        raise TeamError(f"the skills folder {given} does not exist.")
    try:
        skills = [_read(main, given.resolve()) for main in _main_files(given, _DEPTH)]
    except OSError as error:
        raise TeamError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if not skills:
        raise TeamError(f"there is no {MAIN_FILE} in {given}, or in a folder below it.")
    return skills


def _main_files(folder: Path, depth: int) -> Iterator[Path]:
    entries = sorted(folder.iterdir())
    if main := next((one for one in entries if one.name.lower() == "skill.md" and one.is_file()), None):
        yield main
        return
    for one in entries if depth else ():
        if one.is_dir() and one.name not in _NOT_PART:
            yield from _main_files(one, depth - 1)


def _read(main: Path, root: Path) -> Skill:
    skill = Skill(main.parent.name, str(main.parent))
    _gather(skill, root)
    text = as_text(content := main.read_bytes())
    if text is None:
        skill.problems.append(f"{MAIN_FILE} is not in UTF-8, so some characters are lost.")
        text = content.decode(errors="replace")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    front = _FRONT_MATTER.match(text)
    skill.instructions = text[front.end() if front else 0 :].strip()
    _describe(skill, _fields(skill, front[1] if front else None))
    return skill


def _gather(skill: Skill, root: Path) -> None:
    places: dict[str, str] = {}

    def take_link(place: str, is_cache: bool) -> None:
        path, target = Path(place).relative_to(skill.folder).as_posix(), Path(place).resolve()
        if is_cache:
            return
        if target.is_file() and any(map(target.is_relative_to, (root, Path(skill.folder).resolve()))):
            places[path] = str(target)
        else:
            skill.problems.append(f"{path} is left out, since it is no link to a file among the skills.")

    for path, place, _ in disk.walk(skill.folder, take_link, skip=_NOT_PART):
        if not path.endswith("/"):
            places[path] = place
    if (size := sum(map(os.path.getsize, places.values()))) > BYTES:
        raise TeamError(f"the skill in {skill.folder} has {size:,} bytes, and the limit is {BYTES:,}.")
    for path, place in sorted(places.items()):
        if re.search(r"(^|/)\.env(\.local)?$", path):
            skill.problems.append(f"{path} is left out, since the model could read the keys in it.")
        elif not paths.is_clean(path):
            skill.problems.append(f"{path!r} is left out, since its name is too long or not plain text.")
        else:
            skill.files[path] = disk.read(place)
            skill.executables |= {path} if disk.is_executable(os.stat(place)) else set()


def _fields(skill: Skill, front: str | None) -> dict[str, str]:
    if front is None:
        skill.problems.append("It has no front matter.")
        return {}
    # The commonest mistake is a colon in a description that has no quotes.
    for attempt in (front, _PLAIN_VALUE.sub(r"\1: >-\n  \2", front)):
        with suppress(yaml.YAMLError, RecursionError):
            if isinstance(found := yaml.load(attempt, yaml.BaseLoader), dict):
                return {key: " ".join(one.split()) for key, one in found.items() if isinstance(one, str)}
        if attempt is front:
            skill.problems.append("Its front matter is not valid YAML. A value with a colon needs quotes.")
    return {}


def _describe(skill: Skill, fields: dict[str, str]) -> None:
    name, note = fields.get("name", ""), skill.problems.append
    if not name:
        note("It has no name, so its folder's is used.")
    elif not (_NAME.fullmatch(name) and name == name.lower() and len(name) <= 64):
        note(f"Its name {name!r:.80} is not up to 64 lower-case letters, digits and inner hyphens.")
    elif name != skill.name:
        note(f"Its name differs from its folder's, {skill.name!r}.")
    skill.name = re.sub(r"[^\w-]+", "-", name or skill.name).strip("-")[:64] or "skill"
    if not (description := fields.get("description")):
        note("It has no description, so the beginning of its text is used.")
        description = " ".join(skill.instructions[:200].lstrip("# ").split())
    elif len(description) > _DESCRIPTION:
        note(
            f"Its description has {len(description):,} characters, and should have at most {_DESCRIPTION:,}."
        )
    skill.description = description[: 4 * _DESCRIPTION]
    if not skill.instructions:
        note("It has no instructions.")
    if fields.get("allowed-tools"):
        note("Its allowed-tools has no effect: a skill never waives an approval.")
    if fields.get("disable-model-invocation", "").lower() == "true":
        note("It sets disable-model-invocation, so the model is not offered it.")
        skill.is_offered = False
