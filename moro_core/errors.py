"""How a moro process ends when it does not end well."""

from enum import IntEnum
from importlib.util import find_spec


class ExitCode(IntEnum):
    DONE = 0
    CRASH = 1
    BAD_INPUT = 2
    GAVE_UP = 3
    RESTART = 70  # from a worker to its supervisor only
    RETIRED = 71  # likewise: it has left, and is not to be started again
    STOPPED = 75  # EX_TEMPFAIL: run the same command again


class BadInput(Exception):
    """Something that the user can correct. The message says where and how, and is shown without a traceback."""


class AlreadyFinished(Exception):
    """There is nothing to do. The message says so."""


def require(package: str, extra: str, needed_for: str) -> None:
    """Refuse a setting whose extra is not installed. Nothing is imported, so that the message comes at once."""
    if find_spec(package) is None:
        raise BadInput(f"{needed_for} needs {package}. Install it with `pip install {package}` (the extra: {extra}).")
