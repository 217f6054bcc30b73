"""The team as an A2A agent. A context is a conversation and a task is a turn, so nothing else is stored."""
