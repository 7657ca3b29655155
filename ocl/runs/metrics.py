"""metrics.jsonl, and the same numbers for TensorBoard."""

import time
from collections.abc import Mapping

from ocl.runs.files import append_row, read_rows, write_rows
from ocl.runs.folder import RunFolder


class MetricsLog:
    def __init__(self, run: RunFolder, first_new: int) -> None:
        """Drops the rows from the step `first_new` on, which are about to be written again."""
        from tensorboard.compat.proto.event_pb2 import SessionLog

        self._path = run.metrics
        write_rows(self._path, [row for row in read_rows(self._path) if row["step"] < first_new])
        run.tensorboard.mkdir(exist_ok=True)
        self._events = run.tensorboard / f"events.out.tfevents.{time.time_ns()}.ocl"
        self._event(file_version="brain.Event:2")
        # TensorBoard hides what earlier files hold from this step on.
        self._event(step=first_new, session_log={"status": SessionLog.START})

    def write(self, row: Mapping[str, float]) -> None:
        append_row(self._path, row)
        values = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "step"]
        self._event(step=row["step"], summary={"value": values})

    def _event(self, **fields: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
