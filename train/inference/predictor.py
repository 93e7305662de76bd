"""A run, applied to raw rows: the reader and encoder that `prepare` uses, and then the model."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core import documents
from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.encoder import Encoder
from ctrmill.formats.features.recipe import Group, Recipe
from ctrmill.formats.features.vocabulary import read_vocabulary
from ctrmill.formats.logs import pieces
from ctrmill.formats.logs.log import Log
from ctrmill.formats.records.parts import rebatch
from ctrmill.train import models
from ctrmill.train.inference.scoring import BATCH_ROWS
from ctrmill.train.models.click import ClickModel
from ctrmill.train.runs import checkpoints
from ctrmill.train.runs.run import Run

BLOCK_BYTES = 4 << 20  # with larger blocks, the allocators' peak creeps up over a long log

G = TypeVar("G", bound=Group)


def _only(groups: Sequence[G], wanted: Collection[str]) -> tuple[G, ...]:
    kept = ((group, tuple(name for name in group.fields if name in wanted)) for group in groups)
    return tuple(replace(group, fields=names) for group, names in kept if names)


def require_click_model(run: Run) -> None:
    architecture = models.check_settings(run.record.settings, str(run.folder)).architecture
    if not issubclass(models.ARCHITECTURES[architecture], ClickModel):
        raise UsageError(f"{run.folder} is a run of {architecture}, which scores no logs. Name a click model's run.")


def recipe_of(run: Run) -> Recipe:
    """The run's recipe, less its keys and the columns that its model has no use for."""
    require_click_model(run)
    recipe = documents.check(Recipe, run.encoding.manifest.recipe, f"{run.folder} has a damaged recipe", DataError)
    fields = set(run.record.shape.fields)
    crosses = tuple(cross for cross in recipe.crosses if cross.names[0] in fields)
    wanted = fields.union(*(cross.fields for cross in crosses))
    return replace(
        recipe,
        keys=(),
        numbers=_only([replace(group, fit_max=()) for group in recipe.numbers], wanted),  # it is fitted already
        categories=_only(recipe.categories, wanted),
        lists=_only(recipe.lists, wanted),
        crosses=crosses,
    )


def score_columns(tasks: Sequence[str]) -> dict[str, int]:
    """The names that scores go under, each with its task's place. `score` is always there, for the main task."""
    return {"score": 0} | {f"score_{task}": index for index, task in enumerate(tasks) if len(tasks) > 1}


def blocks(logs: Sequence[Log]) -> Iterator[Block]:
    """The logs' rows in order, numbered from 0 through all of them."""
    first = 0
    for log in logs:
        small = replace(log, source=replace(log.source, block_bytes=BLOCK_BYTES))
        for block in pieces.read(pieces.Piece(small, first_row=first)):
            first += len(block) + len(block.rejected)
            yield block


class Predictor:
    def __init__(self, run: Run, towers: int | None = None) -> None:
        self.recipe, self.manifest = recipe_of(run), run.encoding.manifest
        vocabulary = read_vocabulary(run.encoding.vocabulary)
        self.encoder = Encoder(self.recipe, self.manifest.statistics, self.manifest.fields, vocabulary)
        self.network = checkpoints.load(run, towers)
        self.model = self.network.model

    def encode(self, block: Block) -> Batch:
        """The block's kept rows, laid out as stored rows are. A field that was not read is left blank."""
        batch, own, stored = self.encoder.encode(block), self.recipe.schema, self.model.shape.schema
        if own.fields == stored.fields:
            return batch
        dense = np.zeros((len(batch), len(stored.dense)), np.float32)
        dense[:, [stored.dense.index(name) for name in own.dense]] = batch.dense
        sparse = np.zeros((len(batch), len(stored.sparse)), np.int64)
        sparse[:, [stored.sparse.index(name) for name in own.sparse]] = batch.sparse
        lists = dict(zip(own.lists, batch.lists, strict=True))
        blank = pa.ListArray.from_arrays(np.zeros(len(batch) + 1, np.int32), pa.array([], pa.int64()))
        return replace(batch, dense=dense, sparse=sparse, lists=tuple(lists.get(name, blank) for name in stored.lists))

    def logits(self, batch: Batch) -> NDArray[np.float32]:
        """[B, T], on the scale of the unsampled logs."""
        found = [self.network.logits(self.network.slice(rows)) for rows in rebatch([batch], BATCH_ROWS)]
        return np.concatenate(found) if found else np.empty((0, len(self.model.tasks)), np.float32)
