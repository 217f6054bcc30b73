"""Frames between processes, sent in batches."""
