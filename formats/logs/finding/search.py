"""Finds the files that paths, folders, globs and tables stand for."""

import posixpath
from collections.abc import Sequence

from ctrmill.formats.core.errors import DataError, UsageError, require_extra
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.finding import marks, partitions
from ctrmill.formats.logs.finding.listing import Listing, natural_order
from ctrmill.formats.logs.finding.table_file import Found, TableFile


def find(patterns: Sequence[Found], where: str | None = None, *, sidecars: bool = False) -> list[Found]:
    """The files, in the order given, that meet the condition `where` on partitions.

    A table gives the files of its current snapshot. A README and the like are passed over, unless `sidecars` are
    wanted. Files inside a table, and unfinished output, are refused.
    """
    listing, found = Listing(), list[Found]()
    for each in patterns:
        found += [each] if isinstance(each, TableFile) else table_files(each) or listing.files(each, sidecars)
    if not found:
        raise UsageError("No logs were given. Name a file, a folder, a glob or a table.")
    marks.refuse_table_files([each for each in found if isinstance(each, str)], listing.names)
    if condition := None if where is None else partitions.Condition(where):
        values = [dict(each.partition) if isinstance(each, TableFile) else partitions.values(each) for each in found]
        if not (found := [each for each, own in zip(found, values, strict=True) if condition.is_met(own, str(each))]):
            example = ", ".join(f"{name}={value}" for name, value in values[0].items())
            raise UsageError(f"No partition of {patterns[0]} meets --where {where!r}. The first is {example}.")
    marks.refuse_unfinished([each for each in found if isinstance(each, str)], listing.names, condition)
    return found


def table_files(pattern: str) -> list[TableFile]:
    """A table's live files, by partition and then oldest first. There are none if `pattern` names no table."""
    path = files.absolute(pattern)
    kind = marks.ICEBERG if marks.ICEBERG_METADATA.fullmatch(posixpath.basename(path)) else None
    if not (kind or files.info(path).is_file):
        kind = marks.table_kind(path)
    if kind == marks.DELTA:
        require_extra("delta", f"The Delta table at {path}", "deltalake")
        from ctrmill.formats.logs.finding.delta import live_files
    elif kind == marks.ICEBERG:
        require_extra("iceberg", f"The Iceberg table at {path}", "pyiceberg")
        from ctrmill.formats.logs.finding.iceberg import live_files
    else:
        return []
    if not (found := live_files(path)):
        raise DataError(f"The {kind} table at {path} has no rows in its current snapshot. Check what writes it.")
    return sorted(found, key=lambda each: [natural_order(value or "") for _, value in each.partition])
