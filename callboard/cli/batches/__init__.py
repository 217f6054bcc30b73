"""`callboard batch`, and its files."""
