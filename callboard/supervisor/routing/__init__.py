"""Who goes next. Pure functions over one conversation's state, with no I/O and no clock."""
