"""The user's code as a zip, for nodes that do not have it.

Only what is chosen goes in: the `.py` files of modules that are not installed, and files named outright.
"""

import dis
import importlib.util
import io
import os
import sys
import sysconfig
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType

from callboard.messages.errors import ClusterError

LARGEST_BYTES = 100_000_000
_JOURNAL_SUFFIXES = ("-wal", "-shm", ".lock")

Files = dict[str, Path]
"""By their place in the zip."""


def bundle(extra: Iterable[str | os.PathLike[str]] = ()) -> bytes | None:
    """The same files give the same bytes, so Ray stores them once. None if there are no files."""
    files = _local_code() | {name: path for given in extra for name, path in _named(Path(given)).items()}
    try:
        return _zip(files) if files else None
    except OSError as error:
        raise ClusterError(f"{error.filename} cannot be shipped: {error.strerror}.") from None


def _zip(files: Files) -> bytes:
    if (size := sum(path.stat().st_size for path in files.values())) > LARGEST_BYTES:
        raise ClusterError(
            f"The team's code and files have {size:,} bytes, and the limit is {LARGEST_BYTES:,}. "
            "Put large files on the nodes, or in their image."
        )
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for name, path in sorted(files.items()):
            zipped.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def _local_code() -> Files:
    """What this process has imported, and what that code imports in turn, perhaps only inside a function."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    wanted = {name.partition(".")[0] for name in list(sys.modules)}
    wanted |= _imports(Path(script)) if script else set()
    seen = {"callboard", "__main__", "__mp_main__", *sys.stdlib_module_names}
    files: Files = {}
    while wanted := wanted - seen:
        seen.add(name := wanted.pop())
        for place, path in _sources(name).items():
            files[place] = path
            wanted |= _imports(path)
    return files


def _sources(module: str) -> Files:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError, AttributeError):
        return {}
    if spec and spec.submodule_search_locations is not None:
        return {
            f"{module}/{path.relative_to(folder).as_posix()}": path
            for folder in map(Path, spec.submodule_search_locations)
            if not _is_installed(folder)
            for path in _walk(folder)
            if path.suffix == ".py"
        }
    path = Path(spec.origin or "") if spec else Path()
    return (
        {f"{module}.py": path} if path.suffix == ".py" and path.is_file() and not _is_installed(path) else {}
    )


def _is_installed(path: Path) -> bool:
    in_library = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_library or path.is_relative_to(sysconfig.get_path("stdlib"))


def _imports(path: Path) -> set[str]:
    # Not with `ast.parse`: in Python 3.11 it raises SystemError if another thread parses meanwhile.
    try:
        code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return set()
    return {name.partition(".")[0] for name in _absolute_imports(code)}


def _absolute_imports(code: CodeType) -> Iterator[str]:
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:  # Disassembling is slow, and few functions import.
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME" and level.argval == 0:
                yield step.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _absolute_imports(inner)


def _named(given: Path) -> Files:
    here, path = Path.cwd(), Path(os.path.abspath(given))
    if not path.exists() or not path.is_relative_to(here):
        raise ClusterError(f"{given} cannot be shipped: name a file or folder inside {here}.")
    if path != here and _is_private(path):
        raise ClusterError(
            f"{given} is never shipped: it is hidden, a .env file or a database. Pass keys on by name."
        )
    return {one.relative_to(here).as_posix(): one for one in (_walk(path) if path.is_dir() else [path])}


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_clutter(Path(parent, name))]
        paths = (Path(parent, name) for name in names)
        yield from (path for path in paths if path.is_file() and not _is_private(path))


def _is_clutter(folder: Path) -> bool:
    is_cache = folder.name.startswith(".") or folder.name in ("__pycache__", "node_modules")
    return is_cache or (folder / "pyvenv.cfg").exists()


def _is_private(path: Path) -> bool:
    """A link counts as what it leads to."""
    real = path.resolve()
    if any(name.startswith(".") or name.endswith(".env") for name in (path.name, real.name)):
        return True
    return any(_is_journal(str(real).removesuffix(suffix)) for suffix in _JOURNAL_SUFFIXES)


def _is_journal(path: str) -> bool:
    # Not with open(): closing a file drops every lock that SQLite holds on it in this process.
    return os.path.isfile(f"{path}.lock") or path.endswith((".db", ".sqlite", ".sqlite3"))
