"""Reads raw logs for a retrieval run, as tables of events or of items, encoded as its training events were."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.applying.blocks import to_block
from ctrmill.formats.logs.applying.inspection import open_logs
from ctrmill.formats.logs.opening.frames import PathsOrFrame
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.formats.logs.reading.pieces import Piece
from ctrmill.formats.logs.reading.raw_rows import RawRows, read_raw
from ctrmill.train.data import sides
from ctrmill.train.data.catalogue import Catalogue, ItemRows
from ctrmill.train.data.events import Histories
from ctrmill.train.data.fields import Ids
from ctrmill.train.inference.log_encoder import LogEncoder, RowCounts
from ctrmill.train.runs.run import Run


class EventReader:
    """Reads events or items from raw logs. The user's fields are required, and the item's are read if all are there."""

    def __init__(self, run: Run) -> None:
        self._run, self._fields, self.recipe = run, run.record.fields, replace(run.encoding.recipe, time=None)
        self.user, self.item, self.time = self.recipe.keys[:3]
        self._of_users = self._only((self.item, *self._fields.user_fields))
        self.user_columns = tuple(name for name in self._of_users.inputs if name != self.item)
        self._logs, self.read = LogEncoder(run, self.recipe), RowCounts()  # of the last logs
        self.item_logs: list[Log] = []  # that `items` has read
        self.lacking: str | None = None  # why the last logs gave no fields of items

    def _only(self, fields: Sequence[str]) -> Recipe:
        return replace(self.recipe, sequences=None).for_scoring(fields)

    def parsed(self, rows: RawRows, recipe: Recipe | None = None) -> tuple[Block, dict[str, pa.Array]]:
        """Parse rows, in which a column that is absent is empty. Gives their block, and both sides' columns."""
        for name in self.recipe.inputs:
            rows.columns.setdefault(name, pa.repeat("", len(rows.rows)))
        block, fields = to_block(rows, recipe or replace(self.recipe, sequences=None)), self._fields
        if not fields.names[1:]:
            return block, {}
        batch = self._logs.encoder.encode(block)
        found = sides.columns(batch, fields.schema, fields.user_fields, "user")
        return block, found | ({} if self.lacking else sides.columns(batch, fields.schema, fields.item_fields, "item"))

    def _tables(self, logs: Sequence[Log], recipe: Recipe | None) -> Iterator[tuple[Block, dict[str, pa.Array]]]:
        self.read = RowCounts()
        for log in logs:
            for rows in read_raw(Piece(log, first_row=self.read.rows)):
                block, own = self.parsed(rows, recipe)
                self.read.add(block)
                if len(block):
                    yield block, own
        self.read.require_some(logs)
        self.read.warn()

    def open(self, given: PathsOrFrame, reading: Reading) -> list[Log]:
        """Open logs of events. If they lack the item's other fields, `lacking` then says why."""
        keys, self.lacking = self.recipe.keys[:3], None
        try:
            return self._logs.open(given, reading, keys)
        except DataError as error:
            if not (self.recipe.sequences and self._fields.item_fields[1:]):
                raise
            self.lacking, rule = str(error), replace(self.recipe.sequences, item_fields=())
            return LogEncoder(self._run, replace(self._of_users, columns=(), sequences=rule)).open(given, reading, keys)

    def events(self, logs: Sequence[Log]) -> Iterator[pa.Table]:
        """Yield `user`, `item`, `time`, `spelled`, `row`, and the columns of both sides."""
        for block, own in self._tables(logs, self.recipe):
            yield pa.table({name: block.table[name] for name in ("user", "item", "time", "spelled", "row")} | own)

    def _open_items(self, given: PathsOrFrame) -> list[Log]:
        try:
            return open_logs(given, replace(self._only(self._fields.item_fields), columns=()))
        except DataError as error:
            self.lacking, recipe = str(error), self._only([self.item])
        with suppress(DataError):
            return open_logs(given, replace(recipe, columns=()))
        return open_logs(given, replace(recipe, columns=(self.item,)), Reading(separator="tab", quotes="no"))

    def items(self, given: PathsOrFrame) -> pa.Table:
        """Read items as `ItemRows` gives them: from columns with all their fields, from their own, or from lines."""
        found, self.lacking = ItemRows(), None
        self.item_logs = self._open_items(given)
        for block, own in self._tables(self.item_logs, None):
            found.add(pa.table({"item": block.keys[1], "time": block.rows * 1.0} | own), training=False)
        return found.table().filter(pc.field("item") != "")

    def histories(self, items: Ids, offsets: Ids, user: Mapping[str, pa.Array]) -> Histories:
        """Make histories of users who all have the same fields, from one raw value of each of the `user_columns`."""
        block, own = self.parsed(RawRows.of_columns({self.time: pa.array([""]), **user}))
        if len(block.rejected):
            raise DataError(f"{block.rejected['reason'][0]}.")
        side = sides.EventSide(pa.table({"row": [0]} | own), "user")
        return Histories(items, offsets, side, np.zeros(len(offsets) - 1, np.int64))

    def made_up(self, catalogue: Catalogue, users: int) -> Histories:
        """Make histories of one item each, drawn by popularity, to try a model on."""
        draws = np.linspace(0, catalogue.counts.sum(), users, endpoint=False)
        return self.histories(np.searchsorted(catalogue.counts.cumsum(), draws, "right"), np.arange(users + 1), {})
