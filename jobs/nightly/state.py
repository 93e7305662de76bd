"""Reads and writes state.json, which says what became of each day. Work on a day can be redone until it is there."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Literal

from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.storage import files
from ctrmill.train.tasks.figures import Figures

LAYOUT = 2
NAME = "state.json"
ROWS = "number of rows"  # the name of that signal
WEEK = 7
STANDARD_DAYS = 8 * WEEK  # the good days that a new one is compared with
MAX_UNSERVED = WEEK  # the held days that a night trains on

# `failed`: its logs are broken, and none of it is kept. `held`: its model did not pass. `skipped`: no row is ready.
Status = Literal["served", "held", "failed", "skipped", "rolled back"]


@dataclass(frozen=True, kw_only=True)
class Night(Document):
    """What became of one day, and its figures."""

    day: str
    number: int  # counts the nights from 1
    stamp: str  # of the day's files
    job: str  # `Job.stamp`
    status: Status = "failed"
    reason: str | None = None
    lineage: str | None = None  # a digest of the settings that a version shares with its parent
    version: str | None = None
    rows: int | None = None
    click_rate: float | None = None
    ids: int | None = None
    next_since: str | None = None  # where `enrich` goes on
    run: str | None = None  # the name of its folder
    auc: float | None = None  # on the day's test rows, as is the next
    served_auc: float | None = None
    export: int | None = None
    tasks: dict[str, Figures] | None = None  # each task's metrics on the day's test rows, as is the next
    served_tasks: dict[str, Figures] | None = None
    signals: dict[str, float] = field(default_factory=dict)  # what the checks measured. Old nights drop them
    rates: dict[str, float] = field(default_factory=dict)  # of each 0/1 label
    faults: tuple[str, ...] = ()  # the checks that it failed. If it was served all the same, they were accepted
    arrived: float | None = None  # when its files were last written, in seconds since 1970
    late: bool = False  # a later day was done before it
    state_run: int | None = None  # the state of `enrich` that has taken it in
    accepted: bool = False  # it failed or was held, and a person has since given `--accept`

    @property
    def refused(self) -> bool:
        return self.status in ("failed", "held")

    @property
    def tag(self) -> str:
        """The tag that keeps its version in the store."""
        return f"night-{self.number}"


@dataclass(frozen=True)
class JobState(Document):
    nights: tuple[Night, ...] = ()  # in the order in which they ended. A day has one
    accepted: str | None = None  # the newest day when `--accept` was last given
    layout: int = LAYOUT

    @staticmethod
    def read(folder: str) -> "JobState":
        path = files.join(folder, NAME)
        return documents.read_json(JobState, path, LAYOUT) if files.exists(path) else JobState()

    def write(self, folder: str) -> None:
        documents.write_json(files.join(folder, NAME), replace(self, layout=LAYOUT), checksum=True)

    def without(self, day: str) -> "JobState":
        return replace(self, nights=tuple(night for night in self.nights if night.day != day))

    def after(self, night: Night) -> "JobState":
        """The state once this night has ended. Those before the standard's days drop their signals, to save room."""
        nights = (*self.without(night.day).nights, night)
        first = min((each.number for each in self.standard()), default=0)
        slim = (replace(each, signals={}) if each.signals and each.number < first else each for each in nights)
        return replace(self, nights=tuple(slim))

    def withdrawing(self, runs: set[str]) -> "JobState":
        """The state once these runs' exports have been rolled back."""
        nights = (replace(each, status="rolled back") if each.run in runs else each for each in self.nights)
        return replace(self, nights=tuple(nights))

    def accepting(self, days: Collection[str], newest: str) -> "JobState":
        """The state once a person has accepted the nights of these `days`, and the model's age as of the `newest`."""
        nights = (replace(each, accepted=each.refused and each.day in days) for each in self.nights)
        return replace(self, nights=tuple(nights), accepted=newest)

    @property
    def next_number(self) -> int:
        return max((night.number for night in self.nights), default=0) + 1

    @property
    def counted(self) -> list[Night]:
        """The nights whose days were added to a lineage, whether or not their models are served."""
        return [night for night in self.nights if night.status in ("served", "held", "rolled back")]

    @property
    def failing(self) -> list[Night]:
        """The nights that have failed since the last one that counted."""
        since = takewhile(lambda night: night.status in ("failed", "skipped"), reversed(self.nights))
        return [night for night in since if night.status == "failed"]

    @property
    def served(self) -> list[Night]:
        return [night for night in self.nights if night.status == "served"]

    @property
    def unserved(self) -> list[Night]:
        """The held nights since the last served one. The served model has not been trained on their rows."""
        since = takewhile(lambda night: night.status != "served", reversed(self.nights))
        return [night for night in since if night.status == "held"][:MAX_UNSERVED]

    @property
    def uncarried(self) -> list[Night]:
        """The nights whose held-out rows no later one has taken. A late day takes none, as they lie in its future."""
        counted = self.counted
        last = max((at for at, night in enumerate(counted) if not night.late), default=0)
        return [night for night in counted[last:] if night.status != "rolled back"]

    def with_signals(self, rate: str) -> "JobState":
        """Give the nights of 0.2.0 the two signals that they have figures for. `rate` is the first label's."""

        def upgraded(night: Night) -> Night:
            found = {ROWS: night.rows, rate: night.click_rate}
            return replace(night, signals={name: value for name, value in found.items() if value is not None})

        return replace(self, nights=tuple(each if each.arrived else upgraded(each) for each in self.nights))

    def standard(self, check: str = "") -> list[Night]:
        """The good nights that a day is compared with, newest first. They end at one that accepted this `check`."""
        good = [night for night in reversed(self.nights) if night.status in ("served", "held")][:STANDARD_DAYS]
        return good[: next((at + 1 for at, night in enumerate(good) if check in night.faults), None)]
