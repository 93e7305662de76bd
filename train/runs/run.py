"""A run's folder. Reading it needs no TensorFlow.

run.json          settings, shape, data, and the last and best checkpoints. Replacing it commits a checkpoint
checkpoints/      a folder for each of those
encoding/         the manifest and vocabulary of the data, so that the run outlives its store
metrics.jsonl     the journal, which tensorboard/ repeats
report.html       drawn from the findings in report/
"""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrmill.formats.core import documents, files
from ctrmill.formats.core.documents import Document
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.store.manifest import Input
from ctrmill.formats.store.versions import MANIFEST, VOCABULARY, Version, open_version
from ctrmill.train.data.shape import Shape
from ctrmill.train.engine.state import State

LAYOUT = 1
RECORD = "run.json"
_LOCK = ".lock"
_OWN = "checkpoints", "encoding", "metrics.jsonl", "tensorboard", "report", "report.html"  # the rest is the user's


@dataclass(frozen=True)
class Data(Document):
    id: str
    path: str  # where the version was last seen


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Document):
    state: State
    shards: int
    now: tuple[float, float]  # `Network.now`
    arrays: tuple[str, ...]

    def __post_init__(self) -> None:
        if self.shards < 1:
            raise ValueError(f"shards must be 1 or more, not {self.shards}")


@dataclass(frozen=True, kw_only=True)
class Record(Document):
    layout: int = LAYOUT
    settings: dict[str, Any]
    shape: Shape
    data: tuple[Data, ...]  # the newest version last
    warm_start: str | None = None
    seen: tuple[Input, ...] = ()  # the logs behind its data, and behind the runs that it started from
    last: Checkpoint | None = None
    best: Checkpoint | None = None  # `scheduled`, or else the last, if a run cut by --max-steps ended on a better one
    scheduled: Checkpoint | None = None  # the best of the scheduled validations

    def __post_init__(self) -> None:
        if not self.data:
            raise ValueError("it names no data")


def run_folder(location: files.Location) -> Path:
    if files.is_uri(path := files.absolute(location)):
        raise UsageError(f"{path}: a run lives on a local or mounted file system. Give a folder, and copy it later.")
    return Path(path)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Be the one job that writes a run, in a folder that is new, empty, or a run's already."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Choose a new or empty folder for --out.")
    names = {entry.name for entry in folder.iterdir()} if folder.exists() else set()
    if names and not names & {RECORD, _LOCK}:
        raise UsageError(f"{folder} holds other files, and is not a run. Choose a new or empty folder for --out.")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / _LOCK, "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another job is training {folder}. Wait for it, or choose another --out.") from None
        yield


@dataclass
class Run:
    folder: Path
    record: Record

    @staticmethod
    def open(location: files.Location) -> "Run":
        folder = run_folder(location)
        if not (folder / RECORD).is_file():
            inner = folder / "run"  # as `ctrmill run` lays it out
            fix = f"Did you mean {inner}?" if (inner / RECORD).is_file() else "Give the --out of `ctrmill fit`."
            raise UsageError(f"{folder} is not a run: it has no {RECORD}. {fix}")
        return Run(folder, documents.read_json(Record, str(folder / RECORD), LAYOUT))

    def create(self, newest: Version) -> None:
        if not self.record.last:
            paths = {
                MANIFEST: files.join(newest.path, MANIFEST),
                VOCABULARY: newest.vocabulary,
            }
            for name, path in paths.items():
                with (
                    files.open_input(path) as source,
                    files.atomic_output(str(self.folder / "encoding" / name)) as copy,
                ):
                    shutil.copyfileobj(source, copy, 1 << 20)
        self.commit()

    def clear(self) -> None:
        """Delete the folder's older run. The record goes first, so a kill leaves no run that seems whole."""
        (self.folder / RECORD).unlink(missing_ok=True)
        for entry in (self.folder / name for name in _OWN):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)

    def commit(self) -> None:
        """Write the record, and then delete every checkpoint that it does not name."""
        documents.write_json(str(self.folder / RECORD), self.record)
        kept = (self.record.last, self.record.best, self.record.scheduled)
        named = {self.checkpoint_folder(each.state.step) for each in kept if each}
        for folder in set(self.folder.glob("checkpoints/step-*")) - named:
            shutil.rmtree(folder)

    def checkpoint_folder(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"step-{step}"

    @property
    def best(self) -> Checkpoint:
        """The model that the run stands for: the best on validation, or the last where there was none."""
        if kept := self.record.best or self.record.last:
            return kept
        raise DataError(f"{self.folder} ended before its first checkpoint. Run `ctrmill fit` again.")

    @property
    def encoding(self) -> Version:
        """The newest version's manifest and vocabulary, without its parts."""
        return Version.at(str(self.folder / "encoding"))

    def versions(self, dataset: files.Location | None = None) -> list[Version]:
        """The versions that the run trained on; or `dataset`, if its ids mean what the model takes them to."""
        if dataset is not None:
            self.require_encoding(version := open_version(dataset))
            return [version]
        found = []
        for data in self.record.data:
            # A store that was moved together with the run, as `ctrmill run` lays them out, is found beside it.
            places = (data.path, str(self.folder.parent.joinpath(*Path(data.path).parts[-2:])))
            place = next((path for path in places if files.exists(files.join(path, MANIFEST))), None)
            if place is None:
                raise UsageError(f"The run's data is no longer at {data.path}. Name the dataset on the command line.")
            found += self.versions(place)
        return found

    def require_encoding(self, version: Version) -> None:
        own, other = self.encoding.manifest, version.manifest
        if other.encoding not in own.encodings:
            fix = (
                "That version has grown since: warm-start a run on it, or score its raw logs with `ctrmill predict`."
                if own.encoding in other.encodings
                else "The same ids stand for other values there. Prepare those logs with --vocabulary and its version."
            )
            raise DataError(
                f"{self.folder} was trained with vocabulary {own.encoding[:16]} (version {own.id}), but "
                f"{version.path} has vocabulary {other.encoding[:16]} (version {other.id}). {fix}"
            )


def to_resume(folder: Path, resume: bool, overwrite: bool) -> Run | None:
    """The run in `folder`, if it is to go on. One that has a checkpoint is replaced only when that is asked for."""
    if resume and overwrite:
        raise UsageError("Give --resume to go on with the run, or --overwrite to replace it, not both.")
    found = Run.open(folder) if not overwrite and (folder / RECORD).exists() else None
    if found and found.record.last and not resume:
        raise UsageError(
            f"{folder} already holds a run. Add --resume to go on with it or --overwrite to replace it, "
            "or choose another --out."
        )
    return found if resume else None
