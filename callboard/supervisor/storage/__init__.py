"""The conversations in memory, and all that passes between them and the journal."""
