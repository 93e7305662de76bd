"""A checkpoint's files: one .npy for each array, or for each shard of a table's, followed by its CRC32C.

They are written and read a chunk at a time, and a reader may ask for any rows, so a checkpoint opens under any towers
and any sharding. The files count for nothing until the run's record names their folder.
"""

import io
import itertools
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.formats.core import files
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.train import models
from ctrmill.train.data.shape import Ids
from ctrmill.train.embeddings.optimizers import RULES
from ctrmill.train.embeddings.tables import Arrays, settle
from ctrmill.train.engine.network import Network
from ctrmill.train.engine.state import State
from ctrmill.train.engine.towers import Towers
from ctrmill.train.runs.run import Checkpoint, Run

_CRC_BYTES = 4


def _write(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], chunks: Iterable[NDArray[Any]]) -> None:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    checksum = google_crc32c.Checksum()

    def checked(chunk: NDArray[Any]) -> bytes:
        if not np.isfinite(chunk).all():
            raise FloatingPointError(path.stem)
        return chunk.tobytes()

    with files.atomic_output(str(path)) as stream:
        for content in itertools.chain([header.getvalue()], map(checked, chunks)):
            checksum.update(content)
            stream.write(content)
        stream.write(checksum.digest())


def _open(path: Path) -> NDArray[Any]:
    checksum = google_crc32c.Checksum()
    if path.is_file():
        with open(path, "rb") as file:
            for left in range(path.stat().st_size - _CRC_BYTES, 0, -(1 << 22)):
                checksum.update(file.read(min(left, 1 << 22)))
            if file.tell() and file.read() == checksum.digest():
                array: NDArray[Any] = np.load(path, mmap_mode="r", allow_pickle=False)
                return array
    raise DataError(f"{path} is missing or damaged. Restore the run from a copy, or train it again.")


def save(network: Network, state: State, folder: Path) -> Checkpoint:
    """Each host writes what only it holds. Raises `FloatingPointError` if a weight is not finite."""
    towers = network.towers
    dense = network.dense(towers.ranks[0])
    if towers.chief:
        for name, variable in dense.items():
            value = variable.numpy()
            _write(folder / f"{name}.npy", value.shape, value.dtype, [value])
    arrays = {f"{name}.{part}": (table, part) for name, table in network.tables.items() for part in table.layout}
    for name, (table, part) in arrays.items():
        width, dtype = table.layout[part]
        for rank in (rank for rank in towers.ranks if rank < table.shards):
            _write(folder / f"{name}.{rank}.npy", (table.rows_on(rank), width), dtype, table.stream(rank, part))
    towers.meet()
    shards = (folder / f"{name}.{rank}.npy" for name in arrays for rank in range(network.shards))
    if towers.chief and (absent := next((path for path in shards if not path.exists()), None)):
        raise UsageError(f"Another host wrote {absent}, but this one cannot see it. Give all one shared --out.")
    now = (float(network.now[0]), float(network.now[1]))
    return Checkpoint(state=state, shards=network.shards, now=now, arrays=(*dense, *arrays))


class Stored:
    """A checkpoint, open for reading."""

    def __init__(self, run: Run, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.settings = models.check_settings(run.record.settings, str(run.folder))
        self.shape = run.record.shape
        self._folder = run.checkpoint_folder(checkpoint.state.step)
        self._opened: dict[str, NDArray[Any]] = {}

    def array(self, name: str) -> NDArray[Any]:
        if name not in self._opened:
            self._opened[name] = _open(self._folder / f"{name}.npy")
        return self._opened[name]

    def rows(self, table: str, rows: Ids, parts: Iterable[str]) -> Arrays:
        """Some rows of a table's arrays, as they were stored."""
        shards, found = self.checkpoint.shards, {}
        for part in parts:
            first = self.array(f"{table}.{part}.0")
            found[part] = np.empty((len(rows), first.shape[1]), first.dtype)
            for shard in range(shards):
                own = rows % shards == shard
                found[part][own] = self.array(f"{table}.{part}.{shard}")[rows[own] // shards]
        return found

    def current(self, table: str, rows: Ids, parts: Iterable[str] = ("weights",)) -> Arrays:
        """Like `rows`, with the L2 decay that they had missed applied."""
        if f"{table}.clock" not in self.checkpoint.arrays:
            return self.rows(table, rows, parts)
        rule = RULES[self.settings.table_optimizer or self.settings.optimizer]
        stored = self.rows(table, rows, ("weights", "clock", *rule.slots((1,))))
        tensors = {part: tf.constant(values) for part, values in stored.items()}
        settled = settle(tensors, rule, self.settings.table_l2, tf.constant(self.checkpoint.now, tf.float64))
        return {part: settled[part].numpy() for part in parts}

    def restore(self, network: Network) -> None:
        """Load a network of the same model: exactly, if it is to train on, or its weights as they stand if frozen."""
        for name in network.dense(network.towers.ranks[0]):
            network.assign(name, self.array(name))
        for name, table in network.tables.items():
            table.fill(partial(self.rows if table.rule else self.current, name, parts=table.layout))
        network.now = np.array(self.checkpoint.now)


def load(run: Run, towers: int | None = None) -> Network:
    """A run's model, frozen, for scoring. Its tables are sharded if they were in training."""
    stored = Stored(run, run.best)
    build = partial(models.build, stored.settings, stored.shape)
    network = Network(build, Towers(towers), shard=run.best.shards > 1, frozen=True)
    stored.restore(network)
    return network
