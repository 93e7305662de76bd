"""Groups events into sequences. These are saved as Parquet logs, which the rest of `prepare` reads like any others.

Events are shuffled by user. A task sorts its own by user and time, on disk if need be, and streams through them, so one
user may have any number. Equal times keep the logs' order, and nothing depends on the engine or its parallelism.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Engine, Outputs, keys
from ctrmill.etl.stages import sorting
from ctrmill.etl.stages.reader import ParseSummary, Reader
from ctrmill.etl.stages.scan import Groups, ScannedLog
from ctrmill.formats.core.storage import files
from ctrmill.formats.features import cells
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import hash_values
from ctrmill.formats.logs.opening import log
from ctrmill.formats.logs.opening.plain_text import row_starts
from ctrmill.formats.logs.reading.pieces import Piece
from ctrmill.formats.records.parts import Part

TASK_EVENTS = 1 << 20

_TEXTS = "user", "item", "spelled"
_FORMAT = fragments.RowFormat([("time", "<f8"), ("row", "<i8")], len(_TEXTS))
_ORDER = [(name, "ascending") for name in ("user", "time", "spelled", "row")]


@dataclass(frozen=True)
class _SequenceFile:
    path: str
    rows: list[int]  # of each row group
    sizes: tuple[int, ...]


def _sequences(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Turn sorted events into rows of a user and a list of items, `TASK_EVENTS` events at a time."""
    held = pa.table({"user": pa.array([], pa.string()), "item": pa.array([], pa.string())})
    for batch in chain(batches, [None]):
        held = held if batch is None else pa.concat_tables([held, pa.table(batch)])
        while len(held) > (0 if batch is None else TASK_EVENTS):
            users, items = map(cells.unchunked, held[:TASK_EVENTS].columns)
            starts = row_starts(np.cumsum(np.append(True, cells.to_mask(pc.not_equal(users[1:], users[:-1])))))
            bounds = starts if len(held) > TASK_EVENTS else np.append(starts, len(held))  # the last row may go on
            lists = pa.ListArray.from_arrays(bounds.astype(np.int32), items)
            yield pa.record_batch({"user": users.take(bounds[:-1]), "items": lists})
            held = held[int(bounds[-1]) :]


def _events(batch: pa.RecordBatch) -> pa.Table:
    records, strings = _FORMAT.gather([batch])
    firsts = np.arange(len(records)) * len(_TEXTS)
    texts = {name: strings.take(firsts + at).view(pa.string()) for at, name in enumerate(_TEXTS)}
    return pa.table({**texts, "time": records["time"].copy(), "row": records["row"].copy()})


def _save(folder: str, partition: int, batches: Batches) -> _SequenceFile:
    ordered = (table.select(["user", "item"]) for table in sorting.sort(map(_events, batches), _ORDER))
    path, rows, sizes = files.join(folder, f"sequences-{partition:05d}.parquet"), [], []
    schema = pa.schema([("user", pa.string()), ("items", pa.list_(pa.string()))])
    with files.atomic_output(path) as stream, pq.ParquetWriter(stream, schema) as writer:
        for batch in _sequences(batch for table in ordered for batch in table.to_batches()):
            writer.write_batch(batch, len(batch))
            rows.append(len(batch))
            sizes.append(batch.nbytes)
    return _SequenceFile(path, rows, tuple(sizes))


def _pieces(saved: _SequenceFile, recipe: Recipe) -> Iterator[Piece]:
    """Make a piece of each row group, so that a task's memory does not depend on the sequences' lengths."""
    source = log.LogFile(saved.path, sum(saved.sizes), log.Reading(), saved.sizes)
    grouped = log.Log(source, (*(recipe.keys or [""]), *recipe.schema.lists), ("user", "items"))
    for index, (first, rows) in enumerate(zip(accumulate(saved.rows, initial=0), saved.rows, strict=False)):
        yield Piece(grouped, index, index + 1, first, first, rows)


def group(
    engine: Engine, groups: Groups, recipe: Recipe, folder: str, max_rejected: float
) -> tuple[Groups, ParseSummary, list[Part]]:
    """Turn each group of logs into logs of sequences. Also returns the parse's summary and rejected lines."""
    sources = [source for each in groups for source in each]
    reader = Reader.of(sources, folder, recipe, max_rejected)
    owners = [index for index, each in enumerate(groups) for source in each for _ in source.pieces]
    each = math.ceil(sum(source.rows for source in sources) / TASK_EVENTS)  # partitions a group

    def read(_: int, batches: Batches) -> Outputs[ParseSummary]:
        summary = ParseSummary()
        for number in keys(batches):
            for block, numbers, _as_log in reader.blocks(number, summary):
                records = np.empty(len(block), _FORMAT.record)
                records["time"], records["row"] = block.table["time"], numbers
                chosen, texts = hash_values(block.table["user"]) % each, block.table.select(_TEXTS).columns
                yield 0, _FORMAT.scatter(owners[number] * each + np.arange(each), chosen, records, texts)
        return summary

    summaries, (events,) = engine.persist("Reading events", reader.numbers(engine), read, 1)
    moved = engine.shuffle("Sharing out events", [events], each * (owners[-1] + 1))
    engine.release(events)
    result: list[list[ScannedLog]] = [[] for _ in groups]
    for partition, saved in enumerate(engine.run("Grouping", moved, partial(_save, engine.scratch()))):
        pieces = list(_pieces(saved, recipe))
        result[partition // each].append(ScannedLog(saved.path, sum(saved.rows), sum(saved.sizes), "", pieces))
    engine.release(moved)
    summary = ParseSummary.total(summaries)
    return result, summary, reader.rejected_files(engine, summary)
