"""Callboard runs a team of language-model agents as Ray actors."""
