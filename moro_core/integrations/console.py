"""What a script's run prints, and the signals that it takes."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from moro_core.run import events
from moro_core.training.inbox import StopFlag


def show(event: events.Event, line: str | None) -> None:
    """The script has its own lines for what is routine."""
    is_routine = isinstance(event, events.Step) or getattr(event, "status", "") in {"saved", "certified"}
    if line and not is_routine:
        tqdm.write(line, file=sys.stderr)


@contextmanager
def stopping_on_signals(stop: StopFlag) -> Iterator[None]:
    """Except on those that the script handles itself. A second Ctrl-C interrupts at once."""

    def request_stop(number: int, _frame: object) -> None:
        stop.reason = f"by {signal.Signals(number).name}"
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    wanted = {
        signal.SIGHUP: signal.SIG_IGN,
        **dict.fromkeys((signal.SIGTERM, signal.SIGINT, signal.SIGUSR1), request_stop),
    }
    with ExitStack() as restore:
        for number, handler in wanted.items() if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                restore.callback(signal.signal, number, signal.signal(number, handler))  # type: ignore[arg-type]
        yield
