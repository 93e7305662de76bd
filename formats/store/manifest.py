"""The content of manifest.json. Writing that file last is what commits a version.

It holds no clock and nothing that depends on Spark's parallelism, so the same request gives the same bytes.
"""

from dataclasses import dataclass, field
from typing import Any

from ctrmill.formats.core.metadata.documents import Document, omit_default
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.features.vocabulary import FieldSummary
from ctrmill.formats.logs.finding.table_file import Partition, Snapshot
from ctrmill.formats.records.codecs import Format
from ctrmill.formats.records.parts import Part

LAYOUT = 3  # earlier layouts are the same without the `omit_default` keys, and the later keys of recipes and settings
ID_SCHEME = 1  # enters every version's id, which must not change with the layout
SEQUENCE_SCHEME = 2  # enters the id of a version of sequences. It changes with their order
MAX_LINEAGE = 1000  # ancestors that a version lists, if it forgets values
SPLITS = ("train", "valid", "test")
HELD_OUT = "held-out"  # the folder in which --keep-held-out saves the rows of the last two as logs


@dataclass(frozen=True)
class Split(Document):
    """The parts of train, valid or test."""

    parts: tuple[Part, ...] = ()
    positives: tuple[int, ...] = ()  # stored rows with a 1, for each label
    lacking: tuple[int, ...] = omit_default(())  # stored rows that lack it, if any row lacks one
    since: str | None = omit_default(None)  # where a split by time starts, in ISO 8601

    def labelled(self, label: int) -> int:
        """How many rows have the label with this index."""
        return self.rows - (self.lacking[label] if self.lacking else 0)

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
    table: Snapshot | None = omit_default(None)  # where it is a file of a Delta or Iceberg table
    partition: Partition = omit_default(())  # within that table
    carried: bool = omit_default(False)  # it holds rows that an earlier version held out


@dataclass(frozen=True)
class Ancestor(Document):
    """An earlier version whose vocabulary this one extends."""

    id: str
    encoding: str
    inputs: tuple[Input, ...] = ()
    numbering: int = omit_default(0)


@dataclass(frozen=True, kw_only=True)
class Manifest(Document):
    """The content of manifest.json: how a version was made, and every file in it."""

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
    lineage: tuple[Ancestor, ...] = ()  # the parent first. All share its scaling; those of its `numbering`, its ids
    numbering: int = omit_default(0)  # how often the lineage has forgotten values, and so numbered the rest anew
    rejected: int = 0
    splits: dict[str, Split]  # all of SPLITS
    files: tuple[Part, ...] = ()  # all other files: the vocabulary, counts, rejected lines and `held_out`

    @property
    def parent(self) -> str | None:
        return self.lineage[0].id if self.lineage else None

    @property
    def held_out(self) -> list[Part]:
        return [part for part in self.files if part.path.startswith(f"{HELD_OUT}/")]

    @property
    def encodings(self) -> set[str]:
        """The digests of its encoding, and of its ancestors' since ids were last renumbered. Their ids hold here."""
        return {self.encoding, *(each.encoding for each in self.lineage if each.numbering == self.numbering)}

    def descends_from(self, other: "Manifest") -> bool:
        """Whether `other` is encoded as this version or one of its ancestors is."""
        return other.encoding in (self.encoding, *(each.encoding for each in self.lineage))


def upgrade(content: Any) -> Any:
    """Bring a stored manifest up to date. Before layout 3, values such as 7.0 were taken as they were written."""
    if isinstance(content, dict) and content.get("layout") in (1, 2) and isinstance(content.get("recipe"), dict):
        return content | {"recipe": content["recipe"] | {"as_written": True}}
    return content
