"""A request to train, and the checks on its data. It loads no TensorFlow."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.schema import RecordFeatures
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.store.id_map import with_ids_of
from ctrmill.formats.store.versions import Version
from ctrmill.train.runs.run import RECORD, Run, to_resume
from ctrmill.train.settings import COVISIT, Device


@dataclass(frozen=True, kw_only=True)
class TrainRequest:
    versions: Sequence[Version]
    out: files.Location
    model: files.Location | None = None  # unset: the settings of the run that is resumed or warm-started
    overrides: dict[str, Any] = field(default_factory=dict)
    resume: bool = False
    overwrite: bool = False  # delete the run in `out`, once the new one is ready for its first step
    resumable: bool = True  # unless `out` is deleted when training fails
    warm_start: Run | None = None
    vectors: dict[str, Run] = field(default_factory=dict)  # by field: the word2vec run that its rows start from
    drop: Sequence[str] = ()  # fields, besides those that the warm start has dropped
    towers: int | None = None
    device: Device = "auto"
    shard_tables: bool = False
    max_steps: int | None = None
    watch: str | None = None
    profile: bool = False
    after_save: Callable[[Run], None] = lambda run: None  # it may raise, to end the training

    def __post_init__(self) -> None:
        if self.max_steps is not None and not (isinstance(self.max_steps, Integral) and self.max_steps >= 0):
            raise UsageError(f"--max-steps must be a whole number, 0 or more, not {self.max_steps!r}.")
        for run in self.vectors.values():
            run.require("word2vec")
        starts = filter(None, (self.warm_start, *self.vectors.values()))
        if self.overwrite and os.path.realpath(self.out) in (os.path.realpath(run.folder.location) for run in starts):
            raise UsageError(f"--overwrite would delete {self.out}, which this run starts from. Choose another --out.")

    def resumed(self, folder: WorkingCopy) -> Run | None:
        """The run in `folder`, if it is to go on. Raises `UsageError` if it may be neither resumed nor replaced."""
        found, named = to_resume(folder, self.resume, self.overwrite), self.architecture
        both = {named, found.architecture} if found and found.record.last and named else set()
        if found and COVISIT in both and len(both) > 1:
            raise UsageError(
                f"{folder} is a run of {found.architecture}, and cannot resume as {named}. Choose another --out."
            )
        return found

    def named_settings(self) -> dict[str, Any]:
        """The settings of the preset or file `model`, or else of the run to go on from, if there is one."""
        if self.model is not None:
            is_there = self.model in documents.presets("train.models") or files.info(os.fspath(self.model)).is_file
            return documents.read_toml(self.model, "train.models") if is_there else {}
        resumes = self.resume and files.exists(files.join(os.fspath(self.out), RECORD))
        older = Run.open(self.out) if resumes else self.warm_start
        return older.record.settings if older else {}

    @property
    def architecture(self) -> str:
        """The name of the built-in architecture that the request names. It is empty if there is none."""
        return str((self.named_settings() | self.overrides).get("architecture") or "")


def window(versions: Sequence[Version]) -> list[Version]:
    """Sort the versions, oldest first, and map them to the newest one's ids. Raises if they do not go together."""

    given = {version.manifest.id for version in versions}

    def age(version: Version) -> tuple[int, int, int, int, str]:
        manifest = version.manifest
        ancestors = sum(each.id in given for each in manifest.lineage)  # a long lineage lists only its latest
        return manifest.numbering, manifest.ids, ancestors, len(manifest.lineage), manifest.id

    ordered = sorted(versions, key=age)
    newest = ordered[-1].manifest
    if len(given) < len(ordered):
        raise UsageError("A version is named twice, so its rows would count double. Name each once.")
    for manifest in (version.manifest for version in ordered):
        if not newest.descends_from(manifest):
            raise DataError(
                f"Versions {manifest.id} and {newest.id} are not of one lineage: their vocabularies are "
                f"{manifest.encoding[:16]} and {newest.encoding[:16]}. Prepare later days with --parent."
            )
        if replace(manifest.schema, features=RecordFeatures()) != replace(newest.schema, features=RecordFeatures()):
            raise DataError(f"Versions {manifest.id} and {newest.id} hold different columns. Train on one of them.")
        if manifest.negative_rate != newest.negative_rate:
            raise DataError(
                f"Versions {manifest.id} and {newest.id} kept {manifest.negative_rate} and {newest.negative_rate} of "
                "their negatives, and one correction cannot serve both. Prepare them at one rate."
            )
    return [with_ids_of(version, ordered[-1]).beside(newest) for version in ordered]
