"""The emulator's server side. It shares no code with the client, so that each checks the other."""
