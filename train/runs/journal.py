"""Writes and reads a run's metrics.jsonl, and writes the same figures for TensorBoard.

Each line has `step` and `epoch`, and either `loss`, `learning_rate` and `rows_per_second`
(with `watch`, if asked for), or `valid` (the main task's metrics) and `tasks` (every task's).

Mounts such as Databricks' /Volumes refuse appends. So entries wait in memory, and each flush writes metrics.jsonl anew
and adds one whole file of TensorBoard's events.
"""

import io
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ctrmill.formats.core.storage import files
from ctrmill.train.engine.state import Entry

NAME = "metrics.jsonl"
FLUSH_SECONDS = 10  # between flushes at least. Later it is a tenth of the time so far, to keep the files few


def read(folder: Path) -> list[Entry]:
    """Read the entries, but for any that a kill or a full disk cut short."""
    entries = []
    for line in (folder / NAME).read_bytes().splitlines() if (folder / NAME).exists() else ():
        with suppress(ValueError, TypeError):
            if "step" in (entry := json.loads(line)):
                entries.append(entry)
    return entries


def _scalars(entry: Entry, prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and key not in ("step", "rows"):
            yield prefix + key, value


def _events(entries: list[tuple[float, Entry]]) -> bytes:
    """Serialise entries, each with its time, as the content of a TensorBoard file."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.scalar.summary_v2 import scalar_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    records = RecordWriter(content := io.BytesIO())
    records.write(Event(wall_time=entries[0][0], file_version="brain.Event:2").SerializeToString())
    for when, entry in entries:
        for tag, value in _scalars(entry):
            records.write(Event(wall_time=when, step=entry["step"], summary=scalar_pb(tag, value)).SerializeToString())
    return content.getvalue()


class MetricsJournal:
    """Writes each entry that it is called with. `flush` it before a checkpoint, so that a resume lacks no line."""

    def __init__(self, folder: Path, kept: list[Entry], tensorboard: bool) -> None:
        self._folder, self._tensorboard = folder, tensorboard
        self._lines = [json.dumps(entry) + "\n" for entry in kept]
        self._waiting: list[tuple[float, Entry]] = []
        self._began = self._flushed = time.monotonic()
        self._write_lines()

    def __call__(self, entry: Entry) -> None:
        self._lines.append(json.dumps(entry) + "\n")
        self._waiting.append((time.time(), entry))
        pause = max(FLUSH_SECONDS, (self._flushed - self._began) / 10)
        if "valid" in entry or time.monotonic() > self._flushed + pause:
            self.flush()

    def flush(self) -> None:
        """Write the entries that wait."""
        if self._waiting:
            self._write_lines()
            if self._tensorboard:  # it reads the files in the order of their names
                name = f"events.out.tfevents.{time.time():.6f}"
                files.write_bytes(str(self._folder / "tensorboard" / name), _events(self._waiting))
        self._waiting, self._flushed = [], time.monotonic()

    def _write_lines(self) -> None:
        files.write_bytes(str(self._folder / NAME), "".join(self._lines).encode())


@contextmanager
def writing(folder: Path, step: int | None, tensorboard: bool) -> Iterator[MetricsJournal]:
    """Open the journal to go on from the checkpoint at `step`, if any. Entries of later steps are dropped."""
    journal = MetricsJournal(
        folder, [each for each in read(folder) if step is not None and each["step"] <= step], tensorboard
    )
    try:
        yield journal
    except BaseException:
        with suppress(OSError):  # it would hide the error that ended the run
            journal.flush()
        raise
    journal.flush()
