"""The first pass over the logs: it counts their rows, digests their content, and cuts them into pieces for tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from ctrmill.etl.engines.base import STOP, Engine
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.finding.table_file import TableFile
from ctrmill.formats.logs.opening.log import Log
from ctrmill.formats.logs.reading import pieces
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store.versions import Version

_PIECES = 64  # small logs are cut finely, so that all cores have work
_PIECE_BYTES = 8 << 20, 128 << 20
_LEAST_TASKS = 16  # small logs may be many, or compressed


def piece_bytes(size: int) -> int:
    """How to cut logs of this many bytes in all. It does not depend on the machine, so neither does any file."""
    return min(max(math.ceil(size / _PIECES), _PIECE_BYTES[0]), _PIECE_BYTES[1])


def partitions(size: int) -> int:
    """How many tasks should share them, if they have as many pieces."""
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

    def check_unchanged(self) -> None:
        """The version's id promises the content that was digested."""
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
    """A compressed log that is larger than a piece is unpacked into scratch files, which all tasks then share."""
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

    def is_whole(part: Part) -> bool:
        return files.exists(files.join(folder, part.path)) and Part.of(folder, part.path, part.rows) == part

    verdicts = engine.map("Checking", is_whole, parts, partitions(sum(part.bytes for part in parts)))
    return [part.path for part, whole in zip(parts, verdicts, strict=True) if not whole]
