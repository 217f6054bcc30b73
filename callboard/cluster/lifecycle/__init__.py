"""Starting, watching, restarting and scaling actors."""
