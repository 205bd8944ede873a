"""The parts of the monitor. They draw what their `Link` holds, and change nothing."""
