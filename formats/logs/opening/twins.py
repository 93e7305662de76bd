"""Leaves out a log whose content was given already: the same file twice, a copy of it, or its compressed twin.

Only the start of each file is read, unless two files start alike.
"""

import hashlib
import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import TypeVar

import pyarrow as pa

from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.finding import partitions
from ctrmill.formats.logs.finding.table_file import Found, TableFile
from ctrmill.formats.logs.opening import containers

T = TypeVar("T")

_START_BYTES = 64 << 10
_PART = re.compile(r"part-(?:[mr]-)?(\d+)")


def once(groups: Sequence[Sequence[T]], identify: Callable[[T], tuple[Found | None, Hashable]]) -> list[list[T]]:
    """Keep each log only at its first place in the last group that has it, and warn of the repeats.

    `identify` gives a log's file, or None if it has none, and the values that its rows take from partition folders.
    Files that differ in those are not twins.
    """
    described = [[identify(log) for log in group] for group in groups]
    contents = _contents([file for group in described for file, _ in group if isinstance(file, str)])
    taken: dict[Hashable, list[str]] = defaultdict(list)
    result: list[list[T]] = [[] for _ in groups]
    repeats = []
    for at in reversed(range(len(groups))):
        for log, (file, folders) in zip(groups[at], described[at], strict=True):
            # A table's commit log counts each of its files, whatever they hold.
            content = (file.snapshot.id, file.path) if isinstance(file, TableFile) else file and contents[file]
            same = taken[content, folders] if content else []
            if twin := next((other for other in same if not _are_shards(other, str(file))), None):
                repeats.append(f"{file} is left out: it has the same content as {twin}")
                repeats[-1] = f"{file} is given twice, and is read once" if twin == str(file) else repeats[-1]
            else:
                same.append(str(file))
                result[at].append(log)
    if repeats:
        others = f". So it is with {len(repeats) - 1:,} more." if repeats[1:] else "."
        logging.getLogger("ctrmill").warning(repeats[0] + others)
    return result


def distinct(found: Sequence[Found]) -> list[Found]:
    """`once`, for files that have not been opened. Those in different partitions all count."""
    return once([found], lambda file: (file, tuple(partitions.values(str(file)).items())))[0]


def _are_shards(first: str, second: str) -> bool:
    """Whether they are different parts of one job's output, whose rows all count even if they happen to be equal."""
    one, other = (_PART.match(posixpath.basename(path)) for path in (first, second))
    return bool(one and other and one[1] != other[1] and posixpath.dirname(first) == posixpath.dirname(second))


def _contents(paths: Sequence[str]) -> dict[str, Hashable]:
    """For each file, a value that equals another's only if their unpacked bytes do."""
    found: dict[str, Hashable] = {path: path for path in paths}
    if len(found) < 2:
        return found
    alike = defaultdict(list)
    for path, (start, size) in zip(found, ordered_map(_start, list(found), pa.io_thread_count()), strict=True):
        alike[start].append((path, size))
    suspects = []
    for group in (group for start, group in alike.items() if start and len(group) > 1):
        sizes = [size for _, size in group]
        suspects += [path for path, size in group if None in sizes or sizes.count(size) > 1]
    return found | dict(zip(suspects, ordered_map(_digest, suspects, pa.cpu_count()), strict=True))


def _start(path: str) -> tuple[bytes, int | None]:
    """The digest of the file's first unpacked bytes, or b"" if it has none; and its size, unless it is packed."""
    with suppress(DataError):  # for the reader to meet again, and explain
        packing = containers.identify(path)[0]
        with containers.unpacked(path, packing) as stream:
            start = stream.read(_START_BYTES)
        return start and hashlib.sha256(start).digest(), None if packing else files.info(path).size
    return b"", None


def _digest(path: str) -> bytes:
    with containers.unpacked(path, containers.identify(path)[0]) as stream:
        return hashlib.file_digest(stream, "sha256").digest()
