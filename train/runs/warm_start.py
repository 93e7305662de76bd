"""Warm starts: load into a new network what an older run has for it.

Table rows follow their ids, so tables may grow with a child version and shrink as fields are dropped. A dense weight
loses the indices of dropped fields, and is loaded if its shape then fits.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.store.manifest import Manifest
from ctrmill.train.data.fields import Ids
from ctrmill.train.embeddings.tables import Arrays, Table
from ctrmill.train.engine.network import Network
from ctrmill.train.layers.dense import Owners, field_axes, survives
from ctrmill.train.models import registry
from ctrmill.train.models.base import BaseModel
from ctrmill.train.runs.checkpoints import Stored
from ctrmill.train.runs.run import Run


def _cut(value: NDArray[Any], old_weight: Any, new: BaseModel) -> NDArray[Any]:
    for axis, owners in field_axes(old_weight).items():
        if value.shape[axis] == len(owners):  # row-wise optimiser state has no entry for each column
            value = value.compress([survives(owner, new.fields.dropped) for owner in owners], axis)
    return value


def _kept_axes(old_weight: Any, new: BaseModel) -> dict[int, Owners]:
    axes, dropped = field_axes(old_weight), new.fields.dropped
    return {axis: tuple(owner for owner in owners if survives(owner, dropped)) for axis, owners in axes.items()}


def _misfits(stored: Stored, old: Mapping[str, Any], network: Network) -> dict[str, str]:
    """The network's tables and weights that the checkpoint has nothing for, each with the reason."""
    before = {name: stored.array(f"{name}.weights.0").shape[1:] for name in stored.ids}
    before |= {name: _cut(stored.array(f"{name}.weights"), weight, network.model).shape for name, weight in old.items()}
    after = {name: (table.spec.dim,) for name, table in network.tables.items()}
    after |= {name: tuple(weight.shape) for name, weight in network.weights.items()}
    reasons = {}
    for name, shape in after.items():
        if name not in before or (name in old) != (name in network.weights):
            reasons[name] = "not in that run"
        elif before[name] != shape:
            reasons[name] = f"{list(before[name])} there, {list(shape)} here"
        elif name in old and _kept_axes(old[name], network.model) != field_axes(network.weights[name]):
            reasons[name] = "over other fields there"
    return reasons


def _rows(stored: Stored, network: Network, table: Table, parts: list[str], rare: Ids, rows: Ids) -> Arrays:
    """A row starts from its own id's, or else its field's `rare` id's, or else at random."""
    ids, old = table.spec.ids.ids_of(rows), stored.ids[table.spec.name]
    known = old.rows_of(ids) >= 0
    sources = ids if known.all() else np.where(known, ids, rare[network.model.fields.owners_of(ids)])
    found = old.rows_of(sources) >= 0
    arrays = stored.current(table.spec.name, np.where(found, sources, old.ranges[0][0]), parts)
    if not found.all():
        arrays["weights"][~found] = table.random_rows(network.settings.seed, rows)["weights"][~found]
    for part in parts[1:]:  # a new id has seen no gradient, and the rare row's many would hold it back
        arrays[part] = arrays[part] * known[:, None]
    return arrays | ({"clock": np.tile(network.now, (len(rows), 1))} if "clock" in table.layout else {})


def _report(network: Network, run: Run, old: Sequence[str], fresh: Mapping[str, str], carried: bool) -> None:
    model, known, ours = network.model, run.encoding.manifest.ids, [*network.tables, *network.weights]
    spans = model.fields.id_ranges(model.fields.categorical).ranges
    grown = sum(max(0, stop - max(start, known)) for start, stop in spans)
    news = f" {grown:,} new ids start from their fields' rare rows." if grown else ""
    state = "with" if carried else "without"
    terminal.log.info(
        "Loaded %d weights from %s, %s optimiser state.%s", len(ours) - len(fresh), run.folder, state, news
    )
    if fresh:
        terminal.log.warning("Not loaded: %s.", ", ".join(f"{name} ({reason})" for name, reason in fresh.items()))
    if idle := [name for name in model.trainable_names if name in fresh and name not in network.trained]:
        terminal.log.warning("Neither loaded nor trainable, so left at random: %s.", ", ".join(idle))
    if unused := [name for name in old if name not in ours]:
        terminal.log.warning("This model has no place for: %s.", ", ".join(unused))


def warm_start(network: Network, run: Run, manifest: Manifest) -> Stored:
    """Set every weight of `network`, whose data has `manifest`: from the run's best model if it fits, or at random."""
    stored, new = Stored(run, run.best), network.model
    names = [name.removesuffix(".weights") for name in stored.checkpoint.arrays if name.endswith(".weights")]
    # Only our own models know which field each input of a layer comes from, and a user's code may have changed.
    own = stored.settings.architecture in registry.BUILT_IN
    built = registry.build(stored.settings, stored.fields).named_weights if own else {}
    old = {name: built.get(name) for name in names if name not in stored.ids}
    fresh = _misfits(stored, old, network)
    if len(fresh) == len(network.tables) + len(network.weights):
        raise UsageError(f"No weight of {run.folder} fits this model. Use its settings, or leave out --warm-start.")
    wanted = {f"{name}.{part}" for name, table in network.tables.items() for part in table.layout if part != "clock"}
    # Optimiser state shares one step count, so it is taken whole or not at all.
    alike = all(getattr(stored.settings, key) == getattr(new.settings, key) for key in ("optimizer", "table_optimizer"))
    if carry := alike and not fresh and wanted | set(network.dense()) <= set(stored.checkpoint.arrays):
        network.now = np.array(stored.checkpoint.now)

    for array in network.dense():
        name, _, part = array.rpartition(".")
        if name not in fresh and (carry or part == "weights"):
            network.assign(array, _cut(stored.array(array), old[name], new))
    rare = np.array([-1 if each.rare_id is None else each.rare_id for each in manifest.fields if each.ranges], np.int64)
    for name, table in network.tables.items():
        parts = [part for part in table.layout if part == "weights" or (carry and part != "clock")]
        if name in fresh:
            table.randomise(new.settings.seed)
        else:
            table.fill(partial(_rows, stored, network, table, parts, rare))
    _report(network, run, names, fresh, carry)
    return stored
