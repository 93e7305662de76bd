"""Publishes an output folder atomically, on a disk or in a remote store such as S3: readers see all of it or none.

Files are first written to a hidden folder beside it, the stage. On a disk, one rename then publishes them. In a remote
store, or when adding to a folder, they move in one by one, and ctrmill's readers refuse the folder while it holds the
marker `_UNFINISHED`. Most callers need only `new_folder`.
"""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Literal

import pyarrow as pa

from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files, locks
from ctrmill.formats.core.storage.folders import ROOM, WorkingCopy

UNFINISHED = "_UNFINISHED"

Existing = Literal["refuse", "replace", "keep"]  # what becomes of the files that the folder holds already


class Publisher:
    """Publishes one folder. Write files under `stage`, from any process; `publish` them; and always `clear` after."""

    def __init__(self, folder: files.Location) -> None:
        folder = files.absolute(folder)
        self.folder = folder if files.is_uri(folder) else os.path.realpath(folder)
        is_bucket = files.is_uri(folder) and folder.count("/") == 2  # it has nothing beside it
        self.stage = files.hidden_sibling(files.join(folder, "stage") if is_bucket else self.folder)
        self._half_replaced = False

    def publish(self, staged: Mapping[str, str], existing: Existing = "refuse", last: str | None = None) -> None:
        """Move files from the stage into the folder. `staged` maps each name in the folder to its path in the stage.

        Where files move one by one, `last` comes after all others, as a commit marker such as `_SUCCESS` must.
        Raises `UsageError` if `existing` is "refuse" and the folder has files, or is "keep" and a name is taken.
        """
        remote = files.is_uri(self.folder)
        taken = f"{self.folder} is not empty, or another job is writing it. Choose another place."
        with files.writing(self.folder), locks.lock(self.folder, taken) if remote else nullcontext():
            held = [name for name in WorkingCopy(self.folder).names() if files.join(self.folder, name) != self.stage]
            if files.info(self.folder).is_file or (held and existing == "refuse"):
                raise UsageError(taken)
            if existing == "keep" and any(name in staged and not name.startswith("_") for name in held):
                raise UsageError(f"Another job has just added files to {self.folder}. Run this one again.")
            if remote or existing == "keep":
                self._move_each(staged, held, existing, last)
            else:
                self._rename(staged, bool(held))

    def clear(self) -> None:
        """Delete the stage. After a replacement that failed halfway, warn and keep it: it has the other new files."""
        if self._half_replaced:
            message = f"{self.folder} was only partly replaced. The other new files are in {self.stage}."
            logging.getLogger("ctrmill").warning(message)  # and not `terminal`'s, as executors lack rich
        else:
            files.remove_folder(self.stage)

    def _rename(self, staged: Mapping[str, str], replace: bool) -> None:
        new, old = files.join(self.stage, "new"), files.join(self.stage, "old")
        os.mkdir(new)
        for name, path in staged.items():
            files.move(path, files.join(new, name))
        if replace:
            os.rename(self.folder, old)
        try:
            os.rename(new, self.folder)
        except BaseException:
            if replace:
                os.rename(old, self.folder)
            raise

    def _move_each(self, staged: Mapping[str, str], held: list[str], existing: Existing, last: str | None) -> None:
        def move(name: str) -> None:
            files.move(staged[name], files.join(self.folder, name))

        folder, ending = WorkingCopy(self.folder), [last] if last else []
        try:
            files.write_bytes(files.join(self.folder, UNFINISHED), b"")
            folder.remove(*ending)
            list(ordered_map(move, staged.keys() - ending, pa.io_thread_count()))
            stale = set(held) - {name.partition("/")[0] for name in staged} if existing == "replace" else ()
            folder.remove(*stale, UNFINISHED)
            for name in ending:
                move(name)
        except BaseException:
            self._half_replaced = bool(held) and existing == "replace"
            if not held:
                with suppress(OSError):  # the marker goes last, so it stays if any file does
                    folder.remove(*ending, *set(folder.names()) - {UNFINISHED}, UNFINISHED)
            raise


@contextmanager
def new_folder(location: files.Location, last: str | None = None, existing: Existing = "refuse") -> Iterator[str]:
    """Yield a local folder to fill, and `Publisher.publish` it as `location` if the block ends with no error."""
    publisher = Publisher(location)
    stage = WorkingCopy(files.join(publisher.stage, "files"))
    try:
        with files.writing(str(stage.path), ROOM) if stage.is_remote else files.writing(publisher.folder):
            stage.path.mkdir(parents=True, exist_ok=True)
            yield str(stage.path)
        stage.publish("")
        names = stage.local_files("") if stage.is_remote else os.listdir(stage.path)
        publisher.publish({name: files.join(stage.location, name) for name in names}, existing, last)
    finally:
        shutil.rmtree(stage.path, ignore_errors=True)
        with suppress(OSError):  # it would hide the error that ended the block
            publisher.clear()
