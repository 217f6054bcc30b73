"""Callboard's own API, under `/api`."""
