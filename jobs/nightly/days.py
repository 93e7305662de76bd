"""Finds the days in a job's logs, puts them in order, and tells whether each is completely written."""

import datetime
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata.digests import digest
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.finding.listing import find_logs, natural_order, top_folder
from ctrmill.formats.logs.finding.search import table_files
from ctrmill.formats.logs.finding.table_file import Found, TableFile
from ctrmill.jobs.nightly.dates import DateOrder, dates_of

Finished = Literal["marker", "next-day", "always"]

MARKER = "_SUCCESS"
_UNFINISHED_ENDINGS = ".tmp", ".part", ".partial", "._COPYING_"
_PACKING = re.compile(r"\.(gz|bz2|xz|zst|zip|lz4)$")


def stamp(paths: Sequence[Found]) -> str:
    """Digest the files' names, sizes and times, to notice a change without reading them."""
    found = ((posixpath.basename(path), files.info(path)) for path in map(str, paths))
    return digest([(name, each.size, each.mtime_ns) for name, each in found])[:16]


@dataclass(frozen=True)
class Day:
    name: str  # its path from the logs' folder, as it was when the day was first seen
    path: str
    files: Sequence[Found]  # none, if its logs have been deleted
    date: datetime.date | None = None  # if all the days' names have one

    def stamp(self) -> str:
        return stamp(self.files)

    @property
    def was_compressed(self) -> bool:
        """Whether it is a file that has been compressed since it got its name."""
        return self.path in self.files and not str(self.files[-1]).endswith(self.name)

    def arrived(self) -> float | None:
        """When its last file was written, in seconds since 1970."""
        written = (files.info(str(path)).mtime_ns for path in self.files[-64:])
        return max((each / 1e9 for each in written if each), default=None)

    def is_finished(self, rule: Finished | None, last: bool) -> bool:
        if isinstance(self.files[0], TableFile):  # which has no markers
            return rule == "always" or not last
        single = self.path in self.files
        writing = not single and files.exists(files.join(self.path, "_temporary"))
        if writing or any(str(path).endswith(_UNFINISHED_ENDINGS) for path in self.files):
            return False
        if rule == "next-day":
            return not last
        if rule == "always" or (single and rule is None):
            return True
        return files.exists(f"{self.path}.{MARKER}" if single else files.join(self.path, MARKER))


def _entries(logs: str) -> Iterator[Day]:
    """Yield a day for each first-level partition of a table, or else for each file or folder in `logs`."""
    if live := table_files(logs):
        if not live[0].partition:
            raise UsageError(f"The table at {logs} has no partitions, so it has no days. Partition it by day.")
        by_day = groupby(live, lambda file: "{}={}".format(*file.partition[0]))
        yield from (Day(name, logs, list(own)) for name, own in by_day)
        return
    top = top_folder([logs])
    depth = max(logs.count("/"), top.count("/") + 1)
    found: dict[str, list[str]] = {}
    for path in find_logs([logs]):
        if not path.endswith(MARKER):
            found.setdefault("/".join(path.split("/")[: depth + 1]), []).append(path)
    yield from (Day(path.removeprefix(f"{top}/"), path, own) for path, own in found.items())


def find_days(logs: str, done: Collection[str] = (), order: DateOrder | None = None) -> list[Day]:
    """List the days, oldest first: by the dates in their names, or else with runs of digits as numbers.

    The days that are `done` are among them even if their logs are gone, and keep their names if those were compressed.
    """
    found = {_PACKING.sub("", name): Day(name, "", ()) for name in done}
    for day in _entries(logs):
        known = found.get(key := _PACKING.sub("", day.name), Day(day.name, "", ()))
        found[key] = Day(known.name, known.path or day.path, [*known.files, *day.files])
    dates = dates_of(list(found), order)
    ordered = sorted(found, key=lambda key: (dates.get(key, datetime.date.min), natural_order(key)))
    return [replace(found[key], date=dates.get(key)) for key in ordered]


def days_between(days: Sequence[Day]) -> int:
    """How many days of logs follow the first of these. Entries with the same date, such as its hours, count once."""
    return len({day.date or day.name for day in days}) - 1
