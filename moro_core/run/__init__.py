"""The run directory, the only link between a trainer and whoever watches it. Internal."""
