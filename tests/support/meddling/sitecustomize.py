"""Lets a test do what failing hardware would: on a signal, a worker runs code on its `recipe` and `device`."""

import os
import signal
from pathlib import Path


def meddle(_number, frame):
    while frame and not {"recipe", "device"} <= frame.f_locals.keys():
        frame = frame.f_back
    order = Path(os.environ["MEDDLING"], f"meddle-{os.getpid()}.py")
    if frame:  # a worker has no recipe between two shards
        exec(order.read_text(), dict(frame.f_locals))
    order.unlink()


signal.signal(signal.SIGRTMIN, meddle)
