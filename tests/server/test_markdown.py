"""What the console is given as HTML."""

import re

import pytest

from callboard import Entry
from callboard.server.markdown import html_of


async def rendered(text):
    return await html_of(Entry(role="assistant", author="a", text=text))


@pytest.mark.parametrize(
    ("text", "links"),
    [
        ("[a](https://x.invalid/a) and https://x.invalid/b.", ["https://x.invalid/a", "https://x.invalid/b"]),
        ("<mailto:a@x.invalid>", ["mailto:a@x.invalid"]),
        ("![a](https://x.invalid/a.png)", ["https://x.invalid/a.png"]),
        ("![![a](https://x.invalid/a.png)](https://x.invalid/b.png)", ["https://x.invalid/b.png"]),
        (
            "[a](javascript:void) [b](/api/team) [c](//x.invalid) <ftp://x.invalid> ![d](data:image/png;,A)",
            [],
        ),
        ("[a]\n\n[a]: JavaScript:void", []),
        ("[a]() ![b]()", []),
        ("Open main.py or notes.md", []),
        ('<a href="https:x">a</a> <img src=x>\n\n<script>1</script>', []),
        ("| a |\n|--:|\n| 1 |", []),
    ],
)
async def test_links_go_to_the_web_or_to_mail_and_nothing_is_fetched(text, links):
    html = await rendered(text)
    assert re.findall(r'<a href="(.*?)"', html) == links
    assert html.count('rel="noopener noreferrer"') == len(links)
    assert not re.search("<img|<script|style=", html)


async def test_a_very_long_message_is_plain_text():
    assert await rendered("<*a*>" * 30_000) == f'<p class="plain">{"&lt;*a*&gt;" * 30_000}</p>'
