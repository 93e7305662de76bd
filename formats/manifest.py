"""A dataset version's manifest. It is written last, and is the commit.

It holds no clock and nothing that depends on Spark's parallelism, so the same request gives the same bytes.
"""

import hashlib
import posixpath
from dataclasses import dataclass, field
from typing import Any, Literal

from ctrmill.formats import files
from ctrmill.formats.documents import Document
from ctrmill.formats.errors import DataError
from ctrmill.formats.schema import Schema

LAYOUT = 1
SPLITS = ("train", "valid", "test")

Format = Literal["tfrecord", "ofrecord", "parquet", "text"]


@dataclass(frozen=True)
class Part(Document):
    """A file of the version."""

    path: str  # from the version's folder
    rows: int
    bytes: int
    digest: str  # SHA-256 of the file, in hex

    def __post_init__(self) -> None:
        if self.path != posixpath.normpath(self.path) or self.path.startswith(("/", "..")) or ":" in self.path:
            raise ValueError(f"the path {self.path!r} must stay inside the version's folder")

    @staticmethod
    def of(folder: str, path: str, rows: int) -> "Part":
        """The entry of a file as it now is."""
        digest = hashlib.sha256()
        with files.open_input(files.join(folder, path)) as file:
            while chunk := file.read_buffer(8 << 20):
                digest.update(chunk)
            return Part(path, rows, file.size(), digest.hexdigest())

    def check(self, folder: str) -> str:
        """The file's whole path, if it holds what was written."""
        path = files.join(folder, self.path)
        if not files.exists(path) or Part.of(folder, self.path, self.rows) != self:
            raise DataError(f"{path} is missing or damaged. Restore it from a copy, or build the version again.")
        return path


@dataclass(frozen=True)
class Split(Document):
    parts: tuple[Part, ...] = ()
    positives: tuple[int, ...] = ()  # stored rows with a 1, for each label

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)


@dataclass(frozen=True)
class Input(Document):
    """A log that was read."""

    path: str
    split: str | None  # None where its rows were shared among several
    rows: int  # kept and rejected
    digest: str  # of its content


@dataclass(frozen=True)
class FieldSummary(Document):
    """A field's ids, and what became of its values in this version's training rows."""

    name: str
    ranges: tuple[tuple[int, int], ...] = ()  # its ids, as [start, stop): one range, and one more for each growth
    missing_id: int | None = None
    rare_id: int | None = None  # also the id of unseen values
    values: int = 0  # cells seen, or a list's items and its empty cells; the next three count among them
    missing: int = 0
    unreadable: int = 0
    rare: int = 0
    distinct: int = 0  # different values counted, rare ones included

    @property
    def ids(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    @property
    def coverage(self) -> float | None:
        """The share of values that were neither missing, unreadable nor rare."""
        return 1 - (self.missing + self.unreadable + self.rare) / self.values if self.values else None


@dataclass(frozen=True)
class Ancestor(Document):
    id: str
    encoding: str
    inputs: tuple[Input, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Manifest(Document):
    layout: int = LAYOUT
    id: str
    format: Format
    compression: str | None = None
    schema: Schema
    ids: int  # every id is below this, so it is the number of rows that a table needs
    encoding: str  # digest of all that turns raw values into stored ones: field rules, scaling and ids, but no counts
    negative_rate: float = 1.0  # the share of the train split's negatives that was kept; other splits keep all
    recipe: dict[str, Any] = field(default_factory=dict)  # a `Recipe`, with flags applied
    statistics: dict[str, Any] = field(default_factory=dict)  # what was fitted, by numeric field
    settings: dict[str, Any] = field(default_factory=dict)  # the rest of the request: seed, split, parts and so on
    fields: tuple[FieldSummary, ...] = ()  # in the order of `schema.fields`
    inputs: tuple[Input, ...] = ()
    lineage: tuple[Ancestor, ...] = ()  # the parent first. Their ids and scaling all hold in this version
    rejected: int = 0
    splits: dict[str, Split]  # all of SPLITS
    files: tuple[Part, ...] = ()  # all other files: the vocabulary, counts and rejected lines

    @property
    def parent(self) -> str | None:
        return self.lineage[0].id if self.lineage else None

    @property
    def encodings(self) -> set[str]:
        """The encodings whose rows a model of this version reads right."""
        return {self.encoding, *(ancestor.encoding for ancestor in self.lineage)}
