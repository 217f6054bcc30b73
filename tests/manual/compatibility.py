"""Whether a program written against a line of surface.txt still works. The lines have these forms:

name(signature)                            a function, a class, or what a command must be given
name: field, optional?, field (one | two)  a model or a schema
name < Base < Base                         an exception
METHOD /path name(given, optional?) -> answer, answer
anything else                              must stay as it is
"""

import inspect
import re

Parameter = inspect.Parameter
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def breaks(pinned, current):
    """One sentence for each way in which the `current` lines fall short of the `pinned` ones."""
    now = {name: (compare, rest) for name, compare, rest in map(split, current)}
    for name, compare, old in map(split, pinned):
        if name not in now:
            yield f"{name}: is gone or has changed"
        elif now[name][0] is not compare:
            yield f"{name}: is now another kind of thing"
        elif compare:
            yield from (f"{name}: {problem}" for problem in compare(old, now[name][1]))


def split(line):
    for pattern, compare in (
        (r"([A-Z]+ /\S* \w+)\((.*\) -> .*)", route),
        (r"((?:\$ callboard ?)?[\w.-]*)(\(.*\))", signature),
        (r"((?:schema )?[\w.-]+): (.*)", fields),
        (r"([\w.]+) < (.*)", bases),
    ):
        if found := re.fullmatch(pattern, line):
            return found[1], compare, found[2]
    return line, None, ""


def signature(old, new):
    old, new = (inspect.signature(eval(f"lambda {text[1:-1]}: 0")).parameters for text in (old, new))
    places = [one for one in new.values() if one.kind in POSITIONAL]
    kept = set()
    for place, was in enumerate(old.values()):
        if was.kind is Parameter.VAR_KEYWORD:
            now = next((one for one in new.values() if one.kind is was.kind), None)
        elif was.kind in POSITIONAL:
            now = places[place] if place < len(places) else None
        else:
            now = new.get(was.name)
        if not now or (was.kind in VARIADIC) != (now.kind in VARIADIC):
            yield f"{was.name} is gone or has moved"
            continue
        kept.add(now.name)
        if was.kind in NAMED and (now.name != was.name or now.kind not in NAMED):
            yield f"{was.name} is gone or has moved"
        elif was.default is not Parameter.empty and repr(now.default) != repr(was.default):
            yield f"{was.name} no longer defaults to {was.default!r}"
    for now in new.values():
        if now.name not in kept and now.default is Parameter.empty and now.kind not in VARIADIC:
            yield f"{now.name} is new and required"


def fields(old, new):
    old, new = (
        {
            name: (bool(optional), set(choices.split(" | ")) - {""})
            for name, optional, choices in re.findall(r"([\w-]+)(\??)(?: \((.*?)\))?", text)
        }
        for text in (old, new)
    )
    for name, (optional, choices) in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif optional and not new[name][0]:
            yield f"{name} is now required"
        elif new[name][1] and not choices:
            yield f"{name} now takes only some values"
        elif new[name][1] and (lost := choices - new[name][1]):
            yield f"{name} can no longer be {', '.join(sorted(lost))}"
    yield from (f"{name} is new and required" for name in new if name not in old and not new[name][0])


def bases(old, new):
    yield from (f"is no longer a {base}" for base in old.split(" < ") if base not in new.split(" < "))


def route(old, new):
    (old_given, old_answers), (new_given, new_answers) = (text.split(") -> ") for text in (old, new))
    yield from fields(old_given, new_given)
    yield from (f"{one} is gone" for one in old_answers.split(", ") if one not in new_answers.split(", "))
