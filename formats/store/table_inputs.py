"""Finds the files of a Delta or Iceberg table whose rows an earlier version has read."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ctrmill.formats.logs.finding.table_file import Partition, TableFile
from ctrmill.formats.store.manifest import Input


def earlier_inputs(found: Sequence[TableFile], inputs: Iterable[Input]) -> tuple[dict[str, Input], dict[str, Input]]:
    """Match `found` to `inputs`, by path. Returns the files that are the same, and those that may be rewrites.

    Compaction, updates and deletes move a file's rows into new files of its partition. So once a file has left the
    table, any new file there may hold them.
    """
    same, rewritten, inputs = {}, {}, list(inputs)
    tables = defaultdict(list)
    for file in found:
        tables[file.snapshot].append(file)
    for table, own in tables.items():
        earlier = {_name(e): e for e in inputs if e.table and (e.table.id == table.id or e.table.path == table.path)}
        gone = {earlier[name].partition: earlier[name] for name in sorted(earlier.keys() - map(_name, own), key=repr)}
        overlapping = {
            partition: next((each for other, each in gone.items() if _may_overlap(partition, other)), None)
            for partition in {file.partition for file in own}
        }
        for file in own:
            if _name(file) in earlier:
                same[file.path] = earlier[_name(file)]
            elif source := overlapping[file.partition]:
                rewritten[file.path] = source
    return same, rewritten


def _name(file: TableFile | Input) -> tuple[str, Partition]:
    """Identify a file within its table, wherever the table is moved."""
    return posixpath.basename(file.path), file.partition


def _may_overlap(first: Partition, second: Partition) -> bool:
    values = dict(second)
    return all(values.get(name, value) == value for name, value in first)
