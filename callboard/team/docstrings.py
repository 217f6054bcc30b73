"""What an author wrote for the model: in a docstring, and as strings in `Annotated`."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, get_args, get_origin

import docstring_parser

# The parser drops the sections that it does not know, so the parameters are cut out of the text instead.
_PARAMETERS = re.compile(
    r"""^(?:Args|Arguments|Parameters|Params):\ *\n (?:(?:\ *\n)*[ \t]+\S.*\n)+   # Google
      | ^(?:Other\ )?Parameters\ *\n-+\n (?:(?!.+\n-{3,}\n).*\n)+                 # NumPy
      | ^[:@](?:param|type)\ .*\n (?:[ \t]+\S.*\n)*                               # Sphinx, Epydoc
    """,
    re.MULTILINE | re.VERBOSE,
)


def split_docstring(text: str) -> tuple[str, dict[str, str]]:
    """All but its list of parameters, and what that list says of each."""
    notes = {
        name.strip(): one.description
        for one in docstring_parser.parse(text).params
        for name in one.arg_name.split(",")  # NumPy's style lets several share an entry.
        if one.description
    }
    rest = _PARAMETERS.sub("", f"{text}\n") if notes else text
    return re.sub(r"\n{3,}", "\n\n", rest).strip(), notes


def notes_in(hint: Any, metadata: Iterable[Any] = ()) -> Iterator[str]:
    """The strings of `Annotated`, at any depth, as in `list[Annotated[str, "An order's number"]] | None`."""
    for extra in metadata:
        if isinstance(note := getattr(extra, "documentation", extra), str):  # Also `Doc("...")`.
            yield note
    if get_origin(hint) is Annotated:
        yield from notes_in(get_args(hint)[0], get_args(hint)[1:])
    else:
        for argument in get_args(hint):
            yield from notes_in(argument)
