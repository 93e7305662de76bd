"""Compares two versions' settings, sizes and fields, for `versions diff`."""

from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType

from ctrmill.formats.core import terminal
from ctrmill.formats.features.vocabulary import FieldSummary
from ctrmill.formats.store import describe, drift
from ctrmill.formats.store.describe import FieldRates, VersionSummary
from ctrmill.formats.store.versions import Version


@dataclass(frozen=True)
class SettingChange:
    setting: str
    a: Any
    b: Any


@dataclass(frozen=True)
class FieldChange:
    """One field in both versions, and its drift."""

    field: str
    a: FieldRates | None  # None where the version lacks the field
    b: FieldRates | None
    drift: float | None = None
    added: int | None = None  # values with an id in B alone; None where a side has no vocabulary
    removed: int | None = None

    def row(self) -> tuple[object, ...]:
        sides = (self.a, self.b)
        ids = " > ".join(terminal.cell(side.ids) if side else "absent" for side in sides)
        missing = " > ".join(f"{side.missing:.3f}" if side and side.missing is not None else "-" for side in sides)
        values = ("", "") if self.added is None else (self.added, self.removed)
        return self.field, self.drift, "" if ids == "0 > 0" else ids, *values, missing


@dataclass(frozen=True)
class VersionDiff:
    """The result of `versions diff`."""

    a: VersionSummary
    b: VersionSummary
    ancestor: str | None  # the id of the one from which the other descends
    settings: tuple[SettingChange, ...]
    fields: tuple[FieldChange, ...]  # by falling drift
    since: bool  # the drift is from the ancestor to the rows after it

    def __rich__(self) -> RenderableType:
        a, b = self.a.facts(), self.b.facts()
        changes = [(each.setting, describe.as_json(each.a), describe.as_json(each.b)) for each in self.settings]
        basis = f"the rows up to {self.ancestor} with those after it" if self.since else "the counted training rows"
        return Group(
            terminal.table(("", "A", "B"), [(key, a[key], b[key]) for key in a]),
            "",
            terminal.table(("setting", "A", "B"), changes) if changes else "The settings are the same.",
            "",
            terminal.table(("field", "drift", "ids", "added", "removed", "missing"), [f.row() for f in self.fields]),
            "",
            terminal.plain(f"Drift compares {basis}: 0 is alike, and 1 is nothing in common."),
        )


def difference(a: Version, b: Version) -> VersionDiff:
    """Compare two versions. It reads both vocabularies, and the first training rows of each."""
    ancestor = next((x for x, y in ((a, b), (b, a)) if x.manifest.id in (old.id for old in y.manifest.lineage)), None)
    accumulated = ancestor is not None and not any(each.manifest.settings.get("forget_after") for each in (a, b))
    asked_a, asked_b = describe.settings(a.manifest), describe.settings(b.manifest)
    settings = (SettingChange(key, asked_a.get(key), asked_b.get(key)) for key in asked_a | asked_b)
    fields_a, fields_b = ({field.name: field for field in version.manifest.fields} for version in (a, b))
    numbers_a, numbers_b = drift.NumberSample(a), drift.NumberSample(b)

    def change(name: str, in_a: FieldSummary | None, in_b: FieldSummary | None) -> FieldChange:
        rates = FieldRates.of(in_a) if in_a else None, FieldRates.of(in_b) if in_b else None
        if not (in_a and in_b) or in_a.rare_id is None or in_b.rare_id is None:
            return FieldChange(name, *rates, numbers_a.ks_statistic(numbers_b, name))
        x, y = drift.ValueCounts.read(a, in_a.owner), drift.ValueCounts.read(b, in_b.owner)
        distance = (
            drift.distance_since(*((x, y) if ancestor is a else (y, x)))
            if accumulated
            else drift.distance_between(x, y)
        )
        shared = int((x.indices_in(y) >= 0).sum())
        return FieldChange(name, *rates, distance, len(y.values) - shared, len(x.values) - shared)

    fields = [change(name, fields_a.get(name), fields_b.get(name)) for name in fields_a | fields_b]
    return VersionDiff(
        describe.summarise(a),
        describe.summarise(b),
        ancestor.manifest.id if ancestor else None,
        tuple(setting for setting in settings if setting.a != setting.b),
        tuple(sorted(fields, key=lambda field: 1 if field.drift is None else -field.drift)),
        accumulated,
    )
