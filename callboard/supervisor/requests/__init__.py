"""One handler for each thing that a caller can ask. Importing them fills the table."""

from callboard.supervisor.requests import changes, files, monitoring, quotas, reads, worker_waits

__all__ = ["changes", "files", "monitoring", "quotas", "reads", "worker_waits"]
