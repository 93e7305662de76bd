"""Warm starts: load into a new network what an older run has for it.

Table rows follow their ids, so tables may grow with a child version and shrink as fields are dropped. A dense weight
loses the indices of dropped fields, and is loaded if its shape then fits.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.store.manifest import Manifest
from ctrmill.train import models
from ctrmill.train.data.shape import Ids, Shape
from ctrmill.train.embeddings.tables import Arrays, Table
from ctrmill.train.engine.network import Network
from ctrmill.train.models.base import Model
from ctrmill.train.runs.checkpoints import Stored
from ctrmill.train.runs.run import Run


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


def warm_start(network: Network, run: Run, manifest: Manifest) -> None:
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

    known = run.encoding.manifest.ids
    grown = sum(max(0, stop - max(start, known)) for start, stop in new.shape.ranges)
    news = f" {grown:,} new ids start from their fields' rare rows." if grown else ""
    state = "with" if carry else "without"
    terminal.log.info("Loaded %d weights from %s, %s optimiser state.%s", len(loaded), run.folder, state, news)
    if fresh:
        terminal.log.warning("Not loaded: %s.", ", ".join(f"{name} ({reason})" for name, reason in fresh.items()))
    learnable = (*network.tables, *(weight.name for weight in new.trainable_weights))
    if idle := [name for name in learnable if name in fresh and name not in network.trained]:
        terminal.log.warning("Neither loaded nor trainable, so left at random: %s.", ", ".join(idle))
    if unused := [
        name for name in (*(spec.name for spec in old.tables), *old.parameters) if name not in (*loaded, *fresh)
    ]:
        terminal.log.warning("This model has no place for: %s.", ", ".join(unused))
