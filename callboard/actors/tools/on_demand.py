"""The tools whose schemas a model is sent only once `search_tools` has found them."""

import asyncio
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from callboard.team.tool_counts import SEARCH
from callboard.team.tools import Tool, tool
from callboard.toolkits.tool_search import ToolIndex


def search_tools(query: str) -> None:
    """Find more tools. You can call those that it finds. Search before you say that you cannot do something.

    Args:
        query: A few words for what the tool should do, or its name.
    """


class Catalog:
    def __init__(self, tools: Sequence[Tool[..., Any]]) -> None:
        self._index = ToolIndex(tools)
        plain = tool(search_tools, name=SEARCH)
        self.tool = replace(plain, description=f"{plain.description} {self._index.overview()}")

    async def search(self, query: str) -> tuple[str, ...]:
        return tuple(await asyncio.to_thread(self._index.search, query))


@functools.lru_cache(maxsize=32)
def catalog_of(tools: tuple[Tool[..., Any], ...]) -> Catalog:
    return Catalog(tools)
