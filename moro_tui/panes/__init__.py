"""The parts of the monitor. Each is drawn from a `RunState` alone."""
