"""Finds the runs that were trained on a store's versions, so that `gc` spares those versions.

A run leaves a note in STORE/.runs/ that says where it is. Runs near the store are found without one, which covers those
that were moved, or made before there were notes.
"""

import os
import posixpath
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.digests import digest
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.storage import files
from ctrmill.formats.store.versions import ID

FOLDER = ".runs"
RECORD = "run.json"
LAYOUT = 1


@dataclass(frozen=True)
class RunNote(Document):
    version: str
    run: str  # its URI or folder: relative to the store's parent, if both are on one file system and it lies below that
    host: str | None  # set if the run is on a disk that the store's other users may not see
    layout: int = LAYOUT


def add_run(version: str, run: str) -> None:
    """Note that the run at `run` needs the version in the folder `version`. A read-only store gets no note."""
    store, name = posixpath.split(version)
    path, below = files.join(store, FOLDER, f"{name}.{digest(run)[:16]}.json"), f"{posixpath.dirname(store)}/"
    with suppress(OSError):
        if ID.fullmatch(name) and not files.exists(path):
            near = not files.is_uri(run) and run.startswith(below) and os.stat(run).st_dev == os.stat(store).st_dev
            host = None if near or files.is_uri(run) else socket.gethostname()
            documents.write_json(path, RunNote(name, run.removeprefix(below) if near else run, host))


def _needed_by(run: str, versions: Collection[str]) -> dict[str, str]:
    """Map those of `versions` that the run's record names to the reason to keep them. A damaged record counts too."""
    path = files.join(run, RECORD)
    record = files.read_bytes(path) if files.info(path).is_file else b""
    return {name: f"needed by the run {run}" for name in versions if f'"id": "{name}"'.encode() in record}


def noted(store: str, forget: bool) -> dict[str, str]:
    """Map each version that a noted run needs to the reason. With `forget`, delete the notes of runs that are gone."""
    folder, reasons = files.join(store, FOLDER), dict[str, str]()
    for name in sorted(each.base_name for each in files.children(folder) if each.extension == "json"):
        note = documents.read_json(RunNote, path := files.join(folder, name), LAYOUT)
        run = note.run if files.is_uri(note.run) or note.host else files.join(posixpath.dirname(store), note.run)
        if found := _needed_by(run, [note.version]):
            reasons |= found
        elif note.host not in (None, socket.gethostname()):
            reasons.setdefault(note.version, f"needed by the run {note.run} on {note.host}, or else delete {path}")
        elif forget:
            files.delete(path)
    return reasons


def _folders(parent: str) -> Iterator[str]:
    with suppress(OSError):  # the folders around a store may be other people's
        names = sorted(each.base_name for each in files.children(parent) if not each.is_file)
        yield from (files.join(parent, name) for name in names if not name.startswith("."))


def nearby(store: str, versions: Collection[str]) -> dict[str, str]:
    """Map each of `versions` to the reason to keep it, if a run within two levels of the store's parent needs it."""
    parent, reasons = posixpath.dirname(store), dict[str, str]()
    if parent.endswith(":"):  # a bucket has nothing beside it
        return {}
    # Listing all around a remote store could take hours, so there only the folders of `run` and `daily` are tried.
    beside = [files.join(parent, name) for name in ("run", "runs")] if files.is_uri(store) else list(_folders(parent))
    for folder in chain(beside, *map(_folders, beside)):
        with suppress(OSError):
            reasons |= _needed_by(folder, versions)
    return reasons
