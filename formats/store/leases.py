"""Leases: how a running job and `gc` keep out of each other's way.

A lease is a small file, STORE/.leases/<version id>.<token>.<use|remove>, that its holder writes again every minute.
One that has not been written for `LIFETIME` has expired, so a killed job frees its versions, and no lock is needed.
Each side writes its own lease first and looks for the other's second, so at least one of them sees the other.
"""

import posixpath
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from ctrmill.formats.core.storage import files, locks
from ctrmill.formats.core.terminal import log
from ctrmill.formats.store.versions import ID

HEARTBEAT = 60.0
LIFETIME = 15 * 60.0  # leaves room for a stalled job, and for clocks that differ

FOLDER = ".leases"
_NAME = re.compile(rf"({ID.pattern})\.[0-9a-f]{{32}}\.(use|remove)")


@dataclass(frozen=True)
class Lease:
    path: str
    version: str
    purpose: str
    live: bool


def leases(root: str) -> list[Lease]:
    """All of a store's leases, expired ones too."""
    folder = files.join(root, FOLDER)
    return [
        Lease(files.join(folder, name[0]), name[1], name[2], time.time() - entry.mtime.timestamp() < LIFETIME)
        for entry in files.children(folder)
        if (name := _NAME.fullmatch(entry.base_name))
    ]


def held(root: str, purpose: str = "use") -> set[str]:
    """The ids of a store's versions that have a live lease."""
    return {lease.version for lease in leases(root) if lease.live and lease.purpose == purpose}


@contextmanager
def in_use(*folders: str) -> Iterator[None]:
    """Keep `gc` from these versions (STORE/<id>, built or not yet) while the block runs."""
    with ExitStack() as stack:
        for root, version in {posixpath.split(files.absolute(folder)) for folder in folders}:
            if not ID.fullmatch(version):
                continue  # a copy under another name, which `gc` never touches
            try:
                stack.enter_context(lease(root, version, "use"))
            except OSError as error:
                log.warning(f"`versions gc` cannot see that this job uses {version}, so tag it to keep it: {error}")
                continue
            if version in held(root, "remove"):
                log.info(f"Waiting for `versions gc` to finish with {version}, or for its lease to expire.")
                while version in held(root, "remove"):
                    time.sleep(0.2)
        yield


@contextmanager
def lease(root: str, version: str, purpose: str) -> Iterator[None]:
    """Hold a lease on a version while the block runs. `purpose` is "use" or "remove"."""
    path = files.join(root, FOLDER, f"{version}.{uuid.uuid4().hex}.{purpose}")
    renew = partial(files.write_bytes, path, b'{"layout": 1}\n')
    try:
        renew()
        with locks.heartbeat(renew, HEARTBEAT):
            yield
    finally:
        with suppress(OSError):
            files.delete(path)
