"""The team as the tools of an MCP server, over HTTP or stdio."""
