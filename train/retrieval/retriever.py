"""Gives users their best items. The base class goes by popularity, on which every model falls back."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.formats.core.errors import blaming_stored
from ctrmill.formats.core.storage import files
from ctrmill.formats.records.codecs import parquet
from ctrmill.train.data.catalogue import Catalogue
from ctrmill.train.data.events import Histories
from ctrmill.train.data.fields import Float32s, Ids
from ctrmill.train.engine import runtime
from ctrmill.train.models.covisit import Neighbours, covisit_settings
from ctrmill.train.retrieval.best import TILE_SCORES, Best, Mask
from ctrmill.train.runs.run import Checkpoint, Run, checkpoint_name
from ctrmill.train.settings import COVISIT, Device

MAX_TOP = 1000
CHUNK_USERS = 4096  # that callers ask about at once
SAMPLE_USERS = 500  # that an index is tried on
CATALOGUE, NEIGHBOURS = "encoding/items.parquet", f"{checkpoint_name(1)}/neighbours.parquet"  # in a run


@dataclass(frozen=True, eq=False)
class Retriever:
    """Recommends a catalogue's items. `dataclasses.replace` can set `only`, or a catalogue that extends the run's."""

    catalogue: Catalogue
    only: Mask | None = field(default=None, kw_only=True)  # marks the items that may be recommended

    @property
    def knows_users(self) -> bool:
        """Whether it has something to go on for a user with no history."""
        return False

    @cached_property
    def allowed(self) -> Mask:
        return np.ones(len(self.catalogue), bool) if self.only is None else self.only

    @cached_property
    def known(self) -> Mask:
        """The items that the model can score, and can read in a history."""
        return self.catalogue.counts > 0

    def use_index(self, sample: Histories) -> None:
        """Get ready for many users like these, if an index would speed that up."""

    def _offer(self, users: Ids, histories: Histories, best: Best) -> None:
        """Offer the model's candidates to these users, whose `histories` hold only `known` items."""

    def save(self, run: Run, checkpoint: Checkpoint) -> Checkpoint:
        """Copy the model, loaded from `checkpoint`, into another `run`. Gives the checkpoint for that run's record."""
        return checkpoint

    @cached_property
    def _fillers(self) -> tuple[Ids, Float32s]:
        """The items that fill empty places, commonest first; and every item's score as one of those."""
        counts = np.maximum(self.catalogue.counts, 0.5)
        # An item that only held-out events have must not be guessed by being all that is left.
        items = np.flatnonzero(self.catalogue.counts if self.only is None else self.only)
        return items, np.asarray(np.log(counts / counts.sum()), np.float32)

    def informed(self, histories: Histories) -> Ids:
        """Give the indices in `histories` of the users about whom the model knows something."""
        return self._informed(histories.only(self.known))

    def _informed(self, known: Histories) -> Ids:
        return np.flatnonzero((np.diff(known.offsets) > 0) | self.knows_users)

    def best(self, histories: Histories, top: int, include_seen: bool = False) -> Best:
        """Give each user's `top` items. Places that the model leaves empty go to the commonest items."""
        best, known = Best(histories, top, self.allowed, include_seen), histories.only(self.known)
        users = self._informed(known)
        self._offer(users, known.take(users), best)
        best.fill(*self._fillers)
        return best


@dataclass(frozen=True, eq=False)
class CovisitRetriever(Retriever):
    neighbours: Neighbours

    def _offer(self, users: Ids, histories: Histories, best: Best) -> None:
        for rows in np.array_split(np.arange(len(users)), 1 + len(users) * self.neighbours.width // TILE_SCORES):
            best.offer(users[rows], *self.neighbours.scores(histories.take(rows)))

    def save(self, run: Run, checkpoint: Checkpoint) -> Checkpoint:
        write_table(run, NEIGHBOURS, self.neighbours.table)
        return checkpoint


def write_table(run: Run, name: str, table: pa.Table) -> None:
    with files.atomic_output(run.at(name)) as stream:
        pq.write_table(table, stream, write_page_checksum=True, use_compliant_nested_type=False)


def read_table(run: Run, name: str) -> pa.Table:
    """Read one of a run's tables. Raises `StoredError` if it is damaged."""
    with blaming_stored(run.folder.location), parquet.explaining_errors(run.at(name)):
        return pq.ParquetFile(run.folder.fetch(name), page_checksum_verification=True).read()


def load(run: Run, towers: int | None = 1, device: Device = "cpu") -> Retriever:
    """Load a run's model, with its own catalogue. Only a neural model starts TensorFlow."""
    run.require("retrieval")
    catalogue = Catalogue(read_table(run, CATALOGUE))
    if run.architecture == COVISIT:
        neighbours = Neighbours(read_table(run, NEIGHBOURS), covisit_settings(run.record.settings))
        return CovisitRetriever(catalogue, neighbours)
    runtime.start()
    from ctrmill.train.retrieval import neural

    return neural.load(run, catalogue, towers, device)
