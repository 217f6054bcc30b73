"""The journal: every conversation's records, in SQLite or PostgreSQL."""
