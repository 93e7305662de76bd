"""A checkpoint's files: one .npy for each array, or for each shard of a table's, followed by its CRC32C.

They are written and read a chunk at a time, and a reader may ask for any rows, so a checkpoint opens under any towers
and any sharding. The files count for nothing until the run's record names their folder.
"""

import io
import itertools
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import google_crc32c
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.formats.core.errors import StoredError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.train.data.fields import IdRanges, Ids
from ctrmill.train.devices.towers import tensor_float_32
from ctrmill.train.embeddings.optimizers import LAG, averaged, rule_of
from ctrmill.train.embeddings.tables import Arrays, Table, up_to_date
from ctrmill.train.engine.network import Network
from ctrmill.train.engine.state import TrainingState
from ctrmill.train.layers import stock
from ctrmill.train.models import probe, registry
from ctrmill.train.models.click import Model
from ctrmill.train.runs.run import Checkpoint, Run, StoredTable, checkpoint_name
from ctrmill.train.settings import Settings

_CRC_BYTES = 4
_BFLOAT16 = np.dtype(tf.bfloat16.as_numpy_dtype)  # .npy has no such type, so a table's are stored as uint16


def _file(step: int, array: str) -> str:
    """Within the run's folder."""
    return f"{checkpoint_name(step)}/{quote(array, safe='').replace('%', '+')}.npy"


def _write(path: str, shape: tuple[int, ...], dtype: np.dtype[Any], chunks: Iterable[NDArray[Any]]) -> None:
    header = io.BytesIO()
    kind = "<u2" if dtype == _BFLOAT16 else dtype.str
    np.lib.format.write_array_header_1_0(header, {"descr": kind, "fortran_order": False, "shape": shape})
    checksum = google_crc32c.Checksum()

    def checked(chunk: NDArray[Any]) -> bytes:
        if not np.isfinite(chunk).all():
            raise FloatingPointError(Path(path).stem)
        return chunk.tobytes()

    with files.atomic_output(path) as stream:
        for content in itertools.chain([header.getvalue()], map(checked, chunks)):
            checksum.update(content)
            stream.write(content)
        stream.write(checksum.digest())


def _verify(path: Path, location: str) -> bytes:
    """Check a file against the checksum at its end, and give that. Raises `StoredError` if it is damaged."""
    checksum = google_crc32c.Checksum()
    if path.is_file():
        with open(path, "rb") as file:
            for left in range(path.stat().st_size - _CRC_BYTES, 0, -(1 << 22)):
                checksum.update(file.read(min(left, 1 << 22)))
            if file.tell() and file.read() == checksum.digest():
                return bytes(checksum.digest())
    raise StoredError(f"{location} is missing or damaged. Restore the run from a copy, or train it again.", location)


def _probe(network: Network) -> Generator[NDArray[np.float32], None, None]:
    if network.settings.architecture in registry.BUILT_IN:
        return
    assert isinstance(network.model, Model)
    rank = network.towers.ranks[0]
    with tf.device(network.towers.devices[rank]), tensor_float_32(False), network.replicas[rank].averaged():
        yield from probe.behaviour(network.model)


def save(network: Network, state: TrainingState, run: Run) -> Checkpoint:
    """Write a checkpoint's files, each host those that only it holds. Raises `FloatingPointError` for a bad weight."""
    hosts, dense = network.towers.hosts, network.dense()
    for name, variable in dense.items() if hosts.chief else ():
        value = np.asarray(variable.numpy())
        _write(run.at(_file(state.step, name)), value.shape, value.dtype, [value])
    arrays = {f"{name}.{part}": (table, part) for name, table in network.tables.items() for part in table.layout}
    for name, (table, part) in arrays.items():
        width, dtype = table.layout[part]
        for holder in (holder for holder in table.holders if holder < table.shards):
            shape, path = (table.rows_on(holder), width), run.at(_file(state.step, f"{name}.{holder}"))
            _write(path, shape, np.dtype(dtype.as_numpy_dtype), table.stream(holder, part))
            hosts.note_progress()
    hosts.meet()
    shards = (
        run.at(_file(state.step, f"{name}.{at}")) for name, (table, _) in arrays.items() for at in range(table.shards)
    )
    if hosts.chief and (absent := next((path for path in shards if not files.exists(path)), None)):
        raise UsageError(f"Another host wrote {absent}, but this one cannot see it. Give all one shared --out.")
    return Checkpoint(
        state=state,
        now=(float(network.now[0]), float(network.now[1])),
        arrays=(*dense, *arrays),
        tables={name: StoredTable(table.spec.ids.ranges, table.shards) for name, table in network.tables.items()},
        probe=tuple(value for each in _probe(network) for value in each.tolist()),
    )


def settings_of(run: Run) -> Settings:
    name, plugin = run.record.settings.get("architecture"), run.record.plugin
    if isinstance(name, str) and name not in registry.ARCHITECTURES and not run.retrieves:
        raise UsageError(
            f"{run.folder} is a run of '{name}', which is not one of ctrmill's own models, and a run holds no code. "
            f"Pass the file or module that registers it: --plugin {plugin or 'FILE'}"
        )
    return registry.check_settings(run.record.settings, source=str(run.folder))


class Stored:
    """A checkpoint, open for reading."""

    def __init__(self, run: Run, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.settings, self.fields = checkpoint, settings_of(run), run.record.fields
        self.ids = {name: IdRanges(table.ranges) for name, table in checkpoint.tables.items()}  # that have rows
        self.checksums: dict[str, bytes] = {}  # of the files that have been read
        self._run = run

    def array(self, name: str) -> NDArray[Any]:
        """Map one stored array into memory, anew each time, so that this process keeps no large table's pages."""
        file, folder = _file(self.checkpoint.state.step, name), self._run.folder
        if name not in self.checksums:
            self.checksums[name] = _verify(folder.fetch(file), self._run.at(file))
        array: NDArray[Any] = np.load(folder.path / file, mmap_mode="r", allow_pickle=False)
        return array.view(_BFLOAT16) if array.dtype == np.uint16 else array

    def rows(self, table: str, ids: Ids, parts: Iterable[str]) -> Arrays:
        """Read these ids' rows of a table's arrays, as they were stored."""
        shards, rows, found = self.checkpoint.tables[table].shards, self.ids[table].rows_of(ids), {}
        assert rows.min(initial=0) >= 0
        for part in parts:
            for shard in range(shards):
                array, own = self.array(f"{table}.{part}.{shard}"), rows % shards == shard
                if not shard:
                    found[part] = np.empty((len(rows), array.shape[1]), array.dtype)
                found[part][own] = array.take(rows[own] // shards, axis=0)
        return found

    def current(self, table: str, ids: Ids, parts: Iterable[str] = ("weights",)) -> Arrays:
        """Like `rows`, in float32, as they score: with the L2 decay that they had missed, and as averages if kept."""
        rule = rule_of(self.settings, tables=True)
        kept = [part for part in ("clock", *rule.slots((1,))) if f"{table}.{part}" in self.checkpoint.arrays]
        if "clock" not in kept:
            return {part: np.asarray(values, np.float32) for part, values in self.rows(table, ids, parts).items()}
        with tf.device("CPU:0"):
            tensors = {part: tf.constant(values) for part, values in self.rows(table, ids, ["weights", *kept]).items()}
            settled = up_to_date(tensors, rule, self.settings.table_l2, tf.constant(self.checkpoint.now, tf.float64))
            settled |= {"weights": averaged(settled), LAG: tf.zeros_like(settled["weights"])}
        return {part: settled[part].numpy() for part in parts}

    def current_array(self, name: str) -> NDArray[Any]:
        """Like `array`, with a weight's average in its place if that is kept."""
        weight, _, part = name.rpartition(".")
        if part == "weights" and f"{weight}.{LAG}" in self.checkpoint.arrays:
            return np.asarray(self.array(name) + self.array(f"{weight}.{LAG}"))
        return np.zeros_like(self.array(name)) if part == LAG else self.array(name)

    def _changed(self, how: str) -> StoredError:
        return StoredError(
            f"The code of '{self.settings.architecture}' is not what {self._run.folder} was trained with: {how}. "
            "Pass the --plugin of that time, or use --warm-start to train a new run from what still fits.",
            self._run.folder.location,
        )

    def _require_shapes(self, network: Network) -> None:
        theirs = {name for name in self.checkpoint.arrays if name.endswith(".weights")}
        shapes = {name: tuple(variable.shape) for name, variable in network.dense().items()}
        ours = {name for name in shapes if name.endswith(".weights")} | {f"{name}.weights" for name in network.tables}
        for name in sorted(ours ^ theirs) or sorted(set(shapes) - set(self.checkpoint.arrays)):
            raise self._changed(f"only one of the two has '{name.removesuffix('.weights')}'")
        for name in (name for name, shape in shapes.items() if self.array(name).shape != shape):
            raise self._changed(f"'{name.removesuffix('.weights')}' has another shape")
        for name, table in network.tables.items():
            covered = IdRanges.union(self.ids[name].ranges + table.spec.ids.ranges) == self.ids[name]
            if not covered or self.array(f"{name}.weights.0").shape[1] != table.spec.dim:
                raise self._changed(f"table '{name}' has other fields or another dimension")

    def _require_behaviour(self, network: Network) -> None:
        """Refuse a plug-in that no longer computes what it did. A run of 0.2.0 stores only the first array."""
        stored, slack = self.checkpoint.probe, max(stock.tolerance(network.model), 0.001)
        with closing(_probe(network)) as arrays:
            while stored and len(now := next(arrays, np.empty(0))):
                then, stored = stored[: len(now)], stored[len(now) :]
                if len(then) != len(now) or not np.allclose(now, then, 0, slack * max(1, *map(abs, then))):
                    raise self._changed("with the same weights, it gives other scores, or scores another label")

    def _table_rows(self, table: Table, rows: Ids) -> Arrays:
        read = self.rows if table.rule else self.current
        return read(table.spec.name, table.spec.ids.ids_of(rows), table.layout)

    def restore_weights(self, network: Network, names: Iterable[str]) -> None:
        """Load the tables and the named weights, and leave the optimiser's state as it is."""
        for name in names:
            network.assign(f"{name}.weights", self.current_array(f"{name}.weights"))
        for name, table in network.tables.items():
            table.fill(lambda rows: self.current(name, table.spec.ids.ids_of(rows)))  # noqa: B023

    def restore(self, network: Network) -> None:
        """Load a network of the same model: exactly, if it is to train on, or its weights as they stand if frozen."""
        self._require_shapes(network)
        for name in network.dense():
            network.assign(name, self.array(name) if network.trained else self.current_array(name))
        self._require_behaviour(network)
        for table in network.tables.values():
            table.fill(partial(self._table_rows, table))
        network.now = np.array(self.checkpoint.now)
