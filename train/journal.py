"""What a run writes down as it goes: metrics.jsonl, and the same for TensorBoard.

Each line has `step` and `epoch`, and either `loss`, `rate` and `rows_per_second` (with `watch`, if asked for), or
`valid` (the main task's metrics) and `tasks` (every task's).
"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ctrmill.formats import files

NAME = "metrics.jsonl"

Entry = dict[str, Any]


def read(folder: Path) -> list[Entry]:
    """The entries, but for one that a kill cut short."""
    entries = []
    for line in (folder / NAME).read_bytes().splitlines() if (folder / NAME).exists() else ():
        with suppress(ValueError):
            entries.append(json.loads(line))
    return entries


def _scalars(entry: Entry, prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{key}/")
        elif value is not None and key not in ("step", "rows"):
            yield prefix + key, value


@contextmanager
def writing(folder: Path, step: int | None, tensorboard: bool) -> Iterator[Callable[[Entry], None]]:
    """Go on from the checkpoint at `step`, if any. Later entries are dropped, as those steps will be made again."""
    import tensorflow as tf

    kept = [entry for entry in read(folder) if step is not None and entry["step"] <= step]
    files.write_bytes(str(folder / NAME), "".join(json.dumps(entry) + "\n" for entry in kept).encode())
    with ExitStack() as stack:
        lines = stack.enter_context(open(folder / NAME, "a", buffering=1))
        board = tensorboard and stack.enter_context(closing(tf.summary.create_file_writer(str(folder / "tensorboard"))))

        def write(entry: Entry) -> None:
            lines.write(json.dumps(entry) + "\n")
            if board:
                with board.as_default(entry["step"]):
                    for tag, value in _scalars(entry):
                        tf.summary.scalar(tag, value)

        yield write
