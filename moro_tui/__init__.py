"""moro's terminal monitor. All of this package is internal: its interface is the `moro-tui` command."""
