"""What a model's weights and optimiser state need, worked out before any table is allocated."""

import math
from collections.abc import Mapping

from tensorflow.python.client import device_lib

from ctrmill.formats import terminal
from ctrmill.formats.errors import UsageError
from ctrmill.formats.machine import available_bytes
from ctrmill.train.models.base import Model
from ctrmill.train.optimizers import Rule
from ctrmill.train.tables import row_layout
from ctrmill.train.towers import Towers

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


def require(each: int, towers: Towers, announce: bool) -> None:
    """Refuse a model that needs `each` bytes on every tower, if they do not have them."""
    local = len(towers.ranks)
    if "GPU" in towers.devices[towers.ranks[0]]:
        room = min(device.memory_limit for device in device_lib.list_local_devices() if device.device_type == "GPU")
    else:
        room = available_bytes() // local  # logical CPUs share the host's memory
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
