"""Rows from one set of parts to another, in order, on all cores."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from itertools import accumulate
from threading import Event
from typing import Any, TypeVar

import pyarrow as pa

from ctrmill.formats import files, leases, loose, parts, store, terminal
from ctrmill.formats.batch import Batch
from ctrmill.formats.codecs import CODECS
from ctrmill.formats.codecs.base import CHUNK_BYTES
from ctrmill.formats.errors import DataError, UsageError
from ctrmill.formats.manifest import LAYOUT, Format, Part, Split
from ctrmill.formats.output import Output

MAX_PARTS = 100_000

R = TypeVar("R")
Rows = Iterator[Any]  # of `Batch`es or of Arrow's
Source = tuple[int, Callable[[int, int], Rows]]  # a part's rows, and its reader, given threads and rows to skip


def _cut(batch: Any, start: int, stop: int) -> Any:
    return batch.slice(start, stop) if isinstance(batch, Batch) else batch[start:stop]


class _Cursor:
    """All sources as one run of rows, from row `start` on."""

    def __init__(self, sources: Sequence[Source], start: int, threads: int) -> None:
        def batches(skip: int) -> Rows:
            for rows, read in sources:
                if skip < rows:
                    yield from read(threads, max(skip, 0))
                skip -= rows

        self._batches = batches(start)
        self._held: Any = ()

    def take(self, rows: int, tick: Callable[[int], None]) -> Rows:
        while rows:
            batch = self._held if len(self._held) else next(self._batches, None)
            if batch is None:
                raise DataError("The source lost rows while it was being read. Convert it when nothing is writing it.")
            count = min(rows, len(batch))
            self._held, rows = _cut(batch, count, len(batch)), rows - count
            yield _cut(batch, 0, count)
            tick(count)


def _reshard(sources: Sequence[Source], count: int | None, write: Callable[[int, Rows, int], R], title: str) -> list[R]:
    """Write `count` even parts, or one for each source. Each lane takes a run of parts, and a share of the cores."""
    sizes = [rows for rows, _ in sources]
    total = sum(sizes)
    if count:
        sizes = [total // count + (index < total % count) for index in range(count)]
    starts, lanes, stop = [0, *accumulate(sizes)], max(1, min(pa.cpu_count(), len(sizes))), Event()
    threads = pa.cpu_count() // lanes

    def tick(rows: int) -> None:
        if stop.is_set():
            raise CancelledError
        advance(rows)

    def run(lane: int) -> list[R]:
        own = range(len(sizes) * lane // lanes, len(sizes) * (lane + 1) // lanes)
        cursor = _Cursor(sources, starts[own.start], threads)
        return [write(index, cursor.take(sizes[index], tick), threads) for index in own]

    with terminal.progress(title, total) as advance, ThreadPoolExecutor(lanes) as pool:
        futures = [pool.submit(run, lane) for lane in range(lanes)]
        try:
            for future in as_completed(futures):
                future.result()
        finally:
            stop.set()
    return [written for future in futures for written in future.result()]


def _warn_of_empty(format: str, rows: int, count: int, path: str) -> None:
    if format == "ofrecord" and 0 < rows < count:
        terminal.log.warning(
            f"{path} has {rows} rows in {count} parts. OneFlow cannot read empty parts: ask for fewer."
        )


def convert_loose(
    source: str,
    destination: str,
    format: Format,
    count: int | None,
    compression: str | None,
    schema: pa.Schema | None,
    lossy: bool,
    overwrite: bool,
) -> tuple[int, list[str]]:
    """Returns the number of rows, and the new parts."""
    # Before the long look at the source.
    Output(destination, pa.schema([]), format, compression, lossy).check(overwrite)
    files.warn_of_leftovers(destination)
    found = loose.open_files([source], schema)
    with terminal.progress("Surveying", None):
        schema, rows = loose.survey(found, schema)
    output = Output(destination, schema, format, compression, lossy)
    sources = [(size, partial(file.read, schema, lossy)) for file, size in zip(found, rows, strict=True)]
    with output.staged(overwrite):
        staged = _reshard(sources, count, lambda _, batches, threads: output.write(batches, threads), "Converting")
        paths = output.publish(staged, overwrite)
    _warn_of_empty(format, sum(rows), len(paths), destination)
    return sum(rows), paths


def _copy(source: str, destination: str, file: Part) -> None:
    path, digest = files.join(source, file.path), hashlib.sha256()
    with files.open_input(path) as old, files.atomic_output(files.join(destination, file.path)) as new:
        while content := old.read(CHUNK_BYTES):
            digest.update(content)
            new.write(content)
        if digest.hexdigest() != file.digest:
            raise DataError(f"{path} is damaged: its digest is not the one in the manifest. Restore it from a copy.")


def convert_version(
    version: store.Version, destination: str, format: Format, count: int | None, compression: str | None
) -> store.Version:
    """A new version in the store `destination`, with the same rows, vocabulary, encoding and lineage."""
    old, compression = version.manifest, CODECS[format].compression(compression)
    names = [] if files.info(destination).is_file else [entry.base_name for entry in files.children(destination)]
    others = [name for name in names if not (store.ID.fullmatch(name) or name == "tags" or name.startswith("."))]
    if files.info(destination).is_file or (others and not store.version_ids(destination)):
        raise UsageError(f"{destination} exists and is not a store. A version converts into a store, or a new folder.")
    files.check_writable(destination)
    request = {"converted_from": old.id, "format": format, "compression": compression, "parts": count}
    new_id = hashlib.sha256(json.dumps([LAYOUT, request]).encode()).hexdigest()[: store.ID_DIGITS]
    folder = files.join(destination, new_id)
    with leases.in_use(version.path, folder):
        if new_id in store.version_ids(destination):
            return store.commit(destination, store.Version.at(folder).manifest)
        splits = _convert_splits(version, folder, format, count, compression)
        for file in old.files:
            _copy(version.path, folder, file)
        settings = old.settings | {"converted_from": old.id, "format": format} | ({"parts": count} if count else {})
        new = replace(old, id=new_id, format=format, compression=compression, settings=settings, splits=splits)
        return store.commit(destination, new)


def _convert_splits(
    version: store.Version, folder: str, format: Format, count: int | None, compression: str | None
) -> dict[str, Split]:
    old = version.manifest

    def read(part: Part, threads: int, skip: int) -> Rows:
        for batch in parts.read_part(version.path, part, old.schema, old.format, old.compression, threads):
            if skip < len(batch):
                yield batch.slice(max(skip, 0), len(batch))
            skip -= len(batch)

    def write(split: str, index: int, batches: Rows, threads: int) -> Part:
        name = parts.part_name(split, index, old.schema, format, compression)
        return parts.write_part(folder, name, batches, old.schema, format, compression, threads)

    splits = {}
    for name, split in old.splits.items():
        sources = [(part.rows, partial(read, part)) for part in split.parts]
        written = _reshard(sources, count if split.parts else None, partial(write, name), f"Converting {name}")
        splits[name] = replace(split, parts=tuple(written))
        _warn_of_empty(format, split.rows, len(written), files.join(folder, name))
    return splits
