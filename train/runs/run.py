"""A run's folder. Reading it needs no TensorFlow.

run.json          settings, fields, data, and the last and best checkpoints. Replacing it commits a checkpoint
checkpoints/      a folder for each of those
encoding/         the manifest and vocabulary of the data, so that the run outlives its store; and any catalogue
metrics.jsonl     the journal, which tensorboard/ repeats
report.html       drawn from the findings in report/
"""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

from ctrmill.formats.core.errors import DataError, StoredError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.store import dependent_runs
from ctrmill.formats.store.id_map import with_ids_of
from ctrmill.formats.store.manifest import Input
from ctrmill.formats.store.versions import MANIFEST, VOCABULARY, Version, open_version
from ctrmill.train.data.fields import Fields, Ranges
from ctrmill.train.engine.state import TrainingState
from ctrmill.train.runs import released
from ctrmill.train.settings import RETRIEVAL_MODELS

LAYOUT = 3
RECORD = dependent_runs.RECORD
_LOCK = ".lock"
LOGS = "metrics.jsonl", "tensorboard"  # written in the working copy, and published with each checkpoint
_OWN = "checkpoints", *LOGS, "report", "report.html", "encoding"  # the rest is the user's
MAX_SEEN = 100_000  # logs that a run remembers, so that `compare` can warn of them

Family = Literal["click", "retrieval", "word2vec"]
_NOT_OF: dict[Family, str] = {
    "click": "scores no logs. Name a click model's run",
    "retrieval": "recommends nothing. Train one such as sasrec",
    "word2vec": "has no word vectors. Name one from `ctrmill fit --model word2vec`",
}


@dataclass(frozen=True)
class Data(Document):
    id: str
    path: str  # where the version was last seen


@dataclass(frozen=True)
class StoredTable(Document):
    ranges: Ranges  # of the ids that have rows
    shards: int

    def __post_init__(self) -> None:
        if self.shards < 1:
            raise ValueError(f"shards must be 1 or more, not {self.shards}")


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Document):
    state: TrainingState
    now: tuple[float, float]  # `Network.now`
    arrays: tuple[str, ...]
    tables: dict[str, StoredTable]
    probe: tuple[float, ...] = ()  # `probe.behaviour` of a user's model, to tell if its code has changed since

    @property
    def sharded(self) -> bool:
        return any(table.shards > 1 for table in self.tables.values())


@dataclass(frozen=True, kw_only=True)
class RunRecord(Document):
    layout: int = LAYOUT
    settings: dict[str, Any]
    plugin: str | None = None  # where a user's architecture was defined. It is only ever shown, never loaded
    fields: Fields
    data: tuple[Data, ...]  # the newest version last
    warm_start: str | None = None
    seen: tuple[Input, ...] = ()  # the logs behind its data, and behind the runs that it started from
    last: Checkpoint | None = None
    best: Checkpoint | None = None  # `scheduled`, or else the last, if a run cut by --max-steps ended on a better one
    scheduled: Checkpoint | None = None  # the best of the scheduled validations

    def __post_init__(self) -> None:
        if not self.data:
            raise ValueError("it names no data")

    @staticmethod
    def new(settings: dict[str, Any], fields: Fields, versions: Sequence[Version], older: "Run | None") -> "RunRecord":
        """Make the record of a run that is to train on `versions`, starting from the weights of any `older` run."""
        seen = (*(older.record.seen if older else ()), *(log for each in versions for log in each.manifest.inputs))
        return RunRecord(
            settings=settings,
            fields=fields,
            data=tuple(Data(version.manifest.id, version.path) for version in versions),
            warm_start=str(older.folder) if older else None,
            seen=tuple(dict.fromkeys(seen))[-MAX_SEEN:],
        )


@contextmanager
def claim(folder: WorkingCopy) -> Iterator[None]:
    """Lock a folder for training. Raises `UsageError` if another job has it, or if it holds other files than a run."""
    if files.info(folder.location).is_file:
        raise UsageError(f"{folder} is a file. Choose a new or empty folder for --out.")
    if folder.names() and not any(map(folder.exists, (RECORD, _LOCK, f"encoding/{MANIFEST}"))):
        raise UsageError(f"{folder} holds other files, and is not a run. Choose a new or empty folder for --out.")
    with folder.lock(f"Another job is training {folder}. Wait for it, or choose another --out."):
        yield


def holds_only_a_run(location: str) -> bool:
    folder = WorkingCopy(location)
    return folder.exists(RECORD) and set(folder.names()) <= {RECORD, *_OWN}


def delete(location: files.Location) -> None:
    """Empty a folder that `holds_only_a_run`, unless a job is training it."""
    with claim(folder := WorkingCopy(location)):
        folder.remove(RECORD, *_OWN, _LOCK)


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step}"


def _steps(folder: WorkingCopy) -> set[str]:
    return {f"checkpoints/{name}" for name in folder.names("checkpoints") if name.startswith("step-")}


@dataclass
class Run:
    folder: WorkingCopy  # it may be on an object store
    record: RunRecord

    @staticmethod
    def open(location: files.Location) -> "Run":
        folder = WorkingCopy(location)
        if not files.info(path := files.join(folder.location, RECORD)).is_file:
            # As `ctrmill run` and `tune` lay them out.
            inner = next((name for name in ("run", "best") if folder.exists(f"{name}/{RECORD}")), None)
            fix = f"Did you mean {folder}/{inner}?" if inner else "Give the --out of `ctrmill fit`."
            raise UsageError(f"{folder} is not a run: it has no {RECORD}. {fix}")
        return Run(folder, documents.read_json(RunRecord, path, LAYOUT, partial(released.upgrade, path)))

    def at(self, *names: str) -> str:
        """The path or URI of one of its files."""
        return files.join(self.folder.location, *names)

    @property
    def name(self) -> str:
        return posixpath.basename(self.folder.location.rstrip("/"))

    @property
    def architecture(self) -> str:
        return str(self.record.settings.get("architecture"))

    @property
    def retrieves(self) -> bool:
        """Whether its model recommends items to users."""
        return self.architecture in RETRIEVAL_MODELS

    def require(self, family: Family) -> None:
        """Raise `UsageError` unless its model is of this family. Every user's own model is a click model."""
        if family != ("retrieval" if self.retrieves else "word2vec" if self.architecture == "word2vec" else "click"):
            advice = " Use `ctrmill recommend` with this one." * self.retrieves
            raise UsageError(f"{self.folder} is a run of {self.architecture}, which {_NOT_OF[family]}.{advice}")

    def create(self, newest: Version, overwrite: bool = False) -> None:
        """Write the run's folder, with the encoding of its `newest` version. `overwrite` deletes an older run first."""
        if overwrite:
            self.folder.remove(RECORD, *_OWN)  # the record goes first, so a kill leaves no run that seems whole
        if not self.record.last:
            files.copy(files.join(newest.path, MANIFEST), self.at("encoding", MANIFEST))
            files.copy(newest.vocabulary, self.at("encoding", VOCABULARY))
        self.commit()

    def protect_data(self) -> None:
        """Tell the stores of the run's versions where it is, so that `versions gc` spares them."""
        for data in self.record.data:
            dependent_runs.add_run(data.path, files.absolute(self.folder.location))

    def commit(self) -> None:
        """Write the record, and then delete every checkpoint that it does not name."""
        documents.write_json(str(self.folder.path / RECORD), self.record, checksum=True)
        self.folder.publish(*LOGS, last=RECORD)
        kept = (self.record.last, self.record.best, self.record.scheduled)
        self.folder.remove(*_steps(self.folder) - {checkpoint_name(each.state.step) for each in kept if each})

    @property
    def best(self) -> Checkpoint:
        """The model that the run stands for: the best on validation, or the last where there was none."""
        if kept := self.record.best or self.record.last:
            return kept
        message = f"{self.folder} ended before its first checkpoint. Run `ctrmill fit` again."
        raise StoredError(message, self.folder.location)

    @cached_property
    def encoding(self) -> Version:
        """The newest version's manifest and vocabulary, without its parts."""
        return Version.at(self.at("encoding"))

    def versions(self, dataset: files.Location | None = None) -> list[Version]:
        """Open the versions that the run trained on; or `dataset`, if its ids mean what the model takes them to."""
        if dataset is not None:
            self.require_encoding(version := open_version(dataset))
            return [with_ids_of(version, self.encoding)]
        found = []
        for data in self.record.data:
            # A store that was moved together with the run, as `ctrmill run` lays them out, is found beside it.
            places = (data.path, files.join(posixpath.dirname(self.folder.location), *data.path.split("/")[-2:]))
            place = next((path for path in places if files.exists(files.join(path, MANIFEST))), None)
            if place is None:
                raise UsageError(f"The run's data is no longer at {data.path}. Name the dataset on the command line.")
            dependent_runs.add_run(place, files.absolute(self.folder.location))
            found += self.versions(place)
        return [version.beside(self.encoding.manifest) for version in found]

    def require_labels(self, version: Version) -> None:
        """Raise `DataError` unless the version has the run's labels in the same order, which its digest omits."""
        schemas = self.record.fields.schema, version.manifest.schema
        own, other = (
            (*each.labels, *map("{} (a target)".format, each.targets), *map("{} (of classes)".format, each.classes))
            for each in schemas
        )
        if not (other or self.retrieves):
            raise DataError(
                f"{version.path} has no labels to measure against. `ctrmill predict` scores unlabelled logs."
            )
        if own != other:
            raise StoredError(
                f"{self.folder} was trained on the labels {', '.join(own)}, but {version.path} has {', '.join(other)}. "
                "Prepare those logs with the same labels, in the same order.",
                self.folder.location,
            )

    def require_encoding(self, version: Version) -> None:
        """Raise `StoredError` unless the version is encoded as the run's data, or an ancestor of it, is."""
        own, other = self.encoding.manifest, version.manifest
        if not own.descends_from(other):
            fix = (
                "That version is a later one: warm-start a run on it, or score its raw logs with `ctrmill predict`."
                if other.descends_from(own)
                else "The same ids stand for other values there. Prepare those logs with --vocabulary and its version."
            )
            raise StoredError(
                f"{self.folder} was trained with vocabulary {own.encoding[:16]} (version {own.id}), but "
                f"{version.path} has vocabulary {other.encoding[:16]} (version {other.id}). {fix}",
                self.folder.location,
            )


def to_resume(folder: WorkingCopy, resume: bool, overwrite: bool) -> Run | None:
    """Give the run in `folder` if it is to go on. Raises if it has a checkpoint and neither flag is given."""
    if resume and overwrite:
        raise UsageError("Give --resume to go on with the run, or --overwrite to replace it, not both.")
    if not overwrite and not folder.exists(RECORD) and _steps(folder):
        raise DataError(
            f"{folder} has checkpoints, but its {RECORD} is missing, and they cannot be read without it. "
            "Restore it from a copy, or add --overwrite to delete them and start again."
        )
    found = Run(folder, Run.open(folder.location).record) if not overwrite and folder.exists(RECORD) else None
    if found and found.record.last and not resume:
        raise UsageError(
            f"{folder} already holds a run. Add --resume to go on with it or --overwrite to replace it, "
            "or choose another --out."
        )
    return found if resume else None
