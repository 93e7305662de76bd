"""Opens raw logs for a trained run, and encodes their rows as `prepare` did. It loads no TensorFlow."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.compute.threads import Prefetch
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.encoder import Encoder
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import read_vocabulary
from ctrmill.formats.logs.applying import saved_flags
from ctrmill.formats.logs.applying.blocks import read_blocks
from ctrmill.formats.logs.applying.inspection import inspect
from ctrmill.formats.logs.detecting.matching import AbsentColumns
from ctrmill.formats.logs.opening.frames import PathsOrFrame
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.formats.logs.reading import pieces
from ctrmill.formats.logs.source import find_files
from ctrmill.formats.store.manifest import SPLITS
from ctrmill.formats.store.versions import MANIFEST, VOCABULARY
from ctrmill.train.data.parts import blank_rows
from ctrmill.train.runs.loaded import load_once
from ctrmill.train.runs.run import Run

BLOCK_BYTES = 4 << 20  # with larger blocks, the allocators' peak creeps up over a long log

_changed = lru_cache(16)(replace)  # making a recipe checks it, which takes longer than scoring a row


@dataclass
class RowCounts:
    """Counts the rows that were read from raw logs, and those among them that were rejected."""

    rows: int = 0
    rejected: int = 0
    first_reason: str | None = None

    def add(self, block: Block) -> None:
        self.rows, self.rejected = self.rows + len(block) + len(block.rejected), self.rejected + len(block.rejected)
        if self.rejected and not self.first_reason:
            self.first_reason = "{file}, line {line}: {reason}".format_map(block.rejected[:1].to_pylist()[0])

    def require_some(self, logs: Sequence[Log]) -> None:
        """Raise `DataError` if no row was kept."""
        if not self.rows:
            raise DataError(f"There are no rows in {logs[0].path}. Check the logs.")
        if self.rows == self.rejected:
            raise DataError(f"No row could be read. The first: {self.first_reason}.")

    def warn(self) -> None:
        if self.rejected:
            terminal.log.warning(f"{self.rejected:,} of {self.rows:,} rows are left out. One: {self.first_reason}.")


def blocks(logs: Sequence[Log], recipe: Recipe) -> Iterator[Block]:
    """Yield the logs' rows in blocks, numbered from 0 through all of them."""
    first = 0
    for log in logs:
        small = replace(log, source=replace(log.source, block_bytes=BLOCK_BYTES))
        for block in read_blocks(pieces.Piece(small, first_row=first), recipe):
            first += len(block) + len(block.rejected)
            yield block


class LogEncoder:
    """Reads raw logs by a `recipe`, which is the run's or a part of it, with the run's reading flags and vocabulary."""

    def __init__(self, run: Run, recipe: Recipe) -> None:
        self._encoding, self.manifest = run.encoding, run.encoding.manifest
        self.recipe, self.fields = recipe, run.record.fields

    @staticmethod
    def of(run: Run, also: Sequence[str] = ()) -> "LogEncoder":
        """Give the encoder of a click model's run. It reads only the model's fields, and those in `also`."""
        run.require("click")
        names = {*run.record.fields.names, *also}
        key = names, run.record.fields
        return load_once(run.at("encoding"), key, lambda: LogEncoder(run, run.encoding.recipe.for_scoring(names)))

    @cached_property
    def encoder(self) -> Encoder:
        vocabulary = read_vocabulary(self._encoding.vocabulary)
        return Encoder(self.recipe, self.manifest.statistics, self.manifest.fields, vocabulary)

    def open(
        self, given: PathsOrFrame, reading: Reading, keys: Sequence[str] = (), flag: str = "The column"
    ) -> list[Log]:
        """Find and check the logs. Their blocks carry the columns in `keys` as text, which errors call `flag`."""
        found, columns = find_files(given, reading), self.recipe.columns
        for folder in dict.fromkeys(posixpath.dirname(path) for path in found if isinstance(path, str)):
            version, split = posixpath.split(folder)
            if split in SPLITS and all(files.exists(files.join(version, name)) for name in (MANIFEST, VOCABULARY)):
                raise UsageError(
                    f"{folder} is a split of a dataset version, whose rows hold ids and not raw values. Give raw logs, "
                    f"or give {version} with --split {split} to `ctrmill evaluate` or `compare`."
                )
        # A log with a column that the recipe does not place has another layout, which its header or --columns gives.
        strays = [key for key in keys if columns and key not in columns]
        try:
            recipe = _changed(self.recipe, keys=tuple(keys), columns=() if strays else columns)
        except ValueError as error:
            raise UsageError(f"{flag}: {error}.") from None
        try:
            return inspect(found, recipe, saved_flags.inherit(found, recipe, reading, self.manifest.settings))
        except DataError as error:
            asked = () if self._encoding.recipe.sequences else {*keys} - {*self.recipe.unlabelled().inputs}
            if isinstance(error, AbsentColumns) and {*error.names}.issubset(asked):  # so the recipe is not at fault
                raise DataError(f"{flag} '{error.names[0]}' is not in the logs. {error.facts}") from None
            cause = f"{flag} '{strays[0]}' is not in the recipe's columns, so the logs must name it. " if strays else ""
            raise DataError(f"{cause}{error}") from None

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
        """Give each block of the logs with its kept rows encoded. The blocks carry the `keys` that `open` got."""
        recipe = _changed(self.recipe, keys=tuple(keys), columns=())
        return ((block, self.encode(block)) for block in Prefetch(blocks(logs, recipe), 1))
