"""Parses the logs once for `prepare`. It keeps the blocks, their rows' places in the splits, and their counts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Dataset, Engine, Outputs, keys
from ctrmill.etl.stages import count, grouping, held_out
from ctrmill.etl.stages.order import Numbers, RowOrder
from ctrmill.etl.stages.reader import ParseSummary, Reader, StartOver
from ctrmill.etl.stages.time_split import TimeSplit
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.totals import Totals
from ctrmill.formats.records.parts import Part

RESPELLING = "The logs hold values such as 7.0, np.int64(7) or \\N. Those are read as 7, 7 and missing."

_BLOCKS, _COUNTS = range(2)  # a task's outputs

_HELD_ENTRIES = 1 << 17  # counts are sent once there are this many, and this many for each range:
_RANGE_ENTRIES = 1 << 5


@dataclass(frozen=True)
class Parsed:
    summary: ParseSummary
    rejected: list[Part]
    blocks: Dataset  # for `load`. A key is the number of a block's first row
    counts: Dataset  # rows of `count.FORMAT`


def load(batches: Batches) -> Iterator[tuple[int, Block, Numbers]]:
    """For each fragment of `Parsed.blocks`: its key, its block, and the positions of the block's rows."""
    for batch in batches:
        for key, content, positions in zip(*batch.columns, strict=True):
            yield key.as_py(), Block.from_bytes(content.as_buffer()), np.frombuffer(positions.as_buffer(), np.int64)


@dataclass(frozen=True)
class _Task:
    recipe: Recipe
    order: RowOrder
    ranges: int  # of hashes, for counts
    reader: Reader
    by_time: TimeSplit | None
    may_respell: bool  # or else the task stops at the first value that needs it
    keep_held_out: bool

    def __call__(self, _: int, batches: Batches) -> Outputs[ParseSummary]:
        summary, enough = ParseSummary(), max(_HELD_ENTRIES, _RANGE_ENTRIES * self.ranges)
        held: list[count.Entries] = []  # sent several blocks at a time, so that fragments are few
        pieces = grouping.positions_by_piece(batches) if self.recipe.group else ((key, None) for key in keys(batches))
        for number, placed in pieces:
            ranked = self.by_time.ranker(number) if self.by_time and not placed else None
            with held_out.Writer(self.reader.folder, number).adding_to(summary.held_out) as kept:
                for block, rows, as_log in self.reader.blocks(number, summary):
                    if block.respelled and not self.may_respell:
                        return ParseSummary(respelled=True)
                    positions = (
                        placed(rows) if placed else self.order.positions(rows, ranked(block) if ranked else None)
                    )
                    if self.keep_held_out and (later := positions >= self.order.spans[0] * self.order.room).any():
                        kept.write(as_log(block.filter(later)))
                    yield from self._place(block, rows, positions, summary, held)
                    if sum(len(fields) for fields, _, _ in held) >= enough:
                        yield from self._counts(held, summary)
        yield from self._counts(held, summary)
        return summary

    def _place(
        self, block: Block, rows: Numbers, positions: Numbers, summary: ParseSummary, held: list[count.Entries]
    ) -> Outputs[None]:
        train = positions < self.order.spans[0] * self.order.room
        if self.order.negative_rate < 1:
            kept = ~train | (block.labels[:, 0] != 0) | self.order.sampled(rows)
            block, positions, train = block.filter(kept), positions[kept], train[kept]
        if not len(block):
            return
        summary.totals += Totals.of(block, self.recipe, train)
        if self.recipe.counted and train.any():
            held.append(count.of_block(block, self.recipe, train))
        summary.values += sum(len(block.values(name)) for name in self.recipe.looked_up)
        if self.recipe.schema.lists or self.recipe.schema.keys:
            summary.ragged_bytes += block.plain_size()
        yield _BLOCKS, fragments.single(int(rows[0]), block.to_bytes(), positions)

    def _counts(self, held: list[count.Entries], summary: ParseSummary) -> Outputs[None]:
        if held:
            fields, values, numbers = count.joined(held)
            summary.counted += len(fields)
            yield _COUNTS, count.send(count.FORMAT, fields, values, self.ranges, number=numbers)
            held.clear()


def parse_logs(
    engine: Engine,
    reader: Reader,
    recipe: Recipe,
    order: RowOrder,
    ranges: int,
    by_time: TimeSplit | None,
    may_respell: bool,
    keep_held_out: bool,
    placed: Dataset | None,
) -> Parsed:
    """Parse all pieces. Raises `StartOver` if a value such as 7.0 is met, and the version's id does not say so yet.

    If the recipe has a group, the rows' positions are those in `placed`, from `grouping.place`.
    """
    task = _Task(recipe, order, ranges, reader, by_time, may_respell, keep_held_out)
    summaries, outputs = engine.persist("Parsing", reader.numbers(engine) if placed is None else placed, task, 2)
    summary = ParseSummary.total(summaries)
    if summary.respelled:
        for each in outputs:
            engine.release(each)
        raise StartOver(RESPELLING, respelled=True)
    return Parsed(summary, reader.rejected_files(engine, summary), outputs[_BLOCKS], outputs[_COUNTS])
