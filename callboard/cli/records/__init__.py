"""The commands that read or erase what is stored."""
