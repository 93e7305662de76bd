"""Reads the file in which `enrich` describes the columns that it wrote, so that `init` need not guess their roles."""

import posixpath
from dataclasses import dataclass, field

from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.storage import files

NAME = "_columns.json"
LAYOUT = 1


@dataclass(frozen=True, kw_only=True)
class Description(Document):
    """The roles of enriched columns, as `_columns.json` stores them."""

    layout: int = LAYOUT
    time: str | None = None  # the events' own
    time_format: str | None = None
    zone: str = "UTC"
    outcomes: tuple[str, ...] = ()  # labels
    after_outcomes: tuple[str, ...] = ()  # columns made from the row's own outcomes
    counts: tuple[str, ...] = ()
    histories: dict[str, str] = field(default_factory=dict)  # each with the column whose values it holds

    @staticmethod
    def beside(log: str) -> "Description":
        """Read the description in a log's folder. It is empty if there is none."""
        path = files.join(posixpath.dirname(log), NAME)
        return documents.read_json(Description, path, LAYOUT) if files.exists(path) else Description()
