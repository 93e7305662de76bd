"""Replaces values with ids: from a vocabulary in memory if it fits, and otherwise by a join."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.base import Batches, Engine
from ctrmill.etl.stages import count, parse
from ctrmill.etl.stages.order import Numbers
from ctrmill.etl.stages.write import PartPlan, Written, write_splits
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.encoder import Encoder
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.transforms import Statistics
from ctrmill.formats.features.vocabulary import FieldSummary, read_vocabulary
from ctrmill.formats.store.versions import VOCABULARY

# A lookup has its block's key as `number`, and its value's index there as `slot`. The vocabulary's rows have -1 - id.
_LOOKUPS = fragments.RowFormat([("number", "<i8"), ("field", "<u2"), ("slot", "<i4")], 1)
# Matches are shuffled together with blocks. They have no strings, where a block has its positions.
_MATCHES = fragments.RowFormat([("id", "<i8"), ("slot", "<i4")], 0)

_LOADING = threading.Lock()


@lru_cache(maxsize=1)
def _loaded(encoding: "Encoding") -> Encoder:
    return encoding.encoder(read_vocabulary(files.join(encoding.plan.folder, VOCABULARY)))


def _shared_encoder(encoding: "Encoding") -> Encoder:
    """Return the process's one encoder, so that all its tasks share one copy of the vocabulary."""
    with _LOADING:
        return _loaded(encoding)


@dataclass(frozen=True)
class Encoding:
    """Encodes parsed blocks, and hands their rows to the stage that writes parts."""

    digest: str  # of the other fields, so it alone is the cache's key
    recipe: Recipe = field(compare=False)
    statistics: Statistics = field(compare=False)
    fields: tuple[FieldSummary, ...] = field(compare=False)
    plan: PartPlan = field(compare=False)

    def encoder(self, vocabulary: pa.Table) -> Encoder:
        return Encoder(self.recipe, self.statistics, self.fields, vocabulary)

    def write_from_memory(self, engine: Engine, parsed: parse.Parsed) -> Written:
        def encode(_: int, batches: Batches) -> Batches:
            encoder = _shared_encoder(self)
            return self.plan.scatter(
                (encoder.encode_by_columns(block, self.plan.id_type), places)
                for _, block, places in parse.load(batches)
            )

        try:
            return write_splits(engine, self.plan, engine.apply(parsed.blocks, encode), parsed.blocks)
        finally:
            _loaded.cache_clear()  # this process may go on to train

    def _values(self, block: Block) -> tuple[count.Fields, pa.Array]:
        """List the block's distinct values of all counted fields. Returns each one's field, and the values."""
        members = ([block.values(each) for each in self.recipe.sharing(name)] for name in self.recipe.counted)
        values = [pc.unique(pa.concat_arrays(each)) if each[1:] else each[0] for each in members]
        return np.repeat(np.arange(len(values), dtype=np.uint16), [*map(len, values)]), pa.concat_arrays(values)

    def write_by_join(self, engine: Engine, parsed: parse.Parsed, ids: int, rows: int) -> Written:
        """Look ids up by a join: blocks' distinct values meet the vocabulary by hash. Then write the parts."""
        blocks, ranges = parsed.blocks, count.ranges_for(parsed.summary.values + ids)
        encoders = len(self.plan.keys)  # tasks that encode, each with about a chunk's rows

        def look_up(_: int, batches: Batches) -> Batches:
            for key, block, _positions in parse.load(batches):
                fields, values = self._values(block)
                yield count.send(_LOOKUPS, fields, values, ranges, number=key, slot=np.arange(len(values)))

        def encode(batches: Batches) -> Iterator[tuple[Batch, Numbers]]:
            for _, runs in fragments.by_key(batches):
                both = pa.Table.from_batches(runs)
                is_match = pc.equal(pc.binary_length(both["strings"]), 0)
                matches, _ = _MATCHES.gather(both.filter(is_match).to_batches())
                ((_, block, positions),) = parse.load(both.filter(pc.invert(is_match)).to_batches())
                fields, values = self._values(block)
                names = pa.array(self.recipe.counted).take(fields[matches["slot"]])
                known = pa.table({"field": names, "value": values.take(matches["slot"]), "id": matches["id"]})
                yield self.encoder(known).encode_by_columns(block, self.plan.id_type), positions

        known = count.read_ids(engine, self.plan.folder, self.recipe, _LOOKUPS, ranges)
        joined = engine.shuffle("Sharing out values", [engine.apply(blocks, look_up), known], ranges)
        sources = [blocks, engine.apply(joined, partial(_match, ranges))]
        back = engine.shuffle("Looking up ids", sources, encoders, math.ceil(rows / encoders), ordered=True)
        engine.release(joined)
        engine.release(blocks)
        encoded = engine.apply(back, lambda _, batches: self.plan.scatter(encode(batches)))
        return write_splits(engine, self.plan, encoded, back)


def _match(ranges: int, _: int, batches: Batches) -> Batches:
    records, values = _LOOKUPS.gather(batches)
    owners, firsts = count.distinct(records["field"], values, ranges)
    ids, known = np.full(len(firsts), -1), records["number"] < 0
    ids[owners[known]] = -1 - records["number"][known]
    found = (ids[owners] >= 0) & ~known
    matches = np.empty(np.count_nonzero(found), _MATCHES.record)
    matches["id"], matches["slot"] = ids[owners[found]], records["slot"][found]
    keys, chosen = np.unique(records["number"][found], return_inverse=True)
    yield _MATCHES.scatter(keys, chosen, matches, [])
