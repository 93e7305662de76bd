"""Encodes the rows of raw logs for a trained run as `prepare` did, ready for the `Scorer`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.compute.threads import Prefetch
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.encoder import Encoder
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import read_vocabulary
from ctrmill.formats.logs.applying.blocks import read_blocks
from ctrmill.formats.logs.opening.log import Log
from ctrmill.formats.logs.reading import pieces
from ctrmill.train.data.parts import blank_rows
from ctrmill.train.inference.scorer import require_click_model
from ctrmill.train.runs.run import Run

BLOCK_BYTES = 4 << 20  # with larger blocks, the allocators' peak creeps up over a long log


def recipe_of(run: Run, also: Sequence[str] = ()) -> Recipe:
    """Give the run's recipe, less its keys and the fields that its model does not use, unless they are in `also`."""
    require_click_model(run)
    recipe = documents.check(Recipe, run.encoding.manifest.recipe, f"{run.folder} has a damaged recipe", DataError)
    return recipe.for_scoring({*run.record.fields.names, *also})


def blocks(logs: Sequence[Log], recipe: Recipe) -> Iterator[Block]:
    """Yield the logs' rows in blocks, numbered from 0 through all of them."""
    first = 0
    for log in logs:
        small = replace(log, source=replace(log.source, block_bytes=BLOCK_BYTES))
        for block in read_blocks(pieces.Piece(small, first_row=first), recipe):
            first += len(block) + len(block.rejected)
            yield block


class LogEncoder:
    """Applies a run's recipe and vocabulary to blocks of a log. It reads the model's fields, and those in `also`."""

    def __init__(self, run: Run, also: Sequence[str] = ()) -> None:
        self.recipe, self.manifest, self.fields = recipe_of(run, also), run.encoding.manifest, run.record.fields
        vocabulary = read_vocabulary(run.encoding.vocabulary)
        self.encoder = Encoder(self.recipe, self.manifest.statistics, self.manifest.fields, vocabulary)

    def encode(self, block: Block) -> Batch:
        """Encode the block's kept rows, laid out as stored rows are. Fields that were not read are zeros."""
        batch, own, stored = self.encoder.encode(block), self.recipe.schema, self.fields.schema
        blank = blank_rows(stored, len(batch))
        blank.dense[:, [stored.dense.index(name) for name in own.dense]] = batch.dense
        blank.sparse[:, [stored.sparse.index(name) for name in own.sparse]] = batch.sparse
        lists = dict(zip(stored.lists + own.lists, blank.lists + batch.lists, strict=True))
        vectors = dict(zip(stored.vectors + own.vectors, blank.vectors + batch.vectors, strict=True))
        filled = replace(blank, lists=tuple(lists.values()), vectors=tuple(vectors.values()), weight=batch.weight)
        labelled = batch.labels.size or batch.targets.size
        return replace(filled, labels=batch.labels, targets=batch.targets) if labelled else filled

    def batches(self, logs: Sequence[Log], keys: Sequence[str] = ()) -> Iterator[tuple[Block, Batch]]:
        """Give each block of the logs with its kept rows encoded. The blocks carry the `keys` of `open_for`."""
        recipe = replace(self.recipe, keys=tuple(keys), columns=())
        return ((block, self.encode(block)) for block in Prefetch(blocks(logs, recipe), 1))
