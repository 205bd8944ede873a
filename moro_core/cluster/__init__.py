"""Training under a supervisor. Internal."""
