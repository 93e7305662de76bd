"""Finds and checks the labelled rows to measure a run on: a stored split, or raw logs. It loads no TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, TypeAlias

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError, require_choice
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.detecting.matching import renamed
from ctrmill.formats.logs.finding.table_file import TableFile
from ctrmill.formats.logs.opening import frames
from ctrmill.formats.logs.opening.frames import Frame, PathsOrFrame, collected
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.formats.logs.reading import pieces
from ctrmill.formats.store.datasets import version_at
from ctrmill.formats.store.id_map import with_ids_of
from ctrmill.formats.store.table_inputs import earlier_inputs
from ctrmill.formats.store.versions import Version, open_version
from ctrmill.train.report.findings import Split
from ctrmill.train.runs.run import Run

_SPLIT_SETTINGS = "split", "split_by", "seed", "valid_from", "test_from"


@dataclass(frozen=True)
class RawLogs:
    given: PathsOrFrame
    reading: Reading


@dataclass(frozen=True)
class StoredSplit:
    """One split of some dataset versions."""

    versions: Sequence[Version]
    split: Split

    @property
    def rows(self) -> int:
        return sum(version.manifest.splits[self.split].rows for version in self.versions)

    def for_run(self, run: Run) -> "StoredSplit":
        """Map the rows to the run's ids. Of several encodings of the same logs, it takes one that the run can read."""
        own, encodings = run.encoding, dict[object, list[Version]]()
        for version in self.versions:
            encodings.setdefault(_cut(version), []).append(version)
        chosen = []
        for twins in encodings.values():
            related = [each for each in twins if own.manifest.descends_from(each.manifest)]
            related += [each for each in twins if each.manifest.descends_from(own.manifest)]
            version = (related or twins)[0]
            if not related:
                run.require_encoding(version)
            run.require_labels(version)
            chosen.append(with_ids_of(version, own).beside(own.manifest))
        return StoredSplit(chosen, self.split)

    def require(self, columns: Sequence[str] = (), keys: Sequence[str] = ()) -> None:
        """Raise an error unless there are rows, each of `columns` is a key or a field, and each of `keys` a key."""
        for version in self.versions:
            schema = version.manifest.schema
            fields = set(schema.fields) - set(schema.vector_names)
            for name in (*keys, *(each for each in columns if each not in fields)):
                if name not in schema.keys:
                    raise UsageError(
                        f"{version.path} has no key '{name}'{'' if name in keys else ', nor such a category or number'}"
                        f". Its keys are: {', '.join(schema.keys) or 'none'}. Give the raw logs instead; or add the "
                        "column to `keys` in the recipe, prepare the same logs again, and name that dataset here."
                    )
        if not self.rows:
            filled = {name for each in self.versions for name, found in each.manifest.splits.items() if found.rows}
            raise DataError(
                f"The {self.split} split of {self.versions[-1].path} is empty. "
                f"Name another dataset, or give --split {' or '.join(sorted(filled, reverse=True))}."
            )

    def seen_by(self, run: Run) -> tuple[str, ...]:
        """List the logs behind these rows that the run, or one that it started from, was trained or chosen on."""
        own, used = run.encoding, used_logs(run)
        line = {own.manifest.id, *(each.id for each in own.manifest.lineage), *(each.id for each in run.record.data)}
        return tuple(
            log.path
            for version in self.versions
            if not (self.split == "test" and (version.manifest.id in line or _cut(version) == _cut(own)))
            for log in version.manifest.inputs
            if log.digest in used and log.split in (None, self.split)
        )


LabelledSource: TypeAlias = RawLogs | StoredSplit


def _cut(version: Version) -> object:
    """Give a value that is equal for two versions if they hold the same rows in the same splits."""
    manifest = version.manifest
    logs = tuple((log.digest, log.split) for log in manifest.inputs) or manifest.id
    return logs, repr([manifest.settings.get(key) for key in _SPLIT_SETTINGS])


def used_logs(run: Run) -> set[str]:
    """The digests of the logs that the run, or one that it started from, was trained or chosen on."""
    return {log.digest for log in run.record.seen if log.split != "test" and log.rows}


def _digests(run: Run, log: Log) -> set[str]:
    """List the digests that the run's versions may have for the log: one for each set of partition columns."""
    scans = [pieces.scan(pieces.Piece(log))]
    read = sorted(renamed(log.source.folders, run.encoding.recipe.inputs).items())
    return {pieces.digest(scans, some) for count in range(len(read) + 1) for some in combinations(read, count)}


def seen_logs(run: Run, source: RawLogs, logs: Sequence[Log]) -> tuple[str, ...]:
    """The paths of the `logs`, and tables' files, that may hold rows which the run was trained or chosen on."""
    frame, used = source.given if isinstance(source.given, Frame) else None, used_logs(run)
    seen = [log.path for log in logs if used & ({frame.digest()} if frame else _digests(run, log))]
    in_tables = [own for log in logs if not frame and isinstance(own := log.source.found, TableFile)]
    same, rewritten = earlier_inputs(in_tables, [log for log in run.record.seen if log.split != "test" and log.rows])
    return tuple(dict.fromkeys((*seen, *same, *rewritten)))


def warn_of_seen(run: Run, paths: Sequence[str]) -> None:
    if paths:
        more = f" and {len(paths) - 1} more" if paths[1:] else ""
        terminal.log.warning(
            f"{run.folder} was trained or validated on {paths[0]}{more}, so its figures here are too good. "
            "Measure on rows that no model has seen."
        )


def _version(location: str) -> Version | None:
    path = files.absolute(location)
    if not files.info(path).is_file and files.exists(files.join(path, "data", "tags")):  # as `ctrmill run` lays it out
        return open_version(path)  # which says where the store is
    return version_at(path)


def find(data: Any, split: Split, reading: Reading) -> LabelledSource:
    """Tell whether `data` names dataset versions, raw logs or a frame. Raises `UsageError` for flags that misfit."""
    require_choice("--split", split, Split)
    given = frames.paths_or_frame(data)
    versions = [] if isinstance(given, Frame) else [_version(each) if isinstance(each, str) else None for each in given]
    if not any(versions):
        if split != "test":
            raise UsageError("--split is for a dataset version. All rows of raw logs are measured, so leave it out.")
        return RawLogs(collected(given), reading)
    if not all(versions):
        raise UsageError("Give either dataset versions or raw logs, and not some of each.")
    if reading != Reading():
        raise UsageError("Flags such as --separator are for raw logs, and this is a dataset version. Leave them out.")
    return StoredSplit(list(filter(None, versions)), split)
