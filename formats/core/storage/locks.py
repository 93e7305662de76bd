"""Locks a folder, so that one job at a time writes it.

A local folder has the system's lock, which ends with the process. A remote one has a small file that its holder keeps
writing. Each job writes its own before it looks for another's, so of two that start together, one sees the other.
"""

import fcntl
import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from pyarrow import fs

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files

HEARTBEAT = 10.0
LIFETIME = 60.0  # how long a job watches a remote lock for a sign of life, before it takes it for a killed job's

_LOCAL = ".lock"
_NAME = re.compile(r"\.lock(\.[0-9a-f]{32})?")


def is_lock(name: str) -> bool:
    """Whether a file of this name is a lock."""
    return bool(_NAME.fullmatch(name))


@contextmanager
def heartbeat(renew: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `renew` every so many seconds while the block runs, on another thread."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(seconds):
            with suppress(OSError):  # the next beat tries again
                renew()

    heart = threading.Thread(target=beat, name="ctrmill-heartbeat", daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()


def lock(folder: str, busy: str) -> AbstractContextManager[Callable[[], None]]:
    """Lock the folder, or raise a `UsageError` that says `busy`. The block gets a check that it still holds."""
    return _remote_lock(folder, busy) if files.is_uri(folder) else _local_lock(folder, busy)


@contextmanager
def _local_lock(folder: str, busy: str) -> Iterator[Callable[[], None]]:
    Path(folder).mkdir(parents=True, exist_ok=True)
    with open(Path(folder, _LOCAL), "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(busy) from None
        yield lambda: None


def _remote_locks(folder: str) -> dict[str, int]:
    """Each lock file, with when it was last written. That is by the store's clock, and never compared with ours."""
    found: list[fs.FileInfo] = [entry for entry in files.children(folder) if is_lock(entry.base_name)]
    return {files.join(folder, entry.base_name): entry.mtime_ns for entry in found if entry.base_name != _LOCAL}


def _clear_dead_locks(folder: str, busy: str) -> None:
    """Delete the locks that nobody renews within `LIFETIME`. Raises a `UsageError` if one is renewed."""
    if not (first := _remote_locks(folder)):
        return
    logging.getLogger("ctrmill").info(f"{folder} is locked. Waiting up to {LIFETIME:.0f} s for a sign of its job.")
    deadline = time.monotonic() + LIFETIME
    while (found := _remote_locks(folder)) and time.monotonic() < deadline:
        if found.items() - first.items():
            raise UsageError(busy)
        time.sleep(HEARTBEAT / 5)
    for path, _ in found.items() & first.items():
        files.delete(path)


@contextmanager
def _remote_lock(folder: str, busy: str) -> Iterator[Callable[[], None]]:
    own = files.join(folder, f"{_LOCAL}.{uuid.uuid4().hex}")
    renewing = threading.Lock()  # on HDFS, a file is gone for an instant while it is replaced

    def renew() -> None:
        with renewing:
            if files.exists(own):  # or another job has taken over
                files.write_bytes(own, b"")

    def check() -> None:
        with renewing:
            if not files.exists(own):
                raise UsageError(f"This job has lost its lock on {folder}, and writes no more there. {busy}")

    _clear_dead_locks(folder, busy)
    try:
        files.write_bytes(own, b"")
        if list(_remote_locks(folder)) != [own]:
            raise UsageError(busy)
        with heartbeat(renew, HEARTBEAT):
            yield check
    finally:
        with suppress(OSError):
            files.delete(own)
