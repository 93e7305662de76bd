"""Reads and writes state.json, which says what became of each day. Work on a day can be redone until it is there."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.storage import files
from ctrmill.train.tasks.figures import Figures

LAYOUT = 2
NAME = "state.json"

# `failed`: its logs are broken, and none of it is kept. `held`: its model lost at the gate. `skipped`: no row is new.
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

    @property
    def tag(self) -> str:
        """The tag that keeps its version in the store."""
        return f"night-{self.number}"


@dataclass(frozen=True)
class State(Document):
    nights: tuple[Night, ...] = ()  # in the order in which they ended. A day has one
    layout: int = LAYOUT

    @staticmethod
    def read(folder: str) -> "State":
        path = files.join(folder, NAME)
        return documents.read_json(State, path, LAYOUT) if files.exists(path) else State()

    def write(self, folder: str) -> None:
        documents.write_json(files.join(folder, NAME), replace(self, layout=LAYOUT), checksum=True)

    def without(self, day: str) -> "State":
        return replace(self, nights=tuple(night for night in self.nights if night.day != day))

    def after(self, night: Night) -> "State":
        return replace(self, nights=(*self.without(night.day).nights, night))

    def withdrawing(self, runs: set[str]) -> "State":
        """The state once these runs' exports have been rolled back."""
        nights = (replace(each, status="rolled back") if each.run in runs else each for each in self.nights)
        return replace(self, nights=tuple(nights))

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
