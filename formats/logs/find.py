"""From files, folders and globs to a list of files."""

import fnmatch
import logging
import posixpath
import re
from collections.abc import Iterator, Sequence

from pyarrow import fs

from ctrmill.formats import files
from ctrmill.formats.errors import UsageError

MAX_DEPTH = 32

_MAGIC = re.compile(r"[*?\[]")
_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)+$")
_TABLES = {"_delta_log": "Delta", ".hoodie": "Hudi"}


def find_logs(patterns: Sequence[str]) -> list[str]:
    """The files, in the order given. Within a folder or a glob, day_2 comes before day_10."""
    found: list[str] = []
    for pattern in patterns:
        path = files.absolute(pattern)
        matches = sorted(set(_expand(path)), key=_natural)
        if not matches:
            cause = "holds no logs" if files.exists(path) else "matches no file"
            raise UsageError(f"{pattern} {cause}. Check the path. Names that start with . or _ are passed over.")
        if matches != [path]:
            _check_folders(matches)
        found += matches
    if not found:
        raise UsageError("No logs were given. Name a file, a folder or a glob.")
    return found


def _check_folders(found: Sequence[str]) -> None:
    """The files of some folders are not their rows, and reading them all would give wrong ones."""
    for top in sorted({_PARTITIONS.sub("", posixpath.dirname(path)) for path in found}):
        for mark, kind in _TABLES.items():
            if files.exists(files.join(top, mark)):
                raise UsageError(
                    f"{top} is a {kind} table, whose folder also holds deleted and replaced rows. "
                    "Read it with Spark, and use the DataFrame."
                )
        if files.exists(files.join(top, "_temporary")):
            warning = f"{top} holds _temporary: a Spark job is writing there or has died, so rows may be missing."
            logging.getLogger("ctrmill").warning(warning)


def _natural(path: str) -> tuple[list[str | int], str]:
    return [int(run) if index % 2 else run for index, run in enumerate(re.split("([0-9]+)", path))], path


def _children(folder: str) -> Iterator[tuple[str, fs.FileInfo]]:
    base, mark, query = folder.partition("?") if files.is_uri(folder) else (folder, "", "")
    for entry in files.children(folder):
        name = entry.base_name
        # Spark's own rule: _SUCCESS is a marker, but _day=3 is a partition.
        if not (name.startswith(".") or name.endswith(".crc") or (name.startswith("_") and "=" not in name)):
            yield files.join(base, name) + mark + query, entry


def _walk(folder: str, depth: int = 0) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise UsageError(f"{folder} is over {MAX_DEPTH} folders deep. Look for a link that loops.")
    for path, entry in _children(folder):
        yield from [path] if entry.is_file else _walk(path, depth + 1)


def _expand(path: str) -> Iterator[str]:
    base, mark, query = path.partition("?") if re.search(r"://.*\?\w+=", path) else (path, "", "")
    steps = base.split("/")
    first = next((index for index, step in enumerate(steps) if _MAGIC.search(step)), None)
    if first is None or (not files.is_uri(path) and files.exists(path)):
        yield from [path] if files.info(path).is_file else _walk(path)
    else:
        yield from _glob(("/".join(steps[:first]) or "/") + mark + query, steps[first:])


def _glob(folder: str, steps: list[str]) -> Iterator[str]:
    if not steps or steps == ["**"]:
        yield from _walk(folder)
        return
    if steps[0] == "**":
        yield from _glob(folder, steps[1:])
    for path, entry in _children(folder):
        if not fnmatch.fnmatchcase(entry.base_name, steps[0]):
            continue
        if entry.type == fs.FileType.Directory:
            yield from _glob(path, steps if steps[0] == "**" else steps[1:])
        elif len(steps) == 1:
            yield path
