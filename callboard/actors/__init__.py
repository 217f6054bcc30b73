"""The agent actor: its sessions, its one step loop and its tools. All user code runs here."""
