"""Calling an A2A agent. It needs the a2a extra, so it is imported only where it is used."""
