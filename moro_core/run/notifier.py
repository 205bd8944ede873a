"""Messages to a phone or a chat, through apprise. The URLs hold secrets, so nothing here ever shows one."""

import logging
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from moro_core.config.settings import Settings
from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.state import RunState

_CLOSING_TIMEOUT_SECONDS = 20
_SHORTAGES = {"disk": "is short of disk space", "ram": "is short of RAM", "neighbour": "is waiting for memory"}


def open_services(urls: list[str]) -> Any:
    try:
        import apprise
    except ImportError:
        raise BadInput("notify.urls needs apprise. Install it with `pip install apprise`.") from None
    logging.getLogger("apprise").disabled = True  # its messages quote the URLs
    services = apprise.Apprise()
    for number, url in enumerate(urls, start=1):
        if not services.add(url):
            raise BadInput(f"notify.urls: entry {number} is no URL that apprise knows. Write it like ntfy://TOPIC.")
    return services


class Notifier:
    """Sends from a thread of its own, so that a slow service never holds the trainer up."""

    def __init__(self, settings: Settings, state: RunState, warn: Callable[[str], None]) -> None:
        self._services, self._name = open_services(settings.notify.urls), settings.project.name
        self._state, self._warn = state, warn
        self._messages: queue.SimpleQueue[tuple[str, str, str] | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._send, name="moro-notifier", daemon=True)
        self._thread.start()

    def __call__(self, event: events.Event, line: str | None) -> None:
        if line and (news := _news(event)):
            headline, kind = news
            drill = " (drill)" if getattr(event, "injected", False) else ""
            self._messages.put((f"moro: {self._name} {headline}{drill}", line, kind))

    def close(self) -> None:
        self._closed = True
        self._messages.put(None)
        if self._state.state != "restarting":  # the supervisor lives on, and must not keep its worker waiting
            self._thread.join(_CLOSING_TIMEOUT_SECONDS)

    def _send(self) -> None:
        while message := self._messages.get():
            title, body, kind = message
            try:
                sent = self._services.notify(title=title, body=body, notify_type=kind)
            except Exception:
                sent = False
            if sent:
                continue
            complaint = "A notification could not be sent. Check notify.urls"
            if self._closed or self._state.ended:  # the closing line stays the last of the log
                print(f"[WARN] {complaint}", file=sys.stderr)
            else:
                self._warn(complaint)


def _news(event: events.Event) -> tuple[str, str] | None:
    """Return a headline for an event, and apprise's kind of message."""
    match event:
        case events.Finished(status="done", verdict="worse"):
            return "has finished with damaged weights", "failure"
        case events.Finished(status="done"):
            return "has finished", "success"
        case events.Finished(status="stopped"):
            return "was stopped", "info"
        case events.Finished():
            return "gave up" if event.status == "gave_up" else "crashed", "failure"
        case events.Rollback():
            return f"rolled back from step {event.step} ({event.cause})", "warning"
        case events.Restart():
            return "is restarting", "warning"
        case events.WorkerLost() if event.cause != "drained":
            return "has lost a worker", "warning"
        case events.Finding(kind=kind) if kind in _SHORTAGES:
            return _SHORTAGES[kind], "warning"
        case events.Finding() | events.Corruption() | events.Cooling(began=True):
            return "has a hardware warning", "warning"
    return None
