"""Warm starts: load into a new network what an older run has for it.

Table rows follow their ids, so tables may grow with a child version and shrink as fields are dropped. A dense weight
loses the indices of dropped fields, and is loaded if its shape then fits.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.errors import UsageError
from ctrmill.formats.manifest import Manifest
from ctrmill.train import models
from ctrmill.train.checkpoints import Stored
from ctrmill.train.models.base import Model
from ctrmill.train.network import Network
from ctrmill.train.run import Run
from ctrmill.train.shape import Ids, Shape
from ctrmill.train.tables import Arrays, Table


@dataclass(frozen=True)
class Transfer:
    loaded: list[str]
    fresh: dict[str, str]  # weights that start anew, each with the reason
    unused: list[str]  # of the older run
    new_ids: int
    optimizer_state: bool


class _Ancestry:
    """Which of the older table's rows each new row starts from: its own id's, or else its field's rare id's."""

    def __init__(self, old: Shape, new: Shape, manifest: Manifest) -> None:
        self._old, self._new = old, new
        spans = sorted((start, field.rare_id) for field in manifest.fields for start, _ in field.ranges)
        self._starts = np.array([start for start, _ in spans], np.int64)
        self._rare = np.array([-1 if rare is None else rare for _, rare in spans], np.int64)

    def __call__(self, rows: Ids) -> tuple[Ids, NDArray[np.bool_]]:
        """The older rows, and whether each is the same id's."""
        ids = self._new.ids_of(rows)
        known = self._old.holds(ids)
        if not known.all():
            ids = np.where(known, ids, self._rare[np.searchsorted(self._starts, ids, side="right") - 1])
        return self._old.rows_of(ids), known


def _cut(name: str, value: NDArray[Any], old: Model, new: Model) -> NDArray[Any]:
    for axis, owners in old.owners[name].items():
        if value.shape[axis] == len(owners):  # row-wise optimiser state has no entry for each column
            value = value.compress([owner not in new.shape.dropped for owner in owners], axis)
    return value


def _misfits(stored: Stored, old: Model, new: Model) -> dict[str, str]:
    before = {spec.name: (spec.width,) for spec in old.tables}
    before |= {name: _cut(name, stored.array(f"{name}.weights"), old, new).shape for name in old.parameters}
    after = {spec.name: (spec.width,) for spec in new.tables}
    after |= {name: tuple(weight.shape) for name, weight in new.parameters.items()}
    reasons = {}
    for name, shape in after.items():
        if name not in before:
            reasons[name] = "not in that run"
        elif before[name] != shape:
            reasons[name] = f"{list(before[name])} there, {list(shape)} here"
        elif name in new.parameters and _owners(old, name, new) != new.owners[name]:
            reasons[name] = "over other fields there"
    return reasons


def _owners(old: Model, name: str, new: Model) -> dict[int, tuple[str, ...]]:
    return {axis: new.shape.kept(owners) for axis, owners in old.owners[name].items()}


def _rows(stored: Stored, table: Table, parts: list[str], ancestry: _Ancestry, now: NDArray[Any], rows: Ids) -> Arrays:
    sources, known = ancestry(rows)
    arrays = stored.current(table.spec.name, sources, parts)
    for part in parts[1:]:  # a new id has seen no gradient, and the rare row's many would hold it back
        arrays[part] = arrays[part] * known[:, None]
    return arrays | ({"clock": np.tile(now, (len(rows), 1))} if "clock" in table.layout else {})


def warm_start(network: Network, run: Run, manifest: Manifest) -> Transfer:
    """Set every weight of `network`, whose data has `manifest`: from the run's best model if it fits, or at random."""
    stored, new = Stored(run, run.best), network.model
    old = models.build(stored.settings, stored.shape)
    fresh = _misfits(stored, old, new)
    loaded = [name for name in (*network.tables, *new.parameters) if name not in fresh]
    if not loaded:
        raise UsageError(f"No weight of {run.folder} fits this model. Use its settings, or leave out --warm-start.")
    dense = network.dense(network.towers.ranks[0])
    wanted = {f"{name}.{part}" for name, table in network.tables.items() for part in table.layout if part != "clock"}
    # Optimiser state shares one step count, so it is taken whole or not at all.
    same_rules = all(
        getattr(old.settings, key) == getattr(new.settings, key) for key in ("optimizer", "table_optimizer")
    )
    carry = same_rules and not fresh and wanted | set(dense) <= set(stored.checkpoint.arrays)
    if carry:
        network.now = np.array(stored.checkpoint.now)

    for array in dense:
        name, _, part = array.rpartition(".")
        if name in loaded and (carry or part == "weights"):
            network.assign(array, _cut(name, stored.array(array), old, new))
    ancestry = _Ancestry(stored.shape, new.shape, manifest)
    for name, table in network.tables.items():
        parts = [part for part in table.layout if part == "weights" or (carry and part != "clock")]
        if name in fresh:
            table.randomise(new.settings.seed)
        else:
            table.fill(partial(_rows, stored, table, parts, ancestry, network.now))

    old_names = [spec.name for spec in old.tables] + list(old.parameters)
    new_ids = (
        sum(max(0, stop - max(start, stored.shape.ranges[-1][1])) for start, stop in new.shape.ranges)
        if stored.shape.ranges
        else 0
    )
    return Transfer(loaded, fresh, [name for name in old_names if name not in (*loaded, *fresh)], new_ids, carry)
