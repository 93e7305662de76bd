"""The first pass over the logs: it counts their rows, digests their content, and cuts them into pieces for tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from ctrmill.etl.engines.base import STOP, Engine
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.finding.table_file import TableFile
from ctrmill.formats.logs.opening.log import Log
from ctrmill.formats.logs.reading import pieces
from ctrmill.formats.store.manifest import Input
from ctrmill.formats.store.versions import Version

_PIECES = 64  # small logs are cut finely, so that all cores have work
_PIECE_BYTES = 8 << 20, 128 << 20
_LEAST_TASKS = 16  # small logs may be many, or compressed


def piece_bytes(size: int) -> int:
    """The size of a piece, for logs of this many bytes in all. It is the same on every machine, as output must be."""
    return min(max(math.ceil(size / _PIECES), _PIECE_BYTES[0]), _PIECE_BYTES[1])


def partitions(size: int) -> int:
    """How many tasks should share logs of this many bytes in all."""
    return max(_LEAST_TASKS, math.ceil(size / piece_bytes(size)))


@dataclass(frozen=True)
class ScannedLog:
    """A log or a DataFrame, after the first pass."""

    name: str
    rows: int  # kept and rejected
    size: int  # in bytes, as stored
    digest: str
    pieces: Sequence[pieces.Piece]
    modified: int | None = None  # of a file, as it was before the pass
    table_file: TableFile | None = None
    carried: bool = False  # it holds rows that an earlier version held out

    def as_input(self, split: str | None) -> Input:
        """Its entry in a manifest."""
        file, own = self.table_file, Input(self.name, split, self.rows, self.digest, carried=self.carried)
        return replace(own, table=file.snapshot, partition=file.partition) if file else own

    def check_unchanged(self) -> None:
        """Raise a `DataError` if the file has changed since it was digested, as the version's id would then lie."""
        if self.modified is None:
            return
        now = files.info(self.name)
        if (now.size, now.mtime_ns) != (self.size, self.modified):
            raise DataError(f"{self.name} changed while it was being read. Wait until it is whole, and run again.")


Groups = Sequence[Sequence[ScannedLog]]  # in `prepare`: the logs to split, then those of --valid and of --test


def _scan(size: int, request: tuple[pieces.Piece, str | None]) -> pieces.Scan:
    piece, folder = request
    return pieces.unpack(piece.log, folder, size, STOP.get()) if folder else pieces.scan(piece, STOP.get())


def scan_logs(engine: Engine, logs: Sequence[Log]) -> list[ScannedLog]:
    """Count, digest and cut the logs. A large compressed one is unpacked into scratch files, for all tasks to share."""
    engine.will_read([log.path for log in logs])
    total = sum(log.size for log in logs)
    size = piece_bytes(total)
    cuts = [pieces.cut(log, size) for log in logs]
    requests = [
        (piece, engine.scratch() if log.source.is_stream and log.size > size else None)
        for log, cut in zip(logs, cuts, strict=True)
        for piece in cut
    ]
    times = [files.info(log.path).mtime_ns for log in logs]
    scans = iter(engine.map("Scanning", partial(_scan, size), requests, partitions(total)))
    scanned = []
    for log, cut, modified in zip(logs, cuts, times, strict=True):
        settled, rows, digest = pieces.finalize(cut, list(islice(scans, len(cut))))
        scanned.append(ScannedLog(log.path, rows, log.size, digest, settled, modified, log.source.table_file))
    return scanned


def damaged_files(engine: Engine, version: Version) -> list[str]:
    """The files of a version that do not hold what its manifest says."""
    folder, parts = version.path, version.parts
    faults = engine.map("Checking", lambda part: part.fault(folder), parts, partitions(sum(p.bytes for p in parts)))
    return [part.path for part, fault in zip(parts, faults, strict=True) if fault]
