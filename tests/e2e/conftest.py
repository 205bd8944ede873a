import subprocess
import sys
from pathlib import Path

import pytest

MORO = str(Path(sys.executable).with_name("moro"))


@pytest.fixture
def start():
    """Starts `moro`, and ends what is left of it after the test."""
    processes = []

    def start(*arguments, **options):
        processes.append(subprocess.Popen([MORO, *map(str, arguments)], **{"stdout": subprocess.DEVNULL} | options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
