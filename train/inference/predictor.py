"""A run, applied to raw rows: the reader and encoder that `prepare` uses, and then the model."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.columns.batch import Batch, rebatch
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.encoder import Encoder
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import read_vocabulary
from ctrmill.formats.logs.applying import saved_flags
from ctrmill.formats.logs.applying.blocks import read_blocks
from ctrmill.formats.logs.applying.inspection import inspect, sources
from ctrmill.formats.logs.opening.frames import PathsOrFrame
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.formats.logs.reading import pieces
from ctrmill.formats.store.manifest import SPLITS
from ctrmill.formats.store.versions import MANIFEST, VOCABULARY
from ctrmill.train.data.parts import blank_rows
from ctrmill.train.data.prefetch import Prefetch
from ctrmill.train.devices.towers import Towers
from ctrmill.train.inference import loader
from ctrmill.train.inference.scoring import BATCH_ROWS
from ctrmill.train.models.click import Model
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.task import Task

BLOCK_BYTES = 4 << 20  # with larger blocks, the allocators' peak creeps up over a long log


def recipe_of(run: Run, also: Sequence[str] = ()) -> Recipe:
    """The run's recipe, less its keys and the fields that its model has no use for, unless they are in `also`."""
    loader.require_click_model(run)
    recipe = documents.check(Recipe, run.encoding.manifest.recipe, f"{run.folder} has a damaged recipe", DataError)
    return recipe.for_scoring({*run.record.fields.names, *also})


def open_for(
    run: Run, given: PathsOrFrame, recipe: Recipe, reading: Reading, keys: Sequence[str] = (), flag: str = "The column"
) -> list[Log]:
    """Raw logs, read as those that the run was trained on were. Their blocks carry the columns in `keys` as text."""
    found = sources(given, reading)
    for folder in dict.fromkeys(posixpath.dirname(path) for path in found if isinstance(path, str)):
        version, split = posixpath.split(folder)
        if split in SPLITS and all(files.exists(files.join(version, name)) for name in (MANIFEST, VOCABULARY)):
            raise UsageError(
                f"{folder} is a split of a dataset version, whose rows hold ids and not raw values. Give raw logs, or "
                f"give {version} with --split {split} to `ctrmill evaluate` or `compare`."
            )
    # A log with a column that the recipe does not place has another layout, which its header or --columns gives.
    strays = [key for key in keys if recipe.columns and key not in recipe.columns]
    try:
        recipe = replace(recipe, keys=tuple(keys), columns=() if strays else recipe.columns)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}.") from None
    try:
        return inspect(found, recipe, saved_flags.inherit(found, recipe, reading, run.encoding.manifest.settings))
    except DataError as error:
        cause = f"{flag} '{strays[0]}' is not in the recipe's columns, so the logs must name it. " if strays else ""
        raise DataError(f"{cause}{error}") from None


def score_columns(tasks: Sequence[Task]) -> dict[str, int]:
    """The names that scores go under, each with its task's place. `score` is always there, for the main task."""
    return {"score": 0} | {f"score_{task.name}": index for index, task in enumerate(tasks) if len(tasks) > 1}


def blocks(logs: Sequence[Log]) -> Iterator[Block]:
    """The logs' rows in order, numbered from 0 through all of them."""
    first = 0
    for log in logs:
        small = replace(log, source=replace(log.source, block_bytes=BLOCK_BYTES))
        for block in read_blocks(pieces.Piece(small, first_row=first)):
            first += len(block) + len(block.rejected)
            yield block


class Predictor:
    def __init__(self, run: Run, towers: Towers, also: Sequence[str] = ()) -> None:
        self.recipe, self.manifest = recipe_of(run, also), run.encoding.manifest
        vocabulary = read_vocabulary(run.encoding.vocabulary)
        self.encoder = Encoder(self.recipe, self.manifest.statistics, self.manifest.fields, vocabulary)
        self.network = loader.load(run, towers)
        assert isinstance(self.network.model, Model)
        self.model = self.network.model

    def encode(self, block: Block) -> Batch:
        """The block's kept rows, laid out as stored rows are. Labels, and fields that were not read, are left blank."""
        batch, own, stored = self.encoder.encode(block), self.recipe.schema, self.model.fields.schema
        blank = blank_rows(stored, len(batch))
        blank.dense[:, [stored.dense.index(name) for name in own.dense]] = batch.dense
        blank.sparse[:, [stored.sparse.index(name) for name in own.sparse]] = batch.sparse
        lists = dict(zip(stored.lists + own.lists, blank.lists + batch.lists, strict=True))
        vectors = dict(zip(stored.vectors + own.vectors, blank.vectors + batch.vectors, strict=True))
        return replace(blank, lists=tuple(lists.values()), vectors=tuple(vectors.values()))

    def logits(self, batch: Batch) -> NDArray[np.float32]:
        """[B, T], on the scale of the unsampled logs."""
        found = [self.network.logits(self.network.stage(rows)) for rows in rebatch([batch], BATCH_ROWS)]
        return np.concatenate(found) if found else np.empty((0, len(self.model.tasks)), np.float32)

    def score(self, logs: Sequence[Log]) -> Iterator[tuple[Block, NDArray[np.float32]]]:
        """Each block of the logs, with the logits of its kept rows."""
        return ((block, self.logits(self.encode(block))) for block in Prefetch(blocks(logs), 1))
