"""Describes a store's versions from their manifests alone, for `versions list` and `versions show`."""

import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from rich.console import Group, RenderableType

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.vocabulary import FieldSummary
from ctrmill.formats.logs.finding.table_file import Snapshot
from ctrmill.formats.store.manifest import SPLITS, Input, Manifest
from ctrmill.formats.store.versions import MANIFEST, Version, read_tags, require_versions


@dataclass(frozen=True)
class VersionSummary:
    """A version's main facts: one line of `versions list`."""

    version: str
    path: str
    created: str  # when its manifest was written, in UTC
    tags: tuple[str, ...]
    parent: str | None
    format: str
    rows: dict[str, int]
    rejected: int
    click_rate: float | None
    ids: int
    bytes: int

    def facts(self) -> dict[str, object]:
        return {
            "version": self.version,
            "created (UTC)": self.created[:19],
            "tags": " ".join(self.tags),
            "parent": self.parent or "",
            "format": self.format,
            **{f"{split} rows": rows for split, rows in self.rows.items()},
            "rejected": self.rejected,
            "click rate": self.click_rate,
            "ids": self.ids,
            "bytes": self.bytes,
        }


@dataclass(frozen=True)
class VersionList:
    """The result of `versions list`."""

    versions: tuple[VersionSummary, ...]  # newest first
    unreadable: tuple[str, ...]

    def __rich__(self) -> RenderableType:
        rows = [
            (v.version, v.created[:16], " ".join(v.tags), (v.parent or "")[:6], sum(v.rows.values()), v.click_rate)
            for v in self.versions
        ]
        return terminal.table(("version", "created (UTC)", "tags", "parent", "rows", "clicks"), rows)


@dataclass(frozen=True)
class FieldRates:
    """Shares of a field's values in the version's own training rows."""

    field: str
    ids: int
    missing: float | None
    unreadable: float | None
    rare: float | None
    coverage: float | None

    @staticmethod
    def of(field: FieldSummary) -> "FieldRates":
        missing, unreadable, rare = (
            count / field.values if field.values else None for count in (field.missing, field.unreadable, field.rare)
        )
        return FieldRates(field.name, field.ids, missing, unreadable, rare, field.coverage)


@dataclass(frozen=True)
class VersionDescription(VersionSummary):
    """The result of `versions show`."""

    lineage: tuple[str, ...]  # the parent first
    settings: dict[str, Any]
    inputs: tuple[Input, ...]
    tables: tuple[Snapshot, ...]  # the Delta and Iceberg tables among the inputs, at the versions that were read
    fields: tuple[FieldRates, ...]
    since: dict[str, str]  # where each held-out split starts, in a split by time

    def __rich__(self) -> RenderableType:
        facts = self.facts() | {"lineage": " < ".join((self.version, *self.lineage)) if self.lineage else ""}
        facts |= {f"{split} from": time for split, time in self.since.items()}
        facts |= {f"{each.format} table {each.path}": f"version {each.version}" for each in self.tables}
        settings = [(key, as_json(value)) for key, value in self.settings.items()]
        return Group(
            terminal.table(("path", self.path), [(key, terminal.cell(v)) for key, v in facts.items() if v != ""]),
            "",
            terminal.table(("setting", "value"), settings),
            "",
            terminal.table(("log", "split", "rows"), [(log.path, log.split or "all", log.rows) for log in self.inputs]),
            "",
            terminal.table(
                ("field", "ids", "missing", "unreadable", "rare", "coverage"),
                [tuple(vars(field).values()) for field in self.fields],
            ),
        )


def created_at(folder: str) -> float:
    """Return when a version was made, in Unix time. A manifest holds no date, so this is its file's."""
    return float(files.info(files.join(folder, MANIFEST)).mtime.timestamp())


def click_rate(manifest: Manifest) -> float | None:
    """Return the first label's rate over all splits, before negative sampling, or None if no row has that label."""
    clicks, others = 0, 0.0
    for name, split in manifest.splits.items():
        if split.positives:
            clicks += split.positives[0]
            others += (split.labelled(0) - split.positives[0]) / (manifest.negative_rate if name == "train" else 1)
    return clicks / (clicks + others) if clicks + others else None


def summarise(version: Version, tags: dict[str, str] | None = None) -> VersionSummary:
    """Gather a version's main facts. Give the store's `tags` if they have been read already."""
    manifest = version.manifest
    tags = read_tags(posixpath.dirname(version.path)) if tags is None else tags
    return VersionSummary(
        version=manifest.id,
        path=version.path,
        created=datetime.fromtimestamp(created_at(version.path), UTC).isoformat(timespec="microseconds"),
        tags=tuple(tag for tag, target in tags.items() if target == manifest.id),
        parent=manifest.parent,
        format=manifest.format,
        rows={name: manifest.splits[name].rows for name in SPLITS},
        rejected=manifest.rejected,
        click_rate=click_rate(manifest),
        ids=manifest.ids,
        bytes=sum(part.bytes for part in version.parts),
    )


def listing(root: str) -> VersionList:
    """Summarise a store's versions, with a warning for each damaged manifest and each tag that names none."""
    ids, tags = require_versions(root), read_tags(root)
    found, unreadable = [], []
    for name in ids:
        try:
            found.append(summarise(Version.at(files.join(root, name)), tags))
        except DataError as error:
            terminal.log.warning(str(error))
            unreadable.append(name)
    for tag, target in tags.items():
        if target not in ids:
            terminal.log.warning(f"The tag '{tag}' names {target!r:.40}, which is not in the store.")
    return VersionList(tuple(sorted(found, key=lambda summary: summary.created, reverse=True)), tuple(unreadable))


def describe(version: Version) -> VersionDescription:
    manifest = version.manifest
    return VersionDescription(
        **vars(summarise(version)),
        lineage=tuple(ancestor.id for ancestor in manifest.lineage),
        settings=settings(manifest),
        inputs=manifest.inputs,
        tables=tuple(dict.fromkeys(each.table for each in manifest.inputs if each.table)),
        fields=tuple(map(FieldRates.of, manifest.fields)),
        since={name: split.since for name, split in manifest.splits.items() if split.since},
    )


def settings(manifest: Manifest) -> dict[str, Any]:
    """Flatten the settings that `prepare` was given to dotted keys, and leave out those that are unset."""
    stored = {"format": manifest.format, "compression": manifest.compression, "negative_rate": manifest.negative_rate}
    return dict(_flatten("", stored | manifest.settings | {"recipe": manifest.recipe}))


def _flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(f"{key}.{name}" if key else name, inner)
    elif value not in (None, []):
        yield key, value


def as_json(setting: object) -> str:
    return "" if setting is None else json.dumps(setting, ensure_ascii=False)
