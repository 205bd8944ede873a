"""How a moro process ends when it does not end well."""

from enum import IntEnum


class ExitCode(IntEnum):
    DONE = 0
    CRASH = 1
    BAD_INPUT = 2
    GAVE_UP = 3
    RESTART = 70  # from a worker to its supervisor only
    STOPPED = 75  # EX_TEMPFAIL: run the same command again


class BadInput(Exception):
    """Something that the user can correct. The message says where and how, and is shown without a traceback."""


class AlreadyFinished(Exception):
    """There is nothing to do. The message says so."""
