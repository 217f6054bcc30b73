"""One handler for each thing that a caller can ask. Importing them fills the table."""

from callboard.supervisor.requests import changes, reads

__all__ = ["changes", "reads"]
