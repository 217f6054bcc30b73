"""The comparison as an SVG: a panel of bars for each figure."""

from collections.abc import Iterator, Mapping
from html import escape

_ROW, _LABELS, _PANEL, _BAR = 26, 190, 230, 165


def svg(panels: Mapping[str, Mapping[str, float]]) -> str:
    systems = list(next(iter(panels.values())))
    width, height = _LABELS + _PANEL * len(panels), 50 + _ROW * len(systems)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">',
        "<style>text { font: 13px sans-serif }</style>",
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        *(
            f'<text x="{_LABELS - 10}" y="{54 + _ROW * row}" text-anchor="end">{escape(name)}</text>'
            for row, name in enumerate(systems)
        ),
    ]
    for column, (title, values) in enumerate(panels.items()):
        parts += _panel(_LABELS + _PANEL * column, title, values)
    return "\n".join([*parts, "</svg>\n"])


def _panel(left: int, title: str, values: Mapping[str, float]) -> Iterator[str]:
    yield f'<text x="{left}" y="24" style="font-weight: bold">{escape(title)}</text>'
    for row, (name, value) in enumerate(values.items()):
        length, top = _BAR * value / max(values.values()), 40 + _ROW * row
        colour = "#2563eb" if name.startswith("Callboard") else "#9ca3af"
        yield f'<rect x="{left}" y="{top}" width="{length:.1f}" height="18" fill="{colour}"/>'
        yield f'<text x="{left + length + 5:.1f}" y="{top + 14}">{value:.{0 if value >= 100 else 1}f}</text>'
