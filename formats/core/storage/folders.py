"""Mirrors a folder that may be remote, such as a run, on the local disk, so that ordinary file calls work on it."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files, locks

TRANSFERS = 4  # files at once
ROOM = "A remote folder's files are copied under TMPDIR: make room there, or point TMPDIR at a larger disk"


class WorkingCopy:
    """The folder `location`, and a local folder `path` that stands for it.

    For a remote folder, `path` starts empty under TMPDIR, and is deleted with this object. A name is a file or a folder
    inside, such as "checkpoints/step-7", or "" for all of it.
    """

    def __init__(self, location: files.Location) -> None:
        self.location = files.absolute(location)
        self.is_remote = files.is_uri(self.location)
        self.path = Path(tempfile.mkdtemp(prefix="ctrmill-") if self.is_remote else self.location)
        self._synced: dict[str, tuple[int, ...]] = {}  # each file's `_stamp` when it was last fetched or published
        self._check_lock: Callable[[], None] = lambda: None
        if self.is_remote:
            weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def __str__(self) -> str:
        return self.location

    def exists(self, name: str = "") -> bool:
        """Whether `name` exists at `location`. What is only in `path` does not count until it is published."""
        return files.exists(self._at(name))

    def names(self, inside: str = "") -> list[str]:
        """List the entries of the folder `inside` at `location`, without the files of locks."""
        return [each.base_name for each in files.children(self._at(inside)) if not locks.is_lock(each.base_name)]

    def fetch(self, name: str = "") -> Path:
        """Download the files of `name` that `path` lacks, and return its local path, which is absent if it is."""
        if self.is_remote:
            lacking = (each for each in self._remote_files(name) if not (self.path / each).exists())
            with files.writing(str(self.path), ROOM):
                list(ordered_map(self._download, lacking, TRANSFERS))
        return self.path / name

    def publish(self, *names: str, last: str | None = None) -> None:
        """Upload the new and changed files of `names`. Each appears whole, and the file `last` after all others."""
        if not self.is_remote:
            return
        others = {each for name in names for each in self.local_files(name)} - {last}
        for group in (others, self.local_files(last) if last else ()):
            if changed := sorted(each for each in group if self._stamp(each) != self._synced.get(each)):
                self._check_lock()
                list(ordered_map(self._upload, changed, TRANSFERS))

    def remove(self, *names: str) -> None:
        """Delete them in order, from `location` and from `path`, if they are there. A link is not followed."""
        for name in names:
            self._check_lock()
            if self.is_remote:
                (files.delete if files.info(self._at(name)).is_file else files.remove_folder)(self._at(name))
            with files.explaining(str(local := self.path / name), "deleted"):
                shutil.rmtree(local) if local.is_dir() and not local.is_symlink() else local.unlink(missing_ok=True)

    @contextmanager
    def lock(self, busy: str) -> Iterator[None]:
        """Lock the folder for writing, or raise a `UsageError` that says `busy`. Fetch files only after this."""
        with locks.lock(self.location, busy) as check:
            self._check_lock = check
            try:
                yield
            finally:
                self._check_lock = lambda: None

    def _at(self, name: str) -> str:
        return files.join(self.location, name) if name else self.location

    def _stamp(self, name: str) -> tuple[int, ...]:
        found = os.stat(self.path / name)
        return found.st_ino, found.st_size, found.st_mtime_ns

    def local_files(self, name: str) -> list[str]:
        """List the finished files of `name` that `path` holds, at any depth."""
        found = (each for each in (self.path / name, *(self.path / name).rglob("*")) if each.is_file())
        return sorted(each.relative_to(self.path).as_posix() for each in found if not files.is_temporary(each.name))

    def _remote_files(self, name: str) -> Iterator[str]:
        if files.info(self._at(name)).is_file:
            yield name
            return
        top = files.locate(self._at(name))[1].strip("/")
        for entry in files.children(self._at(name), recursive=True):
            inner = entry.path.strip("/").removeprefix(top).lstrip("/")
            if ".." in inner.split("/"):  # an object's name is any text
                raise DataError(f"{self._at(name)} holds '{inner}', which would be outside it on a disk. Delete that.")
            if entry.is_file and not (files.is_temporary(entry.base_name) or locks.is_lock(entry.base_name)):
                yield files.join(name, inner)

    def _download(self, name: str) -> None:
        files.copy(self._at(name), str(self.path / name))
        self._synced[name] = self._stamp(name)

    def _upload(self, name: str) -> None:
        stamp = self._stamp(name)
        files.copy(str(self.path / name), self._at(name))
        self._synced[name] = stamp
