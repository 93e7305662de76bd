"""Decides which fields of a warm start's data keep the older run's weights, and which start anew."""

from dataclasses import dataclass
from functools import cached_property

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.store.id_map import IdMap
from ctrmill.formats.store.versions import Version
from ctrmill.train.runs.run import Run

MAX_RESCALING = 2  # a number whose spread has changed by more, or whose mean has moved by as many spreads, is another


class NothingFits(UsageError):
    """The older run has no weight that the new model can start from."""


@dataclass(frozen=True)
class Inheritance:
    older: Run
    newest: Version

    @cached_property
    def ids(self) -> IdMap:
        """From the new ids to the older run's."""
        return IdMap(self.newest, self.older.encoding)

    @cached_property
    def _scalings(self) -> dict[str, tuple[float, float]]:
        """For each number that both have: the factor and the offset that put it on the scale of the older weights."""
        here, there = self.newest.manifest.statistics, self.older.encoding.manifest.statistics
        before, found = self.older.record.fields, {}
        for name in {*self.newest.manifest.schema.dense} & {*before.numeric} - self.ids.changed:
            (shift, scale), (old_shift, old_scale) = (
                (side.get(name, {}).get("shift", 0.0), side.get(name, {}).get("scale", 1.0)) for side in (here, there)
            )
            factor, offset = before.rescaled.get(name, (1.0, 0.0))
            found[name] = factor * scale / old_scale, factor * (shift - old_shift) / old_scale + offset
        return found

    @cached_property
    def changed(self) -> set[str]:
        """The fields whose name is the same but whose meaning or scale is not, and so start anew."""
        scalings, most = self._scalings.items(), MAX_RESCALING
        far = {name for name, (factor, offset) in scalings if not (1 / most <= factor <= most and abs(offset) <= most)}
        return (self.ids.changed | far) & {*self.older.record.fields.names}

    @property
    def rescaled(self) -> dict[str, tuple[float, float]]:
        """For `Fields.rescaled`: the kept numbers that the two runs scale differently, with a factor and an offset."""
        return {name: own for name, own in sorted(self._scalings.items()) if name not in self.changed and own != (1, 0)}

    @cached_property
    def kept(self) -> set[str]:
        """The fields that both runs have, unchanged, and whose weights are loaded."""
        return {*self.older.record.fields.names} & {*self.newest.manifest.schema.fields} - self.changed
