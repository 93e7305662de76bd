"""`ctrmill rank`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.jobs.flags import Device, Flag, Lines, Location, Plugin, RunFolder, Seed, Shown, Towers, each
from ctrmill.jobs.starting import start
from ctrmill.train import report
from ctrmill.train.report.findings import Agreement
from ctrmill.train.runs.run import Run

OwnDataset = Annotated[
    Location | None, Flag("A version's folder, STORE@tag or STORE. By default, the run's own.", "[DATASET]")
]


@dataclass(frozen=True)
class Score:
    field: str
    score: float


@dataclass(frozen=True)
class RankedFields(Shown):
    methods: dict[str, list[Score]]  # the most important first
    meanings: dict[str, str]
    penalties: dict[str, float]  # λ, of the methods that have gates
    agreement: list[Agreement]
    split: str
    rows: int
    report: str | None

    def lines(self) -> Lines:
        places = {
            name: {found.field: f"{place:>2} {found.score:.3g}" for place, found in enumerate(scores, 1)}
            for name, scores in self.methods.items()
        }
        rows = [(field, *(column[field] for column in places.values())) for field in next(iter(places.values()))]
        yield f"Each field's place and score, on {self.rows:,} rows of the {self.split} split:"
        yield terminal.table(("field", *places), rows)
        yield ""
        for name, meaning in self.meanings.items():
            penalty = f" Its --penalty was {self.penalties[name]:g}." if name in self.penalties else ""
            yield f"{name}: {meaning}{penalty}"
        if self.agreement:
            pairs = [(f"{pair.first}, {pair.second}", pair.correlation) for pair in self.agreement]
            yield from ("", terminal.table(("agreement", "Spearman"), pairs))
        if self.report:
            yield f"Report: {self.report}"


def _costs(given: Sequence[str] | Mapping[str, float]) -> dict[str, float]:
    pairs = given.items() if isinstance(given, Mapping) else [word.rpartition("=")[::2] for word in each(given)]
    try:
        costs = {field: float(figure) for field, figure in pairs}
    except ValueError:
        costs = {}
    if len(costs) < len(pairs) or not all(0 <= figure < math.inf for figure in costs.values()):
        raise UsageError("--cost takes FIELD=NUMBER, such as C3=0.5, once for each field. A cost is 0 or more.")
    return costs


def rank(
    run: RunFolder,
    dataset: OwnDataset = None,
    *,
    method: Annotated[
        Sequence[str],
        Flag("By default dropout, cost and permutation. Also weight or gradient. May be repeated.", "NAME"),
    ] = (),
    penalty: Annotated[
        float | None, Flag("λ: the log loss that a field must save. By default, one that separates the gates.", "X")
    ] = None,
    joint: Annotated[bool, Flag("Train a copy of the model along with the gates, on training rows.")] = False,
    cost: Annotated[
        Sequence[str] | Mapping[str, float], Flag("What a field costs you. May be repeated.", "FIELD=X", list[str])
    ] = (),
    steps: Annotated[int, Flag("Steps that the gates train for.", "N")] = 200,
    rows: Annotated[int, Flag("Use at most this many validation rows.", "N")] = 100_000,
    seed: Seed = 0,
    towers: Towers = None,
    device: Device = "auto",
    plugin: Plugin = (),
) -> RankedFields:
    """Score a run's fields by how much the model needs them, and add that to its report.

    The run's weights do not change, and the test split is never read.
    """
    opened = Run.open(run)
    versions, costs = opened.versions(dataset), _costs(cost)
    start(plugin)
    from ctrmill.train.devices import towers as devices
    from ctrmill.train.importance import methods
    from ctrmill.train.importance.ranked_model import RankOptions

    names = list(dict.fromkeys(each(method) or methods.DEFAULT_METHODS))
    options = RankOptions(rows=rows, steps=steps, joint=joint, penalty=penalty, costs=costs, seed=seed)
    ranking = methods.rank(opened, versions, names, options, devices.Towers(towers, device))
    found = {name: ranking.methods[name] for name in names}
    return RankedFields(
        methods={name: [Score(*pair) for pair in own.scores.items()] for name, own in found.items()},
        meanings={name: own.meaning for name, own in found.items()},
        penalties={name: own.penalty for name, own in found.items() if own.penalty},
        agreement=[pair for pair in ranking.agreement if pair.first in found and pair.second in found],
        split=ranking.split,
        rows=ranking.rows,
        report=report.add(opened, ranking),
    )
