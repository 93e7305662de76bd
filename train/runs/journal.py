"""What a run writes down as it goes: metrics.jsonl, and the same for TensorBoard.

Each line has `step` and `epoch`, and either `loss`, `learning_rate` (also as `rate`) and `rows_per_second`
(with `watch`, if asked for), or `valid` (the main task's metrics) and `tasks` (every task's).
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from ctrmill.formats.core import files
from ctrmill.train.engine.state import Entry

NAME = "metrics.jsonl"


def read(folder: Path) -> list[Entry]:
    """The entries, but for any that a kill or a full disk cut short."""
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
        elif value is not None and key not in ("step", "rows"):
            yield prefix + key, value


@contextmanager
def _tensorboard(folder: Path) -> Iterator[Callable[[Entry], None]]:
    import tensorflow as tf

    @contextmanager
    def on_disk() -> Iterator[None]:
        """TensorFlow reports a full disk with the error that it has for a full device."""
        try:
            yield
        except tf.errors.OpError as error:
            raise OSError(f"Cannot write {folder}: {error.message.splitlines()[0]}") from None

    def write(entry: Entry) -> None:
        with on_disk(), board.as_default(entry["step"]):
            for tag, value in _scalars(entry):
                tf.summary.scalar(tag, value)

    with on_disk():
        board = tf.summary.create_file_writer(str(folder))
    try:
        yield write
    finally:
        with suppress(tf.errors.OpError):  # it would hide the error that ended the run
            board.close()


@contextmanager
def writing(folder: Path, step: int | None, tensorboard: bool) -> Iterator[Callable[[Entry], None]]:
    """Go on from the checkpoint at `step`, if any. Later entries are dropped, as those steps will be made again."""
    kept = [entry for entry in read(folder) if step is not None and entry["step"] <= step]
    files.write_bytes(str(folder / NAME), "".join(json.dumps(entry) + "\n" for entry in kept).encode())
    with (
        open(folder / NAME, "ab", buffering=0) as lines,
        _tensorboard(folder / "tensorboard") if tensorboard else nullcontext() as board,
    ):

        def write(entry: Entry) -> None:
            try:
                lines.write(json.dumps(entry).encode() + b"\n")
            except OSError as error:
                raise OSError(f"Cannot write {folder / NAME}: {error.strerror}. Make room, and add --resume.") from None
            if board:
                board(entry)

        yield write
