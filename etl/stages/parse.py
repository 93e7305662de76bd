"""The one parse of the logs. It keeps blocks, with their rows' positions, and each block's counts of values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Dataset, Engine, Outputs, keys
from ctrmill.etl.stages import count
from ctrmill.etl.stages.order import Numbers, Order
from ctrmill.etl.stages.reader import Reader, Summary
from ctrmill.etl.stages.time_split import TimeSplit
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.totals import Totals
from ctrmill.formats.records.parts import Part

_BLOCKS, _COUNTS = range(2)  # a task's outputs

_HELD_ENTRIES = 1 << 17  # counts are sent once there are this many, and this many for each range:
_RANGE_ENTRIES = 1 << 5


@dataclass(frozen=True)
class Parsed:
    summary: Summary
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
    order: Order
    ranges: int  # of hashes, for counts
    reader: Reader
    by_time: TimeSplit | None

    def __call__(self, _: int, batches: Batches) -> Outputs[Summary]:
        summary = Summary()
        held: list[count.Partial] = []  # sent several blocks at a time, so that fragments are few
        for number in keys(batches):
            ranked = self.by_time.ranker(number) if self.by_time else None
            for block, rows in self.reader.blocks(number, summary):
                positions = self.order.positions(rows, ranked(block) if ranked else None)
                yield from self._place(block, rows, positions, summary, held)
                if sum(len(values) for each in held for values, _ in each) >= max(
                    _HELD_ENTRIES, _RANGE_ENTRIES * self.ranges
                ):
                    yield from self._counts(held, summary)
        yield from self._counts(held, summary)
        return summary

    def _place(
        self, block: Block, rows: Numbers, positions: Numbers, summary: Summary, held: list[count.Partial]
    ) -> Outputs[None]:
        train = positions < self.order.spans[0]
        if self.order.negative_rate < 1:
            kept = ~train | (block.labels[:, 0] != 0) | self.order.sampled(rows)
            block, positions, train = block.filter(kept), positions[kept], train[kept]
        if not len(block):
            return
        summary.totals += Totals.of(block, self.recipe, train)
        if self.recipe.counted and train.any():
            held.append([block.pooled_counts(self.recipe.sharing(name), train) for name in self.recipe.counted])
        summary.values += sum(len(block.values(name)) for name in self.recipe.looked_up)
        if self.recipe.schema.lists or self.recipe.schema.keys:
            summary.ragged_bytes += block.plain_size()
        yield _BLOCKS, fragments.single(int(rows[0]), block.to_bytes(), positions)

    def _counts(self, held: list[count.Partial], summary: Summary) -> Outputs[None]:
        if held:
            summary.counted += sum(len(values) for each in held for values, _ in each)
            yield _COUNTS, count.scatter(held, self.ranges)
            held.clear()


def parse_logs(
    engine: Engine, reader: Reader, recipe: Recipe, order: Order, ranges: int, by_time: TimeSplit | None
) -> Parsed:
    summaries, outputs = engine.persist(
        "Parsing", reader.numbers(engine), _Task(recipe, order, ranges, reader, by_time), 2
    )
    summary = Summary.total(summaries)
    return Parsed(summary, reader.rejected_files(engine, summary), outputs[_BLOCKS], outputs[_COUNTS])
