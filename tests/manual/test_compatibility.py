"""The checker behind surface.txt lets additions through, and nothing else."""

import pytest
from compatibility import breaks

ROUTE = "GET /api/x list_x(status?, Body) -> 200 X, 202 Named"


@pytest.mark.parametrize(
    ("pinned", "current"),
    [
        ("m.f(a, b=1, *, c=None)", "m.f(a, b=1, d=2, *, e=(), c=None, **more)"),
        ("m.f(a, *, b)", "m.f(a=0, b=1)"),
        ("m.f(a, /, *rest, **more)", "m.f(renamed, *others, flag=False, **options)"),
        ("m.M: id, kind (a | b)", "m.M: owner?, id, kind? (c | a | b)"),
        ("m.M: kind (a | b)", "m.M: kind"),
        ("schema S: text, id?", "schema S: text, id?, by?"),
        ("m.Error < Base", "m.Error < Between < Base"),
        (ROUTE, "GET /api/x list_x(status?, owner?, Body) -> 200 X, 202 Named, 204"),
        ("$ callboard run(TEAM, /)", "$ callboard run(TEAM, MESSAGE=..., /)"),
        ("$ callboard serve --port N = 8000", "$ callboard serve --port N = 8000"),
    ],
)
def test_an_addition_breaks_nobody(pinned, current):
    assert list(breaks([pinned], [current, "m.new(a)", "$ callboard serve --new"])) == []


@pytest.mark.parametrize(
    ("pinned", "current", "problem"),
    [
        ("m.f(a)", "m.g(a)", "m.f: is gone"),
        ("m.f(a)", "m.f", "another kind"),
        ("m.f(a, b=1)", "m.f(a)", "b is gone"),
        ("m.f(*, a=1)", "m.f(*, b=1)", "a is gone"),
        ("m.f(*, a=1)", "m.f(**a)", "a is gone"),
        ("m.f(a)", "m.f(a, b)", "b is new and required"),
        ("m.f(a)", "m.f(a, *, b)", "b is new and required"),
        ("m.f(a=1)", "m.f(a=2)", "no longer defaults to 1"),
        ("m.f(a=1)", "m.f(a=True)", "no longer defaults to 1"),
        ("m.f(*, a=...)", "m.f(*, a)", "no longer defaults"),
        ("m.f(a, b)", "m.f(b, a)", "a is gone or has moved"),
        ("m.f(a=1)", "m.f(b=0, a=1)", "a is gone or has moved"),
        ("m.f(a=1)", "m.f(*, a=1)", "a is gone or has moved"),
        ("m.f(a)", "m.f(a, /)", "a is gone or has moved"),
        ("m.f(*rest)", "m.f(first=None, *rest)", "rest is gone or has moved"),
        ("m.f(**more)", "m.f()", "more is gone"),
        ("m.M: id, text", "m.M: id", "text is gone"),
        ("m.M: id", "m.M: id, owner", "owner is new and required"),
        ("m.M: id?", "m.M: id", "id is now required"),
        ("m.M: kind (a | b)", "m.M: kind (a | c)", "can no longer be b"),
        ("m.M: kind", "m.M: kind (a | b)", "only some values"),
        ("m.Error < Base", "m.Error < Other", "no longer a Base"),
        (ROUTE, ROUTE.replace("status?, ", ""), "status is gone"),
        (ROUTE, ROUTE.replace("Body", "Body, owner"), "owner is new and required"),
        (ROUTE, ROUTE.replace("200 X", "200 Y"), "200 X is gone"),
        (ROUTE, ROUTE.replace("GET", "POST"), "is gone"),
        ("$ callboard scale(NAME, N)", "$ callboard scale(N, NAME)", "NAME is gone or has moved"),
        ("$ callboard down(NAME)", "$ callboard down(NAME, *, force)", "force is new and required"),
        ("$ callboard serve --port N = 8000", "$ callboard serve --port N = 80", "has changed"),
    ],
)
def test_a_removal_or_a_change_is_named(pinned, current, problem):
    assert problem in "\n".join(breaks([pinned], [current]))


def test_a_second_line_for_a_name_pins_more_and_excuses_nothing():
    pinned = ["m.f(a)", "m.f(a, *, b=1)"]
    assert list(breaks(pinned, ["m.f(a)"])) == ["m.f: b is gone or has moved"]
    assert list(breaks(["m.f(a)", "m.f(a, b)"], ["m.f(a, b)"])) == ["m.f: b is new and required"]
