"""Finds the days in a job's logs, and tells whether each is completely written."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata.digests import digest
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.finding.listing import find_logs, top_folder
from ctrmill.formats.logs.finding.search import table_files
from ctrmill.formats.logs.finding.table_file import Found, TableFile

Finished = Literal["marker", "next-day", "always"]

MARKER = "_SUCCESS"
_UNFINISHED_ENDINGS = ".tmp", ".part", ".partial", "._COPYING_"


def stamp(paths: Sequence[Found]) -> str:
    """Digest the files' names, sizes and times, to notice a change without reading them."""
    found = ((posixpath.basename(path), files.info(path)) for path in map(str, paths))
    return digest([(name, each.size, each.mtime_ns) for name, each in found])[:16]


@dataclass(frozen=True)
class Day:
    name: str  # its path from the logs' folder
    path: str
    files: Sequence[Found]

    def stamp(self) -> str:
        return stamp(self.files)

    def is_finished(self, rule: Finished | None, last: bool) -> bool:
        if isinstance(self.files[0], TableFile):  # which has no markers
            return rule == "always" or not last
        single = self.files == [self.path]
        writing = not single and files.exists(files.join(self.path, "_temporary"))
        if writing or any(str(path).endswith(_UNFINISHED_ENDINGS) for path in self.files):
            return False
        if rule == "next-day":
            return not last
        if rule == "always" or (single and rule is None):
            return True
        return files.exists(f"{self.path}.{MARKER}" if single else files.join(self.path, MARKER))


def find_days(logs: str) -> list[Day]:
    """List the days in the natural order of their names, which must be oldest first."""
    if live := table_files(logs):
        if not live[0].partition:
            raise UsageError(f"The table at {logs} has no partitions, so it has no days. Partition it by day.")
        by_day = groupby(live, lambda file: "{}={}".format(*file.partition[0]))
        return [Day(name, logs, list(own)) for name, own in by_day]
    top = top_folder([logs])
    depth = max(logs.count("/"), top.count("/") + 1)
    found: dict[str, list[str]] = {}
    for path in find_logs([logs]):
        if not path.endswith(MARKER):
            found.setdefault("/".join(path.split("/")[: depth + 1]), []).append(path)
    return [Day(path.removeprefix(f"{top}/"), path, own) for path, own in found.items()]
