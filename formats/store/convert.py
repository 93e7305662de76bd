"""Converts a dataset version to another format, as a new version with the same rows."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa

from ctrmill.formats.core import terminal
from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.converting.conversion import Rows, reshard, warn_of_empty
from ctrmill.formats.records import parts
from ctrmill.formats.records.codecs import CODECS, Format
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store import leases
from ctrmill.formats.store.manifest import ID_SCHEME, LAYOUT, Split
from ctrmill.formats.store.versions import ID, ID_DIGITS, MANIFEST, Version, commit, version_ids


def convert_version(
    version: Version, destination: str, format: Format, count: int | None, compression: str | None
) -> Version:
    """Commit a copy of `version` to the store `destination`, with `count` parts a split. An intact one is reused."""
    old, compression = version.manifest, CODECS[format].compression(compression)
    names = [] if files.info(destination).is_file else [entry.base_name for entry in files.children(destination)]
    others = [name for name in names if not (ID.fullmatch(name) or name == "tags" or name.startswith("."))]
    if files.info(destination).is_file or (others and not version_ids(destination)):
        raise UsageError(f"{destination} exists and is not a store. A version converts into a store, or a new folder.")
    files.check_writable(destination)
    request = {"converted_from": old.id, "format": format, "compression": compression, "parts": count}
    new_id = hashlib.sha256(json.dumps([ID_SCHEME, request]).encode()).hexdigest()[:ID_DIGITS]
    folder = files.join(destination, new_id)
    with leases.in_use(version.path, folder):
        if published := files.exists(files.join(folder, MANIFEST)):
            with suppress(DataError):
                found = Version.at(folder)
                if not any(ordered_map(lambda part: part.fault(folder), found.parts, pa.cpu_count())):
                    return commit(destination, found.manifest)
            terminal.log.warning(f"{folder} is damaged, so it is converted again.")
        splits = _convert_splits(version, folder, format, count, compression)
        for file in old.files:
            files.copy(file.check(version.path), files.join(folder, file.path))
        settings = old.settings | {"converted_from": old.id, "format": format} | ({"parts": count} if count else {})
        new = replace(
            old, layout=LAYOUT, id=new_id, format=format, compression=compression, settings=settings, splits=splits
        )
        if published:
            documents.write_json(files.join(folder, MANIFEST), new, checksum=True)
        return commit(destination, new)


def _convert_splits(
    version: Version, folder: str, format: Format, count: int | None, compression: str | None
) -> dict[str, Split]:
    old = version.manifest

    def read(part: Part, threads: int, skip: int) -> Rows:
        return parts.read_part(version.path, part, old.schema, old.format, old.compression, threads, skip)

    def write(split: str, index: int, batches: Rows, threads: int) -> Part:
        name = parts.part_name(split, index, old.schema, format, compression)
        return parts.write_part(folder, name, batches, old.schema, format, compression, threads)

    splits = {}
    for name, split in old.splits.items():
        sources = [(part.rows, partial(read, part)) for part in split.parts]
        written = reshard(sources, count if split.parts else None, partial(write, name), f"Converting {name}")
        splits[name] = replace(split, parts=tuple(written))
        warn_of_empty(format, split.rows, len(written), files.join(folder, name))
    return splits
