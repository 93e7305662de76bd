"""The spec of `enrich`, as users write it in TOML."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.times import MICROS, TimeFormat

MAX_ITEMS = 10_000
MAX_STEPS = 500

_UNITS = {"ms": MICROS // 1000, "s": MICROS, "m": 60 * MICROS, "h": 3600 * MICROS, "d": 86_400 * MICROS}
_UNITS["w"] = 7 * _UNITS["d"]
_LENGTH = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(ms|[smhdw]) ?")


def microseconds(key: str, length: str, least: int = 1) -> int:
    """A length of time such as "30m" or "1d12h"."""
    total = sum(round(float(number) * _UNITS[unit]) for number, unit in _LENGTH.findall(length))
    if not length or _LENGTH.sub("", length) or not least <= total <= 36_500 * _UNITS["d"]:
        raise ValueError(
            f'\'{key}\' must be a length of time such as "45s", "30m", "12h", "7d" or "2w", above 0 and '
            f"at most 100 years, not {length!r:.40}"
        )
    return total


def _time_format(format: str | None, zone: str = "UTC") -> TimeFormat:
    try:
        return TimeFormat(None if format == "auto" else format, zone)
    except ValueError as error:
        raise ValueError(f"time_{error}") from None


def _check_keys(key: str, names: tuple[str, ...], least: int) -> None:
    if len(set(names)) < max(len(names), least):
        raise ValueError(f"'{key}' must name {least} or more columns, each once")


@dataclass(frozen=True, kw_only=True)
class SideReading(Document):
    """How a side table is saved. The keys are the flags of the same names."""

    separator: str | None = None
    header: Literal["yes", "no"] | None = None
    quotes: Literal["yes", "no", "backslash"] | None = None
    columns: str | None = None
    skip_columns: int | None = None
    pad_rows: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    encoding: str | None = None


@dataclass(frozen=True, kw_only=True)
class SideSpec(Document):
    """Another log, whose rows are matched to events by the columns `on`."""

    logs: str
    on: tuple[str, ...]
    time: str | None = None
    time_format: str | None = None
    reading: SideReading = SideReading()

    def __post_init__(self) -> None:
        _check_keys("on", self.on, 1)
        _time_format(self.time_format)


@dataclass(frozen=True, kw_only=True)
class JoinSpec(SideSpec):
    columns: tuple[str, ...] | None = None  # by default, all but `on` and `time`
    prefix: str = ""
    delay: str | None = None  # from a row's `time` until it is known

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delay is not None:
            microseconds("delay", self.delay, 0)
            if not self.time:
                raise ValueError("'delay' counts from each row's `time`, so give that too")


@dataclass(frozen=True, kw_only=True)
class OutcomeSpec(SideSpec):
    name: str
    within: str
    where: str | None = None  # a condition on the rows of its own log

    def __post_init__(self) -> None:
        super().__post_init__()
        microseconds("within", self.within)


@dataclass(frozen=True, kw_only=True)
class FeatureSpec(Document):
    """A column made from the earlier rows that have the same values of `by`, and meet `where`."""

    name: str
    by: tuple[str, ...]
    where: str | None = None

    def __post_init__(self) -> None:
        _check_keys("by", self.by, 0)


@dataclass(frozen=True, kw_only=True)
class HistorySpec(FeatureSpec):
    of: str | tuple[str, ...]
    max_items: int = 50
    ages: bool = False

    @property
    def values(self) -> tuple[str, ...]:
        return (self.of,) if isinstance(self.of, str) else self.of

    @property
    def names(self) -> list[str]:
        """The columns that it makes: a list for each of `values`, and then that of the ages."""
        endings = [""] if isinstance(self.of, str) else [f"_{name.replace('.', '_')}" for name in self.of]
        return [self.name + ending for ending in endings + ["_age"] * self.ages]

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_keys("of", self.values, 1)
        if not 1 <= self.max_items <= MAX_ITEMS:
            raise ValueError(f"'max_items' must be from 1 to {MAX_ITEMS:,}, not {self.max_items}")


@dataclass(frozen=True, kw_only=True)
class CountSpec(FeatureSpec):
    sum: str | None = None
    mean: str | None = None
    min: str | None = None
    max: str | None = None
    last: str | None = None
    since_last: bool = False
    over: str | None = None
    half_life: str | None = None

    @property
    def _kinds(self) -> list[str]:
        keys = "sum", "mean", "min", "max", "last", "since_last"
        return [key for key in keys if getattr(self, key) not in (None, False)]

    @property
    def kind(self) -> str:
        """The key that says what it computes, or "count"."""
        return next(iter(self._kinds), "count")

    @property
    def values(self) -> tuple[str, ...]:
        return () if self.kind in ("count", "since_last") else (getattr(self, self.kind),)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._kinds) > 1:
            raise ValueError(f"'{self._kinds[0]}' and '{self._kinds[1]}' each need an entry of their own")
        if self.over is not None:
            microseconds("over", self.over)
        if self.half_life is not None:
            microseconds("half_life", self.half_life)
            if self.over or self.kind not in ("count", "sum"):
                raise ValueError("'half_life' takes the place of 'over', in a plain count or a 'sum'")


@dataclass(frozen=True)
class DerivedSpec:
    """An entry of [columns]."""

    name: str
    sql: str


Entry = JoinSpec | OutcomeSpec | HistorySpec | CountSpec | DerivedSpec


@dataclass(frozen=True, kw_only=True)
class Spec(Document):
    time: str
    time_format: str | None = None
    zone: str = "UTC"
    where: str | None = None  # which events are written. Histories and counts see the others too
    joins: tuple[JoinSpec, ...] = ()
    outcomes: tuple[OutcomeSpec, ...] = ()
    histories: tuple[HistorySpec, ...] = ()
    counts: tuple[CountSpec, ...] = ()
    columns: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        TimeFormat(zone=self.zone)
        _time_format(self.time_format)
        if len(entries := self.entries) > MAX_STEPS:
            raise ValueError(f"it has {len(entries):,} entries, and the limit is {MAX_STEPS}")
        places: dict[str, str] = {}
        for place, entry in entries.items():
            if isinstance(entry, JoinSpec):
                continue
            if not entry.name.strip():
                raise ValueError(f"{place}: 'name' is empty")
            if (first := places.setdefault(entry.name.casefold(), place)) != place:
                raise ValueError(f"{first} and {place} both have the name '{entry.name}'. Rename one")

    @property
    def entries(self) -> dict[str, Entry]:
        """By their places in the spec, such as "counts.0", in the order of the output's columns."""
        tables = "joins", "outcomes", "histories", "counts"
        found = {f"{table}.{at}": entry for table in tables for at, entry in enumerate(getattr(self, table))}
        return found | {f"columns.{name}": DerivedSpec(name, sql) for name, sql in self.columns.items()}

    @property
    def sides(self) -> dict[str, JoinSpec | OutcomeSpec]:
        return {place: entry for place, entry in self.entries.items() if isinstance(entry, JoinSpec | OutcomeSpec)}

    def format_of(self, side: SideSpec | None = None) -> TimeFormat:
        """How the events spell their times, or how a `side` table does."""
        return _time_format((side and side.time_format) or self.time_format, self.zone)


def read_spec(given: files.Location | Mapping[str, Any], path: str = "") -> tuple[Spec, dict[str, str]]:
    """Check a spec: a file, or content that may have been read from `path`. Also gives the path of each `logs` in it.

    A relative one starts from the file's folder, or with no file, from the working folder.
    """
    content, path = (
        (dict(given), path) if isinstance(given, Mapping) else (documents.read_toml(given), os.fspath(given))
    )
    spec = documents.check(Spec, content, path or "The spec")
    folder = posixpath.dirname(files.absolute(path)) if path else os.getcwd()
    return spec, {side.logs: files.resolve(side.logs, folder) for side in spec.sides.values()}
