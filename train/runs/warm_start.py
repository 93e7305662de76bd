"""Initialises a new network from an older run's weights (--warm-start), though ids and fields may have changed.

Embedding rows are matched by field and raw value, and a dense weight's inputs by field. A new value starts from its
field's rare row. A new field starts with no effect on the scores. A weight that does not fit starts at random.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.store.versions import Version
from ctrmill.train.data.fields import Fields, Ids
from ctrmill.train.embeddings.tables import Arrays, Table
from ctrmill.train.engine.network import Network
from ctrmill.train.layers.dense import Owners, field_axes, fields_of
from ctrmill.train.models import registry
from ctrmill.train.runs.checkpoints import Stored
from ctrmill.train.runs.inheritance import Inheritance, NothingFits
from ctrmill.train.runs.run import Run

Sources = dict[int, NDArray[np.intp]]  # for each axis over fields: each index's place in the older weight, or -1


def _align(old: Owners, new: Owners, kept: Collection[str]) -> NDArray[np.intp] | None:
    """Map each index of a new axis to the old one, by field, or to -1. None if a `kept` field's width has changed."""
    before, after = (defaultdict[frozenset[str], list[int]](list) for _ in range(2))
    for places, owners in ((before, old), (after, new)):
        for at, owner in enumerate(owners):
            places[frozenset(fields_of(owner))].append(at)
    sources = np.full(len(new), -1)
    for names, own in after.items():
        if all(name in kept for name in names - {""}):
            if len(before[names]) != len(own):
                return None
            sources[own] = before[names]
    return sources


def _sources(
    shape: Sequence[int], old: Any, new: Any, kept: Collection[str], grown: Collection[tuple[int, int]]
) -> Sources | None:
    """Map the weight `new` to the weight `old`, whose stored shape is `shape`. None if it does not fit.

    `kept` names the fields that both runs have. `grown` has the old and new sizes of outputs that have gained classes.
    """
    before, after = field_axes(old), field_axes(new)
    sizes = zip(shape, new.shape, strict=False)
    if before.keys() != after.keys() or len(shape) != len(new.shape):
        return None
    resized = {axis: pair for axis, pair in enumerate(sizes) if axis not in after and pair[0] != pair[1]}
    if any(axis < len(shape) - 1 or pair not in grown for axis, pair in resized.items()):
        return None
    found = {axis: sources for axis in after if (sources := _align(before[axis], after[axis], kept)) is not None}
    classes = {axis: np.r_[:there, [-1] * (here - there)] for axis, (there, here) in resized.items()}
    return found | classes if len(found) == len(after) else None


def _moved(value: NDArray[Any], start: NDArray[Any], sources: Sources) -> NDArray[Any]:
    """Copy the entries of the older `value` into their new places in `start`, and give that."""
    places = [
        own if (own := sources.get(axis)) is not None and len(own) == size else np.arange(size)
        for axis, size in enumerate(start.shape)  # row-wise optimiser state has no entry for each column
    ]
    start[np.ix_(*(own >= 0 for own in places))] = value[np.ix_(*(own[own >= 0] for own in places))]
    return start


@dataclass
class _WarmStart:
    network: Network
    stored: Stored
    inheritance: Inheritance
    values: int = 0  # ids of the largest table, and how many of them had a row of their own in the older run
    known: int = 0

    @property
    def fields(self) -> Fields:
        return self.network.model.fields

    @property
    def added(self) -> list[str]:
        return [name for name in self.fields.names if name not in self.inheritance.kept]

    def misfits(self, old: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Sources]]:
        """Return, by name, why each table or weight cannot be loaded; and the `Sources` of each weight that can."""
        reasons, sources = {}, {}
        classes = ((self.stored.fields.classes.get(name, ()), now) for name, now in self.fields.classes.items())
        grown = {(len(then), len(now)) for then, now in classes if now[: len(then)] == then}  # an output may gain these
        for name, table in self.network.tables.items():
            if name not in self.stored.ids:
                reasons[name] = "not in that run"
            elif (dim := self.stored.array(f"{name}.weights.0").shape[1]) != table.spec.dim:
                reasons[name] = f"[{dim}] there, [{table.spec.dim}] here"
        for name, weight in self.network.weights.items():
            if name not in old:
                reasons[name] = "not in that run"
                continue
            shape = self.stored.array(f"{name}.weights").shape
            if (found := _sources(shape, old[name], weight, self.inheritance.kept, grown)) is not None:
                sources[name] = found
            elif shape == tuple(weight.shape):
                reasons[name] = "over other fields there"
            else:
                reasons[name] = f"{list(shape)} there, {list(weight.shape)} here"
        return reasons, sources

    def silenced(self, weight: Any) -> NDArray[Any]:
        """Give a weight's starting values, with zeros for new fields' inputs, so that they change no score yet."""
        fields, start = self.fields, weight.numpy()
        loud = {name for name in self.added if name not in fields.categorical or self._inherited_as(name)}
        if owners := field_axes(weight).get(0):
            start[[not loud.isdisjoint(fields_of(owner)) for owner in owners]] = 0
        return np.asarray(start)

    def _inherited_as(self, name: str) -> str | None:
        """Name the field, or one that shares its ids, if the older run has it unchanged."""
        shares = self.fields.shares
        owner = shares.get(name, name)
        sharing = (owner, *(each for each in shares if shares[each] == owner))
        return next((each for each in sharing if each in self.inheritance.kept), None)

    def _old_ids(self, ids: Ids) -> tuple[Ids, NDArray[np.bool_]]:
        """Map each id to the older one that it starts from, or -1; and tell whether that stands for the same value."""
        id_map, limit = self.inheritance.ids, self.stored.fields.ids
        if id_map.one_numbering and ids.max() < limit:
            return ids, np.ones(len(ids), bool)
        names, owners = list(self.fields.ranges), self.fields.owners_of(ids)
        if id_map.one_numbering:  # the ids that were added are of values, and no vocabulary need be read
            rare = {each.name: each.rare_id or 0 for each in self.inheritance.newest.manifest.fields}
            return np.where(ids < limit, ids, np.array([rare[name] for name in names])[owners]), ids < limit
        sources, same = np.full(len(ids), -1), np.zeros(len(ids), bool)
        for owner in np.unique(owners):
            if name := self._inherited_as(names[owner]):
                sources[owners == owner], same[owners == owner] = id_map.field(name)(ids[owners == owner])
        return sources, same

    def rows(self, table: Table, parts: list[str], rows: Ids) -> Arrays:
        """Give the starting values of these table rows, for each array in `parts`: "weights", then optimiser slots."""
        network, old = self.network, self.stored.ids[table.spec.name]
        sources, same = self._old_ids(table.spec.ids.ids_of(rows))
        found = old.rows_of(sources) >= 0
        arrays = self.stored.current(table.spec.name, np.where(found, sources, old.ranges[0][0]), parts)
        if not found.all():  # a new field's rows are zeros, and those of a field that is new to this table are random
            random = table.random_rows(network.settings.seed, rows)["weights"] * (sources >= 0)[:, None]
            arrays["weights"][~found] = random[~found]
        for part in parts[1:]:  # a new id has seen no gradient, and the rare row's many would hold it back
            arrays[part] = arrays[part] * (same & found)[:, None]
        if table is max(network.tables.values(), key=lambda each: each.spec.rows):
            self.values, self.known = self.values + len(rows), self.known + int((same & found).sum())
        return arrays | ({"clock": np.tile(network.now, (len(rows), 1))} if "clock" in table.layout else {})

    def report(self, old: Collection[str], fresh: Mapping[str, str], carried: bool) -> None:
        network, inheritance, log = self.network, self.inheritance, terminal.log
        ours, state = [*network.tables, *network.weights], "with" if carried else "without"
        news = f" {self.values - self.known:,} new ids start from their fields' rare rows." * (self.values > self.known)
        log.info(
            f"Loaded {len(ours) - len(fresh)} weights from {inheritance.older.folder}, {state} optimiser state, "
            f"and kept the rows of {self.known:,} of {self.values:,} ids.{news}"
        )
        new = [name for name in self.added if name not in inheritance.changed]
        gone = [name for name in self.stored.fields.names if name not in self.fields.schema.fields]
        idle = [name for name in network.model.trainable_names if name in fresh and name not in network.trained]
        for tell, text, names in (
            (log.info, "New fields, which have no effect at first", new),
            (log.info, "Fields that are gone", gone),
            (log.info, "Numbers that keep that run's scaling", list(inheritance.rescaled)),
            (log.warning, "Fields whose transform or scale changed, and that start anew", sorted(inheritance.changed)),
            (log.warning, "Not loaded", [f"{name} ({reason})" for name, reason in fresh.items()]),
            (log.warning, "Neither loaded nor trainable, so left at random", idle),
            (log.warning, "This model has no place for", [name for name in old if name not in ours]),
        ):
            if names:
                tell(f"{text}: {', '.join(names)}.")


def warm_start(network: Network, run: Run, newest: Version) -> Stored:
    """Load into `network` what fits of the run's best checkpoint, and return that checkpoint.

    `newest` is the latest version that `network` will train on. Optimiser state is loaded only if all weights fit and
    the optimisers are the same. Raises `NothingFits` if no weight or no field can be carried over.
    """
    if not run.best.arrays:
        raise NothingFits(f"{run.folder} is a run of {run.architecture}, which has no weights. Leave out --warm-start.")
    stored, new = Stored(run, run.best), network.model
    start = _WarmStart(network, stored, Inheritance(run, newest))
    names = [name.removesuffix(".weights") for name in stored.checkpoint.arrays if name.endswith(".weights")]
    # Only our own models know which field each input of a layer comes from, and a user's code may have changed.
    own = stored.settings.architecture in registry.BUILT_IN
    built = registry.build(stored.settings, stored.fields).named_weights if own else {}
    fresh, sources = start.misfits({name: built.get(name) for name in names if name not in stored.ids})
    if len(fresh) == len(network.tables) + len(network.weights) or len(start.added) == len(new.fields.names):
        raise NothingFits(
            f"No weight of {run.folder} fits this model. Use its settings and its fields, or leave out --warm-start."
        )
    if not own and (start.added or stored.fields.names != new.fields.names):
        terminal.log.warning("The fields differ from that run's, and a plug-in's layers are matched by shape alone.")
    wanted = {f"{name}.{part}" for name, table in network.tables.items() for part in table.layout if part != "clock"}
    # Optimiser state shares one step count, so it is taken whole or not at all.
    alike = all(getattr(stored.settings, key) == getattr(new.settings, key) for key in ("optimizer", "table_optimizer"))
    if carry := alike and not fresh and wanted | set(network.dense()) <= set(stored.checkpoint.arrays):
        network.now = np.array(stored.checkpoint.now)

    for array, variable in network.dense().items():
        name, _, part = array.rpartition(".")
        if name in sources and (carry or part == "weights"):
            blank = start.silenced(network.weights[name]) if part == "weights" else variable.numpy()
            older = stored.current_array(array)
            network.assign(array, _moved(older, blank, sources[name]) if sources[name] else older)
    for name, table in network.tables.items():
        parts = [part for part in table.layout if part == "weights" or (carry and part != "clock")]
        if name not in fresh:
            table.fill(partial(start.rows, table, parts))
        elif not set(table.spec.fields or new.fields.names) <= set(start.added):
            table.randomise(new.settings.seed)
    start.report(names, fresh, carry)
    return stored
