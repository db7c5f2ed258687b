"""Choose the settings of the automatic prior."""
