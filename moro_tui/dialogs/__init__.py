"""Questions and messages, shown over the monitor."""
