"""Expands files, folders and globs into a list of files."""

import fnmatch
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from pyarrow import fs

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.finding import marks

MAX_DEPTH = 32

_MAGIC = re.compile(r"[*?\[]")
_PARTITION = re.compile(r"/[^/=]+=[^/]*$")
_MARKERS = ".crc", "_$folder$"
_DOCUMENTS = "readme", "license", "licence", "notice", "changelog", "md5sums", "sha256sums", "makefile", "thumbs"
_NEVER_LOGS = re.compile(r"\.(md|rst|pdf|html|png|jpg|ya?ml|toml|ini|py|ipynb|sh|sql|avsc|pbtxt|md5|sha\d+)")
_DESCRIPTIONS = re.compile("(^|[_-])(schema|meta|metadata|manifest|info|features|stats|config|checksums?|notes?)$")


def find_logs(patterns: Sequence[str]) -> list[str]:
    """List the plain files that patterns match, unfinished ones too. To read logs, use `search.find` instead."""
    listing = Listing()
    found = [path for pattern in patterns for path in listing.files(pattern)]
    marks.refuse_table_files(found, listing.names)
    return found


class Listing:
    """Expands patterns, and keeps the names in each folder that it meets, hidden ones included, for `marks`."""

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = {}

    def files(self, pattern: str, sidecars: bool = False) -> list[str]:
        """List the files of a file, a folder or a glob, with day_2 before day_10. READMEs stay only if `sidecars`."""
        path = files.absolute(pattern)
        matches = sorted(set(self._expand(path)), key=natural_order)
        # A partitioned job leaves its marks in the folder above all partitions.
        for folder in {posixpath.dirname(each) for each in matches}:
            self._remember(folder, own=folder.count("/") > 2)
            while _PARTITION.search(folder):
                self._remember(folder := posixpath.dirname(folder), own=False)
        if not matches:
            marks.refuse_unfinished([], self.names, None)
            cause = "holds no logs" if files.exists(path) else "matches no file"
            raise UsageError(f"{pattern} {cause}. Check the path. Names that start with . or _ are passed over.")
        return matches if sidecars else _without_sidecars(matches)

    def _remember(self, folder: str, own: bool) -> None:
        """Note a folder's names. On Google Cloud Storage, where listing is recursive, one above the logs is probed."""
        if folder not in self.names:
            whole = own or not folder.startswith(("gs://", "gcs://"))
            self.names[folder] = marks.names_in(folder) if whole else marks.probed(folder)

    def _expand(self, path: str) -> Iterator[str]:
        steps = path.split("/")
        first = next((index for index, step in enumerate(steps) if _MAGIC.search(step)), None)
        if first is None or (not files.is_uri(path) and files.exists(path)):
            yield from [path] if _is_file(path, files.info(path)) else self._walk(path)
        else:
            yield from self._glob("/".join(steps[:first]) or "/", steps[first:])

    def _glob(self, folder: str, steps: list[str]) -> Iterator[str]:
        if not steps or steps == ["**"]:
            yield from self._walk(folder)
            return
        if steps[0] == "**":
            yield from self._glob(folder, steps[1:])
        for path, is_file in self._children(folder, steps[0]):
            if not is_file:
                yield from self._glob(path, steps if steps[0] == "**" else steps[1:])
            elif len(steps) == 1:
                yield path

    def _walk(self, folder: str, depth: int = 0) -> Iterator[str]:
        if depth > MAX_DEPTH:
            raise UsageError(f"{folder} is over {MAX_DEPTH} folders deep. Look for a link that loops.")
        for path, is_file in self._children(folder):
            yield from [path] if is_file else self._walk(path, depth + 1)

    def _children(self, folder: str, pattern: str = "*") -> Iterator[tuple[str, bool]]:
        """Yield each entry that matches, or will once its copy ends, and whether it is a file. Skips hidden ones."""
        entries = {entry.base_name: entry for entry in files.children(folder)}
        # Arrow passes over a link that leads nowhere, and a day's rows would go missing with it.
        self.names[folder] = os.listdir(folder) if os.path.isdir(folder) else list(entries)
        for name in self.names[folder]:
            # Spark's own rule: _SUCCESS is a marker, but _day=3 is a partition.
            hidden = name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith(_MARKERS)
            spellings = name, marks.BEING_COPIED.sub("", name)
            if not hidden and any(fnmatch.fnmatchcase(each, pattern) for each in spellings):
                path = files.join(folder, name)
                yield path, _is_file(path, entries.get(name) or files.info(path))


def top_folder(patterns: Sequence[str]) -> str:
    """The deepest folder that holds all that the patterns can match. Only the partitions below it are the logs' own."""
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


def natural_order(path: str) -> tuple[list[str | int], str]:
    """A key that sorts runs of digits as numbers."""
    return [int(run) if index % 2 else run for index, run in enumerate(re.split("([0-9]+)", path))], path


def _is_file(path: str, info: fs.FileInfo) -> bool:
    if info.type == fs.FileType.Unknown:
        raise UsageError(f"{path} is a pipe or a device, and it has to be read more than once. Save it to a file.")
    if info.type == fs.FileType.NotFound and os.path.islink(path):
        raise UsageError(f"{path} is a link to {os.readlink(path)}, which is not there. Mend the link, or delete it.")
    return bool(info.is_file)
