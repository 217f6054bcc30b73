"""Where a team is declared. Unlike its members' names and their order, that stays when the team is edited."""

import dis
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType

from callboard.messages.values import Value

MODULE = "<module>"
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_OURS = str(Path(__file__).parents[1]) + os.sep


class Site(Value):
    file: str
    """Empty in a notebook or at a prompt."""
    scope: str
    variable: str

    def is_gone(self) -> bool:
        """Whether the file no longer assigns this variable."""
        try:
            code = compile(Path(self.file).read_bytes(), self.file, "exec", dont_inherit=True)
        except (OSError, SyntaxError, ValueError):
            return True
        scopes = [scope for scope in _scopes(code) if scope.co_qualname == self.scope]
        assigned = {_assigned(step) for scope in scopes for step in dis.get_instructions(scope)}
        return self.variable not in assigned


class Origin(Value):
    maker: Site
    """Where `Team(...)` is written."""
    holder: Site
    """Where the team ends up. That is elsewhere if the maker returns it."""


def origin_of(team: object) -> Origin:
    """Call it while the team is being made."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is team:
        frame = frame.f_back
    maker = _site(frame)
    while _fate(frame.f_code, frame.f_lasti)[1] and frame.f_back:
        if is_library(frame.f_back.f_code.co_filename):
            break
        frame = frame.f_back
    return Origin(maker=maker, holder=_site(frame))


def is_library(file: str) -> bool:
    return file.startswith((_OURS, *_LIBRARIES))


def _site(frame: FrameType) -> Site:
    file = frame.f_globals.get("__file__")
    return Site(
        file=os.path.realpath(file) if isinstance(file, str) and os.path.isfile(file) else "",
        scope=frame.f_code.co_qualname,
        variable=_fate(frame.f_code, frame.f_lasti)[0],
    )


@lru_cache(maxsize=256)
def _fate(code: CodeType, offset: int) -> tuple[str, bool]:
    """The variable that gets the result of the call at this offset, and whether the function returns it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # Python 3.11 may make a call from the instruction before it, once the code has run a few times.
    after = next((step for step in steps if step.offset > offset and step.opname != "CALL"), steps[-1])
    variable = _assigned(after)
    returned = {load.argval for load, step in pairwise(steps) if step.opname == "RETURN_VALUE"}
    is_returned = after.opname == "RETURN_VALUE" or bool(variable and variable in returned)
    return variable, is_returned and code.co_name != MODULE


def _assigned(step: dis.Instruction) -> str:
    if not step.opname.startswith(("STORE_NAME", "STORE_FAST", "STORE_GLOBAL", "STORE_DEREF")):
        return ""
    return str(step.argval[0] if isinstance(step.argval, tuple) else step.argval)


def _scopes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _scopes(inner)
