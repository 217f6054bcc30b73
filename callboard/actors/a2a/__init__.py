"""Calling an A2A agent. Only a replica of a `Remote` imports this."""
