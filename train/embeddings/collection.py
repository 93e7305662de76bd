"""Places a model's embedding tables on their devices, and groups those that can share a lookup."""

from collections.abc import Mapping, Sequence

from ctrmill.train.devices.collectives import Group
from ctrmill.train.devices.towers import Towers
from ctrmill.train.embeddings.lookups import Lookup
from ctrmill.train.embeddings.optimizers import Rule
from ctrmill.train.embeddings.tables import Table, TableSpec, row_layout


def holders(spec: TableSpec, towers: Towers) -> Group:
    return towers.hosts.group if spec.device == "cpu" else towers.group


def bytes_on_holder(spec: TableSpec, towers: Towers, shard: bool, rule: Rule | None, l2: float) -> int:
    rows = -(-spec.rows // (holders(spec, towers).size if shard else 1))
    return sum(rows * width * dtype.size for width, dtype in row_layout(spec, rule, l2).values())


class EmbeddingCollection:
    def __init__(
        self, specs: Sequence[TableSpec], towers: Towers, shard: bool, rules: Mapping[str, Rule], l2: float
    ) -> None:
        """Allocate each table on its devices. One that has no entry in `rules` is frozen."""
        self.tables: dict[str, Table] = {}
        alike: dict[object, list[Table]] = {}
        for spec in specs:
            group = holders(spec, towers)
            table = Table(spec, group.devices, group.size if shard else 1, rules.get(spec.name), l2)
            self.tables[spec.name] = table
            alike.setdefault((spec.inputs, spec.ids, spec.device), []).append(table)
        self.lookups: list[Lookup] = []
        for tables in alike.values():
            on_cpu = tables[0].spec.device == "cpu"
            holder_of = {rank: towers.hosts.index if on_cpu else rank for rank in towers.ranks}
            self.lookups.append(Lookup(tables, holders(tables[0].spec, towers), holder_of))
