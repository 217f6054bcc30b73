"""Calling tools: arguments, guardrails, approvals, results and MCP clients."""
