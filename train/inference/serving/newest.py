"""Follows a folder of numbered exports."""

import time
from contextlib import suppress
from typing import Generic, TypeVar

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, StoredError, UsageError, explain
from ctrmill.formats.core.storage import files
from ctrmill.train.inference.export.origin import Exports
from ctrmill.train.inference.serving.model import ExportInWorker, Worker

RETRY_SECONDS = 600  # as the fault may have been the network's, or a lack of memory


S = TypeVar("S", bound=ExportInWorker)


class NewestExport(Generic[S]):
    """Keeps the highest export that loads as `current`. A request that has taken one can finish after a swap."""

    def __init__(self, path: str, kind: type[S]) -> None:
        self._kind = kind
        self._loaded: object = None  # the `_stamp` of `current`
        self.exports, self.names = Exports(path), frozenset[str]()  # the inputs of all that have been served
        self.damaged: dict[int, tuple[object, float]] = {}  # each one's `_stamp`, and when to try it again anyway
        if files.info(path).is_file or not self.exports.numbers():
            raise UsageError(
                f"{path} holds no exports. Give the folder above the numbered ones, as `export --out` got."
            )
        if not self._load(None):
            raise StoredError(f"No export in {path} can be loaded. Export a run to it.", path)

    def _stamp(self, number: int) -> object:
        with suppress(OSError):
            return [(each.path, each.size, each.mtime_ns) for each in files.children(self.exports.at(number), True)]
        return None

    def _load(self, served: int | None) -> bool:
        # On an object store a folder with no graph is still being copied. On a disk it is damaged.
        worker, numbers = None, self.exports.numbers() if files.is_uri(self.exports.path) else self.exports.taken()
        self.damaged = {number: stamp for number, stamp in self.damaged.items() if number in numbers}
        for number in reversed(numbers):
            if served is not None and served in numbers and number < served:
                break
            stamp, (tried, again) = self._stamp(number), self.damaged.get(number, (None, 0))
            if number == served and stamp in (None, self._loaded):
                self.damaged = {own: found for own, found in self.damaged.items() if own != number}
                break
            if stamp == tried and time.monotonic() < again:
                continue
            try:
                worker = worker if worker and worker.is_alive else Worker(self._kind.MODULE)
                loaded = self._kind(self.exports, number, worker)
            except (DataError, OSError) as error:
                terminal.log.warning(
                    f"{self.exports.at(number)} cannot be loaded, and is passed over. {explain(error)}"
                )
                self.damaged = self.damaged | {number: (stamp, time.monotonic() + RETRY_SECONDS)}
                continue
            self.damaged = {own: stamp for own, stamp in self.damaged.items() if own > number}
            self.names, self.current, self._loaded = self.names.union(loaded.inputs), loaded, stamp
            return True
        return False

    def refresh(self) -> None:
        """Load a newer or rewritten export beside the current one, and swap it in. A dead worker is replaced too."""
        if self._load(self.current.number if self.current.worker.is_alive else None):
            terminal.log.info(f"Serving export {self.current.number} of {self.exports.path}.")
