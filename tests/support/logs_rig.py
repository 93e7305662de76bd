"""`prepare` in one process, with no Spark and no splits."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tomllib import loads

import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.encoder import Encoder
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.totals import Totals
from ctrmill.formats.features.vocabulary import ParentVocabulary, read_vocabulary, write_vocabulary
from ctrmill.formats.logs.applying.blocks import read_blocks
from ctrmill.formats.logs.applying.inspection import open_logs
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.logs.reading import pieces
from ctrmill.formats.store.manifest import Manifest
from ctrmill.formats.store.versions import VOCABULARY, Version


def recipe_of(toml):
    return documents.check(Recipe, loads(toml), "recipe")


SMALL = recipe_of("""
    columns = ["y", "n", "c"]
    labels = ["y"]
    min_count = 2
    numbers = [{fields = ["n"]}]
    categories = [{fields = ["c"]}]
""")


def save(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@dataclass
class Read:
    blocks: list[Block]
    count: int
    digest: str

    @property
    def rows(self):
        """Kept rows as dicts, with None for a missing number."""
        rows = (row for block in self.blocks for row in block.table.to_pylist())
        return [{key.split(":")[-1]: cell if cell == cell else None for key, cell in row.items()} for row in rows]

    @property
    def rejected(self):
        return [row for block in self.blocks for row in block.rejected.to_pylist()]

    def column(self, name):
        return [row[name] for row in self.rows]


def read(path, recipe, piece_bytes=pieces.PIECE_BYTES, **flags):
    blocks, count, digest = [], 0, ""
    for log in open_logs([str(path)], recipe, Reading(**flags)):
        cut = pieces.cut(log, piece_bytes)
        settled, rows, digest = pieces.finalize(cut, [pieces.scan(piece) for piece in cut], count)
        blocks += [block for piece in settled for block in read_blocks(piece, recipe)]
        count += rows
    return Read(blocks, count, digest)


@dataclass
class Prepared:
    version: Version
    blocks: list[Block]
    counts: pa.Table

    @property
    def batch(self):
        return self.encode(self.blocks)

    @property
    def vocabulary(self):
        return read_vocabulary(f"{self.version.path}/{VOCABULARY}").sort_by("id").to_pylist()

    @property
    def fields(self):
        return {summary.name: summary for summary in self.version.manifest.fields}

    def encode(self, blocks):
        encoder = encoder_of(self.version)
        return Batch.concat([encoder.encode(Block.from_bytes(block.to_bytes())) for block in blocks])


def rank(counts, parent):
    """Order, in memory, a table of `field`, `value`, `count` and, for a child, `fresh`."""
    order = [("count", "descending"), ("value", "ascending")]
    if parent:
        known = read_vocabulary(parent.vocabulary).select(["field", "value", "id"])
        counts, order = counts.join(known, ["field", "value"]), [("id", "ascending"), *order]
    return lambda name: counts.filter(pc.field("field") == name).sort_by(order).to_batches()


def prepare(path, recipe, out: Path, parent=None, **options):
    recipe = replace(recipe, min_count=recipe.min_count or 2)
    blocks = read(path, recipe, **options).blocks
    totals = sum((Totals.of(block, recipe) for block in blocks), Totals())
    kinds = pa.schema({"field": pa.string(), "value": pa.string(), "count": pa.int64(), "fresh": pa.int64()})
    tables = [kinds.empty_table()]
    if parent:
        tables.append(parent.counts.set_column(3, "fresh", pa.repeat(0, len(parent.counts))))
    for block in blocks:
        for name in recipe.counted:
            values, counts = block.counts(name)
            tables.append(pa.table([pa.repeat(name, len(values)), values, counts, counts], schema=kinds))
    counts = pa.concat_tables(tables).group_by(["field", "value"]).aggregate([("count", "sum"), ("fresh", "sum")])
    counts, before = counts.rename_columns(kinds.names), parent and parent.version
    statistics = before.manifest.statistics if before else totals.fit(recipe)
    written = write_vocabulary(
        str(out / VOCABULARY),
        recipe,
        statistics,
        totals,
        rank(counts, before),
        before and ParentVocabulary(before.vocabulary, before.manifest.ids, before.manifest.fields),
    )
    manifest = Manifest(
        id="0",
        format="parquet",
        schema=recipe.schema,
        ids=written.ids,
        encoding=written.encoding,
        recipe=asdict(recipe),
        statistics=statistics,
        fields=written.fields,
        files=(written.file,),
        splits={},
    )
    documents.write_json(str(out / "manifest.json"), manifest)
    return Prepared(Version.at(str(out)), blocks, counts)


def encoder_of(version):
    manifest = version.manifest
    return Encoder(version.recipe, manifest.statistics, manifest.fields, read_vocabulary(version.vocabulary))
