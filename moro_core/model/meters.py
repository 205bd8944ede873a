"""The progress bars of libraries, made to report to moro and to draw nothing."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from tqdm import tqdm


def meter(report: Callable[[float, float], object]) -> Any:
    """Return a class of progress bar that calls `report`."""

    class Meter(tqdm):  # type: ignore[misc]
        monitor_interval = 0

        def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": False, "file": io.StringIO()})

        def display(self, *_: Any, **__: Any) -> None:
            report(self.n, self.total or 0)

        def update_transfer(self, *_: Any) -> None:
            """Accept the Hub client's second count, for which it would otherwise draw a bar of its own."""

    Meter.set_lock(threading.RLock())  # the default one may start a process
    return Meter


@contextmanager
def bars_reporting_to(report: Callable[[float, float], object]) -> Iterator[None]:
    bar = meter(report)
    previous = transformers.logging.set_tqdm_hook(lambda _, arguments, options: bar(*arguments, **options))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)
