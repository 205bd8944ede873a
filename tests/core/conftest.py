import signal
import sys
from types import SimpleNamespace

import pytest

from moro_core.cli import main


@pytest.fixture
def moro(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["moro", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        printed = capsys.readouterr()
        return SimpleNamespace(code=ending.value.code, out=printed.out, err=printed.err)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
