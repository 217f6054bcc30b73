"""An agent's Markdown as HTML for the console.

HTML stays text, links go only to the web or to mail, and an image becomes a link, so nothing is fetched.
"""

import asyncio
import re
from html import escape

from linkify_it import LinkifyIt  # type: ignore[import-untyped]
from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

from callboard.messages.transcript import Entry

_LONGEST = 100_000
_OUTCOME = re.compile(r"(The background [^\n]+?) \((?:([^\n]+?), )?assignment_\w+\) ([a-z ]+:) ")
"""How the note with a background outcome begins."""


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


def _fit_to_console(state: StateCore) -> None:
    for block in state.tokens:
        block.attrs.pop("style", None)  # A column's alignment. The console's policy forbids inline styles.
        if block.type.startswith("heading_"):
            block.tag = f"h{min(int(block.tag[1]) + 2, 6)}"  # The page has the first two levels.
        block.children = [new for token in block.children or () for new in _as_safe_link(token)]


def _as_safe_link(token: Token) -> list[Token]:
    address = token.attrs.get("href", token.attrs.get("src", ""))
    link = (
        {"href": address, "title": address, "target": "_blank", "rel": "noopener noreferrer"}
        if address
        else {}
    )
    if token.type == "image":
        label = Token("text", "", 0, content=token.content or str(address))
        return [Token("link_open", "a", 1, link), label, Token("link_close", "a", -1)]
    return [token.copy(attrs=link) if token.type == "link_open" else token]


_PARSER = _Parser("js-default", {"breaks": True, "linkify": True}).disable("entity")
_PARSER.linkify = LinkifyIt(options={"fuzzy_link": False})  # Or main.py would be an address.
_PARSER.core.ruler.push("fit_to_console", _fit_to_console)


async def html_of(entry: Entry) -> str | None:
    """None for what the user or the application wrote, which is shown as it is."""
    if entry.role == "user" or (entry.role == "note" and entry.author == "application"):
        return None
    text = _without_id(entry.text) if entry.role == "note" else entry.text
    if len(text) > _LONGEST:
        return f'<p class="plain">{escape(text)}</p>'
    return str(await asyncio.to_thread(_PARSER.render, text))


def _without_id(note: str) -> str:
    """Only a model needs the assignment's id. The result gets a line of its own, where Markdown can begin."""
    if not (found := _OUTCOME.match(note)):
        return note
    what, handle, ending = found.groups()
    return f"{what}{f' ({handle})' if handle else ''} {ending}\n\n{note[found.end() :]}"
