"""Finding the team that a command line names.

A team's file is imported under its own name, with its folder on `sys.path`. Actors inherit that path, so
they import the tools, with all that those keep in their module, in the same way.
"""

import importlib
import importlib.util
import json
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from callboard.cli.options import check_deployed
from callboard.cli.text_input import load_env
from callboard.messages.errors import CallboardError, TeamError
from callboard.models.transport.address import address_of
from callboard.runtime.blocking import BlockingRuntime
from callboard.team.import_guard import importing
from callboard.team.names import suggestion
from callboard.team.person import Person
from callboard.team.remote import Remote
from callboard.team.team import Team, role_of
from callboard.team.workflow import Workflow


def load_team(spec: str) -> Team:
    """`file.py[:name]` or `module[:name]`. Reads `.env` here, and then beside the file."""
    return _team_in(*_load(spec))


def load_function(spec: str) -> Callable[..., Any]:
    module, source, name = _load(spec)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise TeamError(f"{source} has no function {name!r}. Name one as in {source}:authenticate.")
    return function


def _load(spec: str) -> tuple[ModuleType, str, str]:
    source, colon, name = spec.rpartition(":")
    if not colon or not name.isidentifier():  # A path may have a colon of its own.
        source, name = spec, ""
    load_env(Path.cwd())
    if source.endswith(".py") or os.sep in source or "/" in source:
        module = _import_file(Path(source).expanduser())
    else:
        module = _import_module(source)
    return module, source, name


@contextmanager
def opened_team(spec: str, address: str | None, *, local: bool) -> Iterator[Team]:
    """The team, and with `local`, the local model that it uses until the block ends."""
    team = load_team(spec)
    if not local or all(isinstance(member, Workflow | Person | Remote) for member in team.agents.values()):
        if address in (None, "inline"):  # A cluster's nodes may have keys of their own.
            _check_keys(team)
        yield team
        return
    from callboard.demo.llama import local_model

    with local_model() as model:
        yield team.with_model(model)


def _check_keys(team: Team) -> None:
    try:
        check_keys(team)
    except CallboardError as error:
        raise CallboardError(f"{error} To try the team on a small local model, add --local.") from None


def _import_file(given: Path) -> ModuleType:
    if not given.is_file() or given.suffix != ".py":
        nearby = sorted(str(file) for file in given.parent.glob("*.py"))
        hint = suggestion(str(given), nearby) if 0 < len(nearby) <= 10 else ""
        raise TeamError(f"There is no Python file {given}. {hint}".strip())
    file = given.resolve()
    if "." in file.stem:
        raise TeamError(f"Python cannot import {given}, because of the dot in {file.stem!r}. Rename it.")
    if os.access(file, os.R_OK) and "16" in json.detect_encoding(file.read_bytes()):
        raise TeamError(f"{given} is UTF-16, which Python cannot import. Save it as UTF-8.")
    load_env(file.parent)
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    if not parts or _is_taken(parts[0], root):
        name = parts[0] if parts else file.stem
        raise TeamError(f"{given} would hide the module {name!r}, which Python already has. Rename it.")
    _put_first(root)
    module = _import(".".join(parts), str(given))
    if Path(module.__file__ or "").resolve() != file:
        raise TeamError(f"{given} is hidden by {module.__file__}, which has the same name. Rename one.")
    return module


def _is_taken(name: str, root: Path) -> bool:
    """Whether the name belongs to a library, which the team or Callboard might need."""
    if name in sys.stdlib_module_names or name == "__main__":
        return True
    found = importlib.util.find_spec(name)
    if not found or not found.origin:
        return False
    origin, libraries = Path(found.origin).resolve(), Path(sysconfig.get_path("purelib")).resolve()
    return root != libraries and origin.is_relative_to(libraries)


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise TeamError(f"{name!r} is neither a Python file nor a module. Write file.py or module:name.")
    _put_first(Path.cwd())
    return _import(name, name)


def _put_first(folder: Path) -> None:
    sys.path[:] = dict.fromkeys([str(folder), *sys.path])
    importlib.invalidate_caches()


def _import(name: str, source: str) -> ModuleType:
    try:
        with importing(), redirect_stdout(sys.stderr):  # Standard output is for the command's result.
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise TeamError(f"There is no module {name!r}. For a file, write {name}.py.") from None
        cause = str(error) if isinstance(error, CallboardError) else f"{type(error).__name__}: {error}"
        raise TeamError(f"{source} cannot be loaded. {cause}{_place(error)}") from None


def _place(error: BaseException) -> str:
    """The innermost line of the user's own that led to the error."""
    ours = str(Path(__file__).parents[1]) + os.sep
    libraries = (ours, "<", sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    frames = [
        one for one in traceback.extract_tb(error.__traceback__) if not one.filename.startswith(libraries)
    ]
    return f"\n  {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}" if frames else ""


def _team_in(module: ModuleType, source: str, name: str) -> Team:
    teams = {key: value for key, value in vars(module).items() if isinstance(value, Team)}
    if name in teams or (not name and "team" in teams):
        return teams[name or "team"]
    if name and name in vars(module):
        raise TeamError(f"{name!r} in {source} is of type {type(vars(module)[name]).__name__}, not a Team.")
    if not teams:
        raise TeamError(f"{source} defines no team. Add `team = Team(...)` at its top level.")
    if name:
        raise TeamError(f"{source} has no team {name!r}. {suggestion(name, teams)}")
    first, *others = teams
    if others:
        raise TeamError(f"{source} has several teams: {', '.join(teams)}. Name one, as in {source}:{first}.")
    return teams[first]


def check_keys(team: Team) -> None:
    """Raises if an agent's endpoint cannot be addressed with this process's environment. Sends nothing."""
    for name in team.agents:
        if model := role_of(team, name).model:
            address_of(model)


def reading(team: str | None, store: str | None, *, take_over: bool = False) -> BlockingRuntime:
    return BlockingRuntime.open_store(None if team is None else load_team(team), store, take_over=take_over)


def attached_or_stored(
    team: str | None, store: str | None, deployed: str | None, address: str | None, *, take_over: bool = False
) -> BlockingRuntime:
    check_deployed(deployed, team, store)
    if deployed:
        return BlockingRuntime.attach(deployed, address=address)
    return reading(team, store, take_over=take_over)


def local_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"
