"""Keeps `versions gc` from removing a version that a running job uses, by leases.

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
from functools import partial

from ctrmill.formats.core.storage import files, locks
from ctrmill.formats.core.terminal import log
from ctrmill.formats.store.versions import ID

HEARTBEAT = 60.0
LIFETIME = 15 * 60.0  # leaves room for a stalled job, and for clocks that differ

FOLDER = ".leases"
_NAME = re.compile(rf"({ID.pattern})\.[0-9a-f]{{32}}\.(use|remove)")


def held(root: str, purpose: str = "use", delete_expired: bool = False) -> set[str]:
    """Return the ids of a store's versions that have a live lease for `purpose`."""
    folder, found = files.join(root, FOLDER), set()
    for entry in files.children(folder):
        if name := _NAME.fullmatch(entry.base_name):
            if time.time() - entry.mtime.timestamp() < LIFETIME:
                found.add((name[1], name[2]))
            elif delete_expired:
                files.delete(files.join(folder, name[0]))
    return {version for version, own in found if own == purpose}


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
