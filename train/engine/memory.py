"""Checks that a model's weights, optimiser state and batch fit in memory, before any table is allocated."""

import math
from collections.abc import Mapping

from tensorflow.python.client import device_lib

from ctrmill.formats.core import terminal
from ctrmill.formats.core.compute.machine import available_bytes
from ctrmill.formats.core.errors import UsageError
from ctrmill.train.devices.towers import Towers
from ctrmill.train.embeddings.optimizers import Rule
from ctrmill.train.embeddings.tables import row_layout
from ctrmill.train.models.base import BaseModel

USABLE = 0.9  # the rest is for batches and activations
_TO_TRAIN = (
    "Use --shard-tables, or --set table_optimizer=rowwise-adagrad, table_dtype=bfloat16, table_device=cpu or a smaller "
    "embedding_dim; or prepare with a higher --min-count"
)
_TO_SCORE = "Use a machine with more memory. To score on the CPU of one with GPUs, set CUDA_VISIBLE_DEVICES="


def _free_bytes(towers: Towers, taken: int = 0) -> int:
    """The memory that each tower has, once `taken` bytes of the host's memory are in use."""
    if towers.on_gpu:
        own = tuple(towers.devices.values())  # the host may have other GPUs, which are smaller or busy
        found = device_lib.list_local_devices()
        return int(min(each.memory_limit for each in found if any(name.endswith(each.name) for name in own)))
    return (available_bytes() - taken) // len(towers.ranks)  # logical CPUs share the host's memory


def require_batch(model: BaseModel, rows: int, towers: Towers) -> None:
    """Refuse a batch that surely cannot fit: this counts only each layer's inputs, and their gradients."""
    columns = sum(weight.shape[0] for name, weight in model.named_weights.items() if name.endswith(".kernel"))
    need = 8 * max(columns, len(model.fields.names)) * -(-rows // towers.count)
    if need > (room := _free_bytes(towers)):
        raise UsageError(
            f"A batch of {rows:,} rows takes over {terminal.size(need)} on a tower, which has room for "
            f"{terminal.size(room)}. Lower --batch-size."
        )


def require(
    model: BaseModel,
    towers: Towers,
    shard: bool,
    rules: Mapping[str, Rule],
    slots: Mapping[str, Mapping[str, tuple[int, ...]]],
    announce: bool,
) -> None:
    """Refuse a model that does not fit. `rules` are those of the trained tables, and `slots` the other weights'."""
    dense = [weight.shape for weight in model.weights] + [shape for own in slots.values() for shape in own.values()]
    need = {"tower": 4 * sum(map(math.prod, dense)), "cpu": 0}
    for spec in model.table_specs:
        rows = -(-spec.rows // (towers.holders(spec.device).size if shard else 1))
        layout = row_layout(spec, rules.get(spec.name), model.settings.table_l2)
        need[spec.device] += sum(rows * width * dtype.size for width, dtype in layout.values())
    each = f"each of {towers.count} towers" if towers.count > 1 else "1 tower"
    words = f"Weights and optimiser state take {terminal.size(need['tower'])} on {each}"
    words += f", and {terminal.size(need['cpu'])} of the host's memory" if need["cpu"] else ""
    for place, own, room in (
        ("the host", "cpu", available_bytes()),
        ("a tower", "tower", _free_bytes(towers, need["cpu"])),
    ):
        if need[own] > USABLE * room:
            advice = _TO_TRAIN if rules or slots else _TO_SCORE
            raise UsageError(f"{words}, and {place} has room for {terminal.size(int(USABLE * room))}. {advice}.")
    if announce:
        terminal.log.info("%s.", words)
