"""Lets a test do to a worker what failing hardware would: on a signal, it runs the test's code on the trainee."""

import os
import signal
from pathlib import Path


def meddle(_number, frame):
    while "trainee" not in frame.f_locals:
        frame = frame.f_back
    order = Path(os.environ["MEDDLING"], f"meddle-{os.getpid()}.py")
    exec(order.read_text(), {"trainee": frame.f_locals["trainee"]})
    order.unlink()


signal.signal(signal.SIGRTMIN, meddle)
