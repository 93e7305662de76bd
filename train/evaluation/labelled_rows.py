"""Scores the rows of a stored split or of raw logs, a chunk at a time, with their truths and some columns."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features.block import Block
from ctrmill.formats.logs.finding.table_file import Found
from ctrmill.formats.logs.opening.frames import Frame
from ctrmill.formats.store import leases
from ctrmill.formats.store.versions import Version
from ctrmill.train.data import parts
from ctrmill.train.data.fields import Float32s
from ctrmill.train.devices.towers import Towers
from ctrmill.train.evaluation.columns import NumberRanges, StoredCategory, StoredNumber
from ctrmill.train.evaluation.sources import LabelledSource, RawLogs, StoredSplit, seen_logs, warn_of_seen
from ctrmill.train.inference.input_drift import Drift, InputDrift, StoredDrift
from ctrmill.train.inference.log_encoder import LogEncoder, RowCounts, blocks
from ctrmill.train.inference.scorer import Scorer, require_finite, row_weights
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.figures import Codes, Floats

CHUNK_LOGITS = 1 << 20  # numbering a column's values costs as much for a few rows as for many


@dataclass(frozen=True)
class ScoredChunk:
    """N rows, with what a model of T tasks and W logits made of them."""

    numbers: Codes  # [N]: each row's place in the source
    truths: Floats  # [N, T]: NaN where a row does not count for the task
    logits: Float32s  # [N, W]
    weights: Floats  # [N]
    columns: dict[str, pa.Array]  # of text, or of lists of it

    @staticmethod
    def concat(chunks: Sequence["ScoredChunk"]) -> "ScoredChunk":
        arrays = zip(*((each.numbers, each.truths, each.logits, each.weights) for each in chunks), strict=True)
        numbers, truths, logits, weights = map(np.concatenate, arrays)
        columns = {name: pa.concat_arrays([each.columns[name] for each in chunks]) for name in chunks[0].columns}
        return ScoredChunk(numbers, truths, logits, weights, columns)


class LabelledRows:
    """One run's pass over some labelled rows. `read` and `drift` are complete once `chunks` has ended."""

    drift: Drift
    seen: tuple[str, ...]  # the logs behind the rows that the run was trained or chosen on
    paths: tuple[Found, ...] = ()  # of raw logs that are files
    keys: tuple[str, ...] = ()  # the recipe's keys that the chunks carry
    expected: int | None = None  # rows, if that is known beforehand
    read: RowCounts

    def __init__(self, run: Run, towers: Towers) -> None:
        self.run, self.scorer = run, Scorer.load(run, towers)
        self.ranges: dict[str, NumberRanges] = {}  # of the columns that are numbers

    def _batches(self) -> Generator[ScoredChunk, None, None]:
        raise NotImplementedError

    def _truths(self, batch: Batch) -> Floats:
        return np.column_stack([kind.truths(batch) for kind in self.scorer.kinds])

    def chunks(self, most: int | None = None) -> Iterator[ScoredChunk]:
        """Score all rows, or the first batches that hold `most` of them."""
        held, size, self.read = [], 0, RowCounts()
        with ExitStack() as stack:
            stack.enter_context(self.scorer.network.towers.failures())
            advance = stack.enter_context(terminal.progress(f"Scoring with {self.run.name}", self.expected))
            for batch in stack.enter_context(closing(self._batches())):
                held.append(batch)
                advance(len(batch.numbers))
                if (size := size + batch.logits.size) >= CHUNK_LOGITS:
                    yield ScoredChunk.concat(held)
                    held, size = [], 0
                if most and self.read.rows >= most:
                    break
        if held:
            yield ScoredChunk.concat(held)

    def warn(self, prefix: str = "") -> None:
        """Warn of rows that the run has seen, and of values unlike training's."""
        warn_of_seen(self.run, self.seen)
        self.drift.warn(prefix)


class _OfSplit(LabelledRows):
    def __init__(self, run: Run, source: StoredSplit, columns: Sequence[str], towers: Towers) -> None:
        super().__init__(run, towers)
        self._source, self._columns = source, columns
        self._field = cache(self._open_field)
        self.expected, self.seen = source.rows, source.seen_by(run)

    def _reader(self, version: Version, name: str) -> Callable[[Batch], pa.Array]:
        if name in (keys := version.manifest.schema.keys):
            return lambda batch: batch.keys[keys.index(name)]
        return self._field(name)

    def _open_field(self, name: str) -> Callable[[Batch], pa.Array]:
        encoding, source = self.run.encoding, self._source
        if name not in encoding.manifest.schema.dense:
            return StoredCategory(encoding, name)
        field = StoredNumber(encoding, name, parts.read(parts.of_split(source.versions, source.split)))
        self.ranges[name] = field.ranges
        return field

    def _batches(self) -> Generator[ScoredChunk, None, None]:
        split, self.drift = self._source.split, StoredDrift(self.run)
        with leases.in_use(*(version.path for version in self._source.versions)):
            for version in self._source.versions:
                readers = {name: self._reader(version, name) for name in self._columns}
                rate = version.manifest.negative_rate if split == "train" else 1.0
                for batch, logits in self.scorer.stream(parts.of_split([version], split)):
                    self.drift.count(batch)
                    numbers = np.arange(len(batch)) + self.read.rows
                    self.read.rows += len(batch)
                    columns = {name: read(batch) for name, read in readers.items()}
                    if (group := version.manifest.schema.group) in columns and self._source.versions[1:]:
                        # Two days may number their groups alike. "" stays as it is.
                        columns[group] = pc.replace_substring_regex(
                            columns[group], r"(?s)^(.+)", rf"{version.manifest.id}:\1"
                        )
                    yield ScoredChunk(numbers, self._truths(batch), logits, row_weights(batch, rate), columns)


class _OfLogs(LabelledRows):
    """Scores raw logs. A plain category, or a column that is no field, is read as a key, so rare values stay apart."""

    def __init__(self, run: Run, source: RawLogs, columns: Sequence[str], keys: Sequence[str], towers: Towers) -> None:
        run.require("click")
        whole = run.encoding.recipe
        derived = {*whole.schema.fields} - {name for group in whole.categories for name in group.fields}
        for name in {*columns} & {*whole.schema.vector_names}:
            raise UsageError(f"'{name}' is a vector, which cannot divide rows into segments. Name another column.")
        self._fields = [name for name in columns if name in derived and name not in keys]
        self._keys = tuple(dict.fromkeys(name for name in (*columns, *keys) if name not in self._fields))
        self._encoder = LogEncoder.of(run, self._fields)
        self._logs = self._encoder.open(source.given, source.reading, self._keys)
        super().__init__(run, towers)
        self.seen = seen_logs(run, source, self._logs)
        self.paths = () if isinstance(source.given, Frame) else tuple(log.source.found for log in self._logs)

    def _reader(self, name: str) -> Callable[[Block], pa.Array]:
        if name in self._encoder.recipe.numeric and name not in self._encoder.recipe.coded:
            numbers = (block.numbers(name) for block in blocks(self._logs, self._encoder.recipe))
            ranges = self.ranges[name] = NumberRanges(numbers)
            return lambda block: ranges(block.numbers(name))
        field = StoredCategory(self.run.encoding, name)
        return lambda block: field(self._encoder.encode(block))

    def _batches(self) -> Generator[ScoredChunk, None, None]:
        readers, self.drift = {name: self._reader(name) for name in self._fields}, InputDrift(self._encoder)
        for block, batch in self._encoder.batches(self._logs, self._keys):
            logits = require_finite(self.scorer.logits(batch))
            self.drift.count(block, batch)
            self.read.add(block)
            columns = dict(zip(self._keys, block.keys, strict=True)) | {k: read(block) for k, read in readers.items()}
            yield ScoredChunk(block.rows, self._truths(batch), logits, row_weights(batch), columns)
        self.read.require_some(self._logs)


def open_rows(
    run: Run, source: LabelledSource, towers: Towers, columns: Sequence[str] = (), keys: Sequence[str] = ()
) -> LabelledRows:
    """Load the run and open the source, which if stored must come from `for_run`. Chunks carry `columns` and `keys`.

    Any key or field may be among the `columns`, while `keys` must be there as raw text.
    """
    if isinstance(source, StoredSplit):
        return _OfSplit(run, source, list(dict.fromkeys((*columns, *keys))), towers)
    return _OfLogs(run, source, columns, keys, towers)


def _has_key(run: Run, source: LabelledSource, key: str) -> bool:
    if isinstance(source, StoredSplit):
        return all(key in version.manifest.schema.keys for version in source.versions)
    try:
        LogEncoder.of(run).open(source.given, source.reading, [key])
    except DataError:
        return False
    return True


def with_keys(run: Run, source: LabelledSource, towers: Towers, columns: Sequence[str] = ()) -> LabelledRows:
    """Like `open_rows`, and the chunks also carry those keys of the run's recipe that the rows have."""
    run.require("click")
    keys = tuple(key for key in run.encoding.recipe.keys if _has_key(run, source, key))
    rows = open_rows(run, source, towers, columns, keys)
    rows.keys = keys
    return rows
