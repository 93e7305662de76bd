"""From parsed blocks to encoded rows: by a vocabulary in each worker's memory if it fits, and by a join if not."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from ctrmill.etl.engines import exchange, tasks
from ctrmill.etl.stages import counts, parsing
from ctrmill.etl.stages.order import Numbers
from ctrmill.etl.stages.writing import Plan
from ctrmill.formats.core import files
from ctrmill.formats.core.batch import Batch
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.encoder import Encoder
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.transforms import Statistics
from ctrmill.formats.features.vocabulary import FieldSummary, read_vocabulary
from ctrmill.formats.store.versions import VOCABULARY

if TYPE_CHECKING:  # executors import this module, and lack what the driver's modules need
    from ctrmill.etl.engines.cluster import Cluster

# A block asks for the id of the value in its `slot`, under its own key as `number`. The vocabulary comes the same way.
_QUESTIONS = exchange.Wire([("number", "<i8"), ("field", "<u2"), ("slot", "<i4")], 1)
# Answers have the columns of blocks, so that they shuffle together, but no bytes where a block has its positions.
_ANSWERS = exchange.Wire([("id", "<i8"), ("slot", "<i4")], 1)


@lru_cache(maxsize=1)
def _encoder(mapping: "Mapping") -> Encoder:
    """A worker reads the vocabulary once for all its tasks."""
    return mapping.encoder(read_vocabulary(files.join(mapping.plan.folder, VOCABULARY)))


@dataclass(frozen=True)
class Mapping:
    """Turns parsed blocks into fragments of parts."""

    digest: str  # of the encoding, which stands for all the rest
    recipe: Recipe = field(compare=False)
    statistics: Statistics = field(compare=False)
    fields: tuple[FieldSummary, ...] = field(compare=False)
    plan: Plan = field(compare=False)

    def encoder(self, vocabulary: pa.Table) -> Encoder:
        return Encoder(self.recipe, self.statistics, self.fields, vocabulary)

    def in_memory(self, cluster: "Cluster", blocks: DataFrame) -> DataFrame:
        def encode(batches: tasks.Batches) -> Iterator[tuple[Batch, Numbers]]:
            return ((_encoder(self).encode(block), positions) for _, block, positions in parsing.load(batches))

        return cluster.apply(blocks, lambda batches: self.plan.scatter(encode(batches)), self.plan.wire.spark_schema)

    def _values(self, block: Block) -> tuple[counts.Fields, pa.Array]:
        return counts.flatten([block.values(name) for name in self.recipe.counted])

    def by_join(self, cluster: "Cluster", parsed: parsing.Parsed, ids: int, rows: int) -> DataFrame:
        """Each block's distinct values meet the vocabulary in ranges of hashes, and their ids come back to it."""
        blocks, ranges = parsed.blocks, counts.ranges_for(parsed.summary.values + ids)
        homes = len(self.plan.keys)  # tasks that encode, each with about a chunk's rows

        def ask(batches: tasks.Batches) -> tasks.Batches:
            for key, block, _ in parsing.load(batches):
                fields, values = self._values(block)
                records = np.empty(len(values), _QUESTIONS.record)
                records["number"], records["field"], records["slot"] = key, fields, np.arange(len(values))
                yield counts.send(_QUESTIONS, records, values, ranges)

        def encode(batches: tasks.Batches) -> Iterator[tuple[Batch, Numbers]]:
            for _, runs in exchange.by_key(batches):
                both = pa.Table.from_batches(runs)
                answered = pc.equal(pc.binary_length(both["ragged0"]), 0)
                answers, _ = _ANSWERS.gather(both.filter(answered).to_batches())
                ((_, block, positions),) = parsing.load(both.filter(pc.invert(answered)).to_batches())
                fields, values = self._values(block)
                names = pa.array(self.recipe.counted).take(fields[answers["slot"]])
                known = pa.table({"field": names, "value": values.take(answers["slot"]), "id": answers["id"]})
                yield self.encoder(known).encode(block), positions

        questions = cluster.apply(blocks, ask, _QUESTIONS.spark_schema)
        known = counts.known(cluster, self.plan.folder, self.recipe, _QUESTIONS, ranges)
        met = tasks.shuffle(questions.union(known), ranges, sql.col("key"), ordered=False)
        answered = blocks.union(cluster.apply(met, _answer, _ANSWERS.spark_schema))
        back = tasks.shuffle(answered, homes, sql.expr(f"key div {math.ceil(rows / homes)}"), ordered=True)
        return cluster.apply(back, lambda batches: self.plan.scatter(encode(batches)), self.plan.wire.spark_schema)


def _answer(batches: tasks.Batches) -> tasks.Batches:
    records, (values,) = _QUESTIONS.gather(batches)
    order, starts = counts.group(records["field"], values, counts.hashes(records["field"], values))
    records = records.take(order)
    least = np.repeat(np.minimum.reduceat(records["number"], starts), np.diff(starts, append=len(order)))
    found = (least < 0) & (records["number"] >= 0)
    answers = np.empty(np.count_nonzero(found), _ANSWERS.record)
    answers["id"], answers["slot"] = -1 - least[found], records["slot"][found]
    keys, chosen = np.unique(records["number"][found], return_inverse=True)
    yield _ANSWERS.scatter(keys, chosen, answers, [pa.repeat(b"", len(answers))])
