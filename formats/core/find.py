"""From files, folders and globs to a list of files."""

import fnmatch
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from pyarrow import fs

from ctrmill.formats.core import files, partitions
from ctrmill.formats.core.errors import UsageError

MAX_DEPTH = 32
UNFINISHED = "_UNFINISHED"  # marks a remote folder whose parts are being put in place

_MAGIC = re.compile(r"[*?\[]")
_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)+$")
_TABLES = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_DOCUMENTS = "readme", "license", "licence", "notice", "changelog", "md5sums", "sha256sums", "makefile", "thumbs"
_NEVER_LOGS = re.compile(r"\.(md|rst|pdf|html|png|jpg|ya?ml|toml|ini|py|ipynb|sh|sql|avsc|pbtxt|md5|sha\d+)")
_DESCRIPTIONS = re.compile("(^|[_-])(schema|meta|metadata|manifest|info|features|stats|config|checksums?|notes?)$")


def find_logs(patterns: Sequence[str], where: str | None = None, *, sidecars: bool = False) -> list[str]:
    """The files, in the order given. Within a folder or a glob, day_2 comes before day_10.

    `where` is a condition on partition folders. A README and the like are passed over, unless `sidecars` are wanted.
    """
    found: list[str] = []
    for pattern in patterns:
        path = files.absolute(pattern)
        matches = sorted(set(_expand(path)), key=_natural_order)
        if not matches:
            cause = "holds no logs" if files.exists(path) else "matches no file"
            raise UsageError(f"{pattern} {cause}. Check the path. Names that start with . or _ are passed over.")
        if matches != [path]:
            _check_folders(matches)
        found += matches if sidecars else _without_sidecars(matches)
    if not found:
        raise UsageError("No logs were given. Name a file, a folder or a glob.")
    if where is not None and not (chosen := partitions.select(found, where)):
        example = ", ".join(f"{name}={value}" for name, value in partitions.values(found[0]).items())
        raise UsageError(f"No partition of {patterns[0]} meets --where {where!r}. The first is {example}.")
    return found if where is None else chosen


def top_folder(patterns: Sequence[str]) -> str:
    """The deepest place that holds all that the patterns can match. The partitions below it are the table's own."""
    fixed = [
        list(takewhile(lambda step: not _MAGIC.search(step), files.absolute(each).split("/"))) for each in patterns
    ]
    return "/".join(steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, zip(*fixed, strict=False)))


def extension(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def _without_sidecars(paths: list[str]) -> list[str]:
    """Drop READMEs, schemas and the like, by name. A schema.csv among CSV files may be a log, so it stays."""
    stems = {path: posixpath.basename(path).lower().partition(".")[0] for path in paths}
    sure = {path for path in paths if stems[path] in _DOCUMENTS or _NEVER_LOGS.fullmatch(extension(path))}
    likely = {path for path in paths if _DESCRIPTIONS.search(stems[path])}
    extensions = {extension(path) for path in paths if path not in sure and path not in likely}
    passed = sure | {path for path in likely if extension(path) not in extensions}
    if not (extensions and passed):
        return paths
    names = sorted({posixpath.basename(path) for path in passed})
    logging.getLogger("ctrmill").warning(f"Passed over, as they are not logs: {', '.join(names[:8])}.")
    return [path for path in paths if path not in passed]


def _check_folders(found: Sequence[str]) -> None:
    """Refuse folders whose files are not just their rows: Delta and Hudi tables, and unfinished output."""
    for top in sorted({_PARTITIONS.sub("", posixpath.dirname(path)) for path in found}):
        for mark, kind in _TABLES.items():
            if files.exists(files.join(top, mark)):
                raise UsageError(
                    f"{top} is a {kind} table, whose folder also holds deleted and replaced rows. "
                    "Read it with Spark, and use the DataFrame."
                )
        if files.is_uri(top) and files.exists(files.join(top, UNFINISHED)):
            fix = "Wait, or run that job again with --overwrite"
            raise UsageError(f"{top} holds {UNFINISHED}: a job is writing it, or died. {fix}.")
        if files.exists(files.join(top, "_temporary")):
            warning = f"{top} holds _temporary: a Spark job is writing there or has died, so rows may be missing."
            logging.getLogger("ctrmill").warning(warning)


def _natural_order(path: str) -> tuple[list[str | int], str]:
    return [int(run) if index % 2 else run for index, run in enumerate(re.split("([0-9]+)", path))], path


def _children(folder: str, pattern: str = "*") -> Iterator[tuple[str, bool]]:
    """The paths in a folder whose names match, and whether each is a file."""
    entries = {entry.base_name: entry for entry in files.children(folder)}
    # Arrow passes over a link that leads nowhere, and a day's rows would go missing with it.
    for name in os.listdir(folder) if os.path.isdir(folder) else entries:
        # Spark's own rule: _SUCCESS is a marker, but _day=3 is a partition.
        hidden = name.startswith(".") or name.endswith(".crc") or (name.startswith("_") and "=" not in name)
        if not hidden and fnmatch.fnmatchcase(name, pattern):
            path = files.join(folder, name)
            yield path, _is_file(path, entries.get(name) or files.info(path))


def _is_file(path: str, info: fs.FileInfo) -> bool:
    if info.type == fs.FileType.Unknown:
        raise UsageError(f"{path} is a pipe or a device, and it has to be read more than once. Save it to a file.")
    if info.type == fs.FileType.NotFound and os.path.islink(path):
        raise UsageError(f"{path} is a link to {os.readlink(path)}, which is not there. Mend the link, or delete it.")
    return bool(info.is_file)


def _walk(folder: str, depth: int = 0) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise UsageError(f"{folder} is over {MAX_DEPTH} folders deep. Look for a link that loops.")
    for path, is_file in _children(folder):
        yield from [path] if is_file else _walk(path, depth + 1)


def _expand(path: str) -> Iterator[str]:
    steps = path.split("/")
    first = next((index for index, step in enumerate(steps) if _MAGIC.search(step)), None)
    if first is None or (not files.is_uri(path) and files.exists(path)):
        yield from [path] if _is_file(path, files.info(path)) else _walk(path)
    else:
        yield from _glob("/".join(steps[:first]) or "/", steps[first:])


def _glob(folder: str, steps: list[str]) -> Iterator[str]:
    if not steps or steps == ["**"]:
        yield from _walk(folder)
        return
    if steps[0] == "**":
        yield from _glob(folder, steps[1:])
    for path, is_file in _children(folder, steps[0]):
        if not is_file:
            yield from _glob(path, steps if steps[0] == "**" else steps[1:])
        elif len(steps) == 1:
            yield path
