"""What a model's weights and optimiser state need, worked out before any table is allocated."""

import math
from collections.abc import Mapping

from tensorflow.python.client import device_lib

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.machine import available_bytes
from ctrmill.train.embeddings.optimizers import Rule
from ctrmill.train.embeddings.tables import row_layout
from ctrmill.train.engine.towers import Towers
from ctrmill.train.models.base import Model

USABLE = 0.9  # the rest is for batches and activations


def tower_bytes(
    model: Model, rules: Mapping[str, Rule | None], slots: Mapping[str, Mapping[str, tuple[int, ...]]], shards: int
) -> int:
    dense = [weight.shape for weight in model.weights] + [shape for own in slots.values() for shape in own.values()]
    return 4 * sum(map(math.prod, dense)) + sum(
        -(-spec.rows // shards) * width * dtype.itemsize
        for spec in model.tables
        for width, dtype in row_layout(spec, rules[spec.name], model.settings.table_l2).values()
    )


def _room(towers: Towers) -> int:
    if "GPU" in towers.devices[towers.ranks[0]]:
        return int(min(each.memory_limit for each in device_lib.list_local_devices() if each.device_type == "GPU"))
    return available_bytes() // len(towers.ranks)  # logical CPUs share the host's memory


def require_batch(model: Model, rows: int, towers: Towers) -> None:
    """Refuse a batch that surely cannot fit: this counts only each layer's inputs, and their gradients."""
    columns = sum(weight.shape[0] for name, weight in model.parameters.items() if name.endswith(".kernel"))
    need = 8 * max(columns, len(model.shape.fields)) * -(-rows // towers.count)
    if need > (room := _room(towers)):
        raise UsageError(
            f"A batch of {rows:,} rows takes over {terminal.size(need)} on a tower, which has room for "
            f"{terminal.size(room)}. Lower --batch-size."
        )


def require(each: int, towers: Towers, announce: bool) -> None:
    """Refuse a model that needs `each` bytes on every tower, if they do not have them."""
    room = _room(towers)
    need = f"Weights and optimiser state take {terminal.size(each)} on " + (
        f"each of {towers.count} towers" if towers.count > 1 else "1 tower"
    )
    if each > USABLE * room:
        raise UsageError(
            f"{need}, and a tower has room for {terminal.size(int(USABLE * room))}. Use --shard-tables, "
            "--set table_optimizer=rowwise-adagrad, a smaller width, or prepare with a higher --min-count."
        )
    if announce:
        terminal.log.info("%s.", need)
