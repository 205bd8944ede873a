"""A run's curves for TensorBoard: one more listener to the journal."""

import os
import time
from pathlib import Path
from typing import Any

from moro_core.run import events
from moro_core.run.append_only import AppendOnlyFile
from moro_core.run.trackers.curves import points_of

_RESERVED_BYTES = 1 << 16


class TensorBoard:
    """Writes records itself: the queue of torch's SummaryWriter would block the trainer once a write has failed."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._file = AppendOnlyFile(path, _RESERVED_BYTES)
        self._records, self._proto = RecordWriter(self._file), event_pb2
        self._write(time.time(), file_version="brain.Event:2")

    def __call__(self, event: events.Event, _line: str | None) -> None:
        if found := points_of(event):
            step, values = found
            points = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
            self._write(event.time, step=step, summary={"value": points})
        elif isinstance(event, events.Ready | events.Rollback):  # TensorBoard drops the steps from here on
            kept = event.step if isinstance(event, events.Ready) else event.to_step
            restart = self._proto.SessionLog(status=self._proto.SessionLog.START)
            self._write(event.time, step=kept + 1, session_log=restart)

    def close(self) -> None:
        self._file.close()

    def _write(self, moment: float, **fields: Any) -> None:
        self._records.write(self._proto.Event(wall_time=moment, **fields).SerializeToString())
