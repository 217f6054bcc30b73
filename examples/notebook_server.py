"""The MCP server that mcp_team.py starts. It keeps notes in notebook.db, in the current folder."""

import sqlite3
from contextlib import closing

from mcp.server.mcpserver import MCPServer

server = MCPServer("notebook")


def query(sql: str, *values: str) -> list[tuple[str, str]]:
    with closing(sqlite3.connect("notebook.db", isolation_level=None)) as notebook:
        notebook.execute("CREATE TABLE IF NOT EXISTS notes (title TEXT PRIMARY KEY, text TEXT)")
        return notebook.execute(sql, values).fetchall()


@server.tool()
def read_notes() -> dict[str, str]:
    """Give every note, by title."""
    return dict(query("SELECT title, text FROM notes"))


@server.tool()
def write_note(title: str, text: str) -> str:
    """Add a note, or replace the one with this title."""
    query("REPLACE INTO notes VALUES (?, ?)", title, text)
    return "Written."


@server.tool()
def erase_note(title: str) -> str:
    """Erase a note for good."""
    return (
        "Erased."
        if query("DELETE FROM notes WHERE title = ? RETURNING *", title)
        else "There is no such note."
    )


if __name__ == "__main__":
    server.run()
