"""What `ctrmill serve` needs to know of an export's recipe, beyond its signatures."""

from dataclasses import dataclass, field

from ctrmill.formats.core.metadata.documents import Document

SPELLINGS, LAYOUT = "assets.extra/spellings.json", 1


@dataclass(frozen=True)
class ListSpelling(Document):
    separator: str = "|"
    brackets: bool = False


@dataclass(frozen=True, kw_only=True)
class Spellings(Document):
    layout: int = LAYOUT
    lists: dict[str, ListSpelling] = field(default_factory=dict)  # by column, as is the next
    times: dict[str, tuple[str | None, str]] = field(default_factory=dict)  # the format and the zone
    encoded: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the fields in each array of ids
    reserved: dict[str, tuple[int | None, int]] = field(default_factory=dict)  # a field's missing id and its rare id
