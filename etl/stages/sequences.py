"""Puts each user's events in order. They are saved as Parquet logs, which the rest of `prepare` reads like any others.

Events are shuffled by user. A task sorts its own by user and time, on disk if need be, and streams through them. Equal
times keep the logs' order, and nothing depends on the engine or its parallelism. For word2vec, a saved row is a list
of items. For retrieval it is an event, and the events are divided among the splits here.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Engine, Outputs, keys
from ctrmill.etl.stages import sorting
from ctrmill.etl.stages.reader import AsLog, ParseSummary, Reader
from ctrmill.etl.stages.scan import Groups, ScannedLog
from ctrmill.etl.stages.time_split import TimeSplit
from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.batch import gathered
from ctrmill.formats.core.storage import files
from ctrmill.formats.features import cells
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import hash_values
from ctrmill.formats.logs.applying.events import ORDER
from ctrmill.formats.logs.opening import log
from ctrmill.formats.logs.opening.plain_text import row_starts
from ctrmill.formats.logs.reading.pieces import Piece
from ctrmill.formats.records.parts import Part

if TYPE_CHECKING:  # executors import this module, and lack what that one needs
    from ctrmill.etl.request import PrepareRequest

TASK_EVENTS = 1 << 20
_FRAGMENT_BYTES = 64 << 10
_GROUP_BYTES = 32 << 20  # of the events that a later task reads at once

Rows = Iterator[tuple[int, pa.Table]]  # each with the split, or the group of logs, that it is saved for


@dataclass(frozen=True)
class _SortedFile:
    path: str
    columns: tuple[str, ...]
    rows: list[int] = field(default_factory=list)  # of each row group
    sizes: list[int] = field(default_factory=list)


def _lists(tables: Iterable[pa.Table]) -> Rows:
    """Turn sorted events into rows of a user and a list of items, `TASK_EVENTS` events at a time."""
    held = pa.table({"user": pa.array([], pa.string()), "item": pa.array([], pa.string())})
    for table in chain(tables, [None]):
        if table is not None:
            held, split = pa.concat_tables([held, table.select(["user", "item"])]), table["split"][0].as_py()
        while len(held) > (0 if table is None else TASK_EVENTS):
            users, items = map(cells.unchunked, held[:TASK_EVENTS].columns)
            starts = row_starts(np.cumsum(sorting.changes(users)))
            bounds = starts if len(held) > TASK_EVENTS else np.append(starts, len(held))  # the last row may go on
            lists = pa.ListArray.from_arrays(bounds.astype(np.int32), items)
            yield split, pa.table({"user": users.take(bounds[:-1]), "items": lists})
            held = held[int(bounds[-1]) :]


def _divided(tables: Iterable[pa.Table], last_events: bool) -> Rows:
    """Divide sorted events among the splits. `last_events` holds out each user's last two, never the first."""
    for table in sorting.whole_runs(tables, "user") if last_events else tables:
        splits = np.asarray(table["split"])
        if last_events:
            first = np.append(sorting.changes(table["user"]), [True, True])
            splits = np.select([first[:-2], first[1:-1], first[2:]], [0, 2, 1])
        own = table.select([name for name in table.column_names if name.startswith("log:")])
        step = math.ceil(_GROUP_BYTES * len(own) / own.nbytes)
        for split in np.unique(splits).tolist():
            rows = own.filter(splits == split)
            yield from ((split, rows[start : start + step]) for start in range(0, len(rows), step))


def _save(folder: str, recipe: Recipe, last_events: bool, partition: int, batches: Batches) -> dict[int, _SortedFile]:
    tables = (fragments.unpack(each.as_buffer()) for batch in batches for each in batch["records"])
    ordered, saved = filter(len, sorting.sort(tables, ORDER)), dict[int, tuple[_SortedFile, pq.ParquetWriter]]()
    with ExitStack() as stack:
        for split, rows in _divided(ordered, last_events) if recipe.item else _lists(ordered):
            if split not in saved:
                path = files.join(folder, f"sequences-{partition:05d}-{split}.parquet")
                writer = pq.ParquetWriter(stack.enter_context(files.atomic_output(path)), rows.schema)
                saved[split] = _SortedFile(path, tuple(rows.column_names)), stack.enter_context(writer)
            file, writer = saved[split]
            writer.write_table(rows, len(rows))
            file.rows.append(len(rows))
            file.sizes.append(rows.combine_chunks().nbytes)
    return {split: file for split, (file, _) in saved.items()}


def _as_log(saved: _SortedFile, recipe: Recipe, reading: log.Reading) -> ScannedLog:
    """Make a piece of each row group, so that a task's memory does not depend on the sequences' lengths."""
    names = recipe.inputs if recipe.item else (*(recipe.keys or [""]), *recipe.schema.lists)
    opened = log.Log(log.LogFile(saved.path, sum(saved.sizes), reading, tuple(saved.sizes)), names, saved.columns)
    spans = enumerate(zip(accumulate(saved.rows, initial=0), saved.rows, strict=False))
    pieces = [Piece(opened, index, index + 1, first, first, rows) for index, (first, rows) in spans]
    return ScannedLog(saved.path, sum(saved.rows), sum(saved.sizes), "", pieces)


def _inputs(block: Block, as_log: AsLog, recipe: Recipe) -> dict[str, pa.Array]:
    """The columns that the recipe reads, each under `log:` and its name, in a type that is the same for every log."""
    raw, schema = as_log(block), recipe.schema
    found = {name: block.table[f"vector:{name}"] for name in schema.vector_names}
    found |= {name: arrays.decoded(block.table[f"field:{name}"]) for name in schema.lists}
    texts = {*recipe.keys, *(name for group in recipe.times for name in group.fields)}
    found |= {name: raw[name] for name in recipe.numeric.keys() - texts}
    return {f"log:{name}": found[name] if name in found else cells.flat_text(raw[name]) for name in recipe.inputs}


def group(
    request: "PrepareRequest", engine: Engine, groups: Groups, folder: str, by_time: TimeSplit | None
) -> tuple[Groups, ParseSummary, list[Part]]:
    """Turn the logs into sorted ones, in three groups. Also returns the parse's summary and rejected lines."""
    recipe, settings, sources = request.row_recipe, request.settings, [*chain(*groups)]
    reader, last_events = Reader.of(sources, folder, recipe, request.max_rejected), settings.split_by == "last-events"
    whole = int(np.argmax(settings.split)) if recipe.item else 0  # where the first group goes, if it is not divided
    owners = [at or whole * (not own.carried) for at, logs in enumerate(groups) for own in logs for _ in own.pieces]
    each = math.ceil(sum(source.rows for source in sources) / TASK_EVENTS)  # partitions a group

    def events(number: int, summary: ParseSummary) -> Iterator[pa.Table]:
        ranked = by_time.ranker(number) if by_time else None
        for block, rows, as_log in reader.blocks(number, summary):
            splits = ranked(block)[0] if ranked else np.full(len(block), owners[number])
            own = {name: block.table[name] for name in ("user", "item", "time", "spelled")}
            own |= {"row": rows, "split": splits.astype(np.int8)}
            yield pa.table(own | (_inputs(block, as_log, recipe) if recipe.item else {}))

    def read(_: int, batches: Batches) -> Outputs[ParseSummary]:
        summary = ParseSummary()
        for number in keys(batches):
            for held in gathered(events(number, summary), lambda table: table.nbytes, each * _FRAGMENT_BYTES):
                table = pa.concat_tables(held).combine_chunks()
                chosen = hash_values(cells.unchunked(table["user"])) % each
                order, starts = np.argsort(chosen, kind="stable"), arrays.offsets_of(np.bincount(chosen))
                for key in np.flatnonzero(np.diff(starts)).tolist():
                    content = fragments.pack(table.take(order[starts[key] : starts[key + 1]]))
                    yield 0, fragments.single(owners[number] * each + key, content)
        return summary

    summaries, (shares,) = engine.persist("Reading events", reader.numbers(engine), read, 1)
    moved = engine.shuffle("Sharing out events", [shares], each * (max(owners) + 1))
    engine.release(shares)
    result: list[list[ScannedLog]] = [[] for _ in groups]
    for saved in engine.run("Grouping", moved, partial(_save, engine.scratch(), recipe, last_events)):
        for split, file in saved.items():
            result[split].append(_as_log(file, recipe, log.Reading(decimal=request.reading.decimal)))
    engine.release(moved)
    summary = ParseSummary.total(summaries)
    return result, summary, reader.rejected_files(engine, summary)
