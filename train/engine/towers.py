"""The devices that train together, and the two things that they do as one: sum and gather.

Every tower runs the same function, on variables of its own. Nothing else in the trainer knows whether the others are
logical CPUs, GPUs, or on other hosts.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import CtrmillError, UsageError

T = TypeVar("T")

CPU_DEVICES = 8  # made at the start, as TensorFlow cannot add any later. They share one thread pool and cost nothing
MAX_TOWERS = 256


def reserve_cpu_devices(count: int = CPU_DEVICES) -> None:
    with suppress(RuntimeError):  # TensorFlow has started already, with whatever it was given
        devices = [tf.config.LogicalDeviceConfiguration()] * max(count, CPU_DEVICES)
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)


def _local_strategy(count: int | None) -> Any:
    if count is not None and not (isinstance(count, Integral) and 1 <= count <= MAX_TOWERS):
        raise UsageError(f"--towers must be from 1 to {MAX_TOWERS}, not {count!r}.")
    reserve_cpu_devices(count or 1)
    gpus = tf.config.list_logical_devices("GPU")
    devices = [device.name for device in gpus or tf.config.list_logical_devices("CPU")]
    count = count or len(gpus) or 1
    if count > len(devices):
        raise UsageError(
            f"--towers is {count}, but there are {len(gpus)} GPUs. Ask for fewer."
            if gpus
            else f"{count} towers need {count} logical CPUs, and TensorFlow was started with {len(devices)}. "
            "Call ctrmill before any other use of TensorFlow in this process."
        )
    if count == 1:
        return tf.distribute.OneDeviceStrategy(devices[0])
    return tf.distribute.MirroredStrategy(devices[:count], None if gpus else tf.distribute.ReductionToOneDevice())


def in_cluster() -> bool:
    return bool(os.environ.get("TF_CONFIG"))


def _require_member(config: str) -> None:
    """Given a mistyped key or another role, TensorFlow would let each host train alone."""
    with suppress(ValueError, LookupError, TypeError):
        cluster, task = (json.loads(config)[key] for key in ("cluster", "task"))
        hosts = cluster[task["type"]]
        if task["type"] in ("chief", "worker") and isinstance(hosts, list) and 0 <= int(task["index"]) < len(hosts):
            return
    raise UsageError(
        f"TF_CONFIG does not name this host as one of a cluster's workers: {config:.300}. Unset it, or write it as "
        '{"cluster": {"worker": ["first:2222", "second:2222"]}, "task": {"type": "worker", "index": 0}}.'
    )


@cache
def _cluster_strategy() -> Any:
    """A process joins its cluster once."""
    _require_member(os.environ["TF_CONFIG"])
    terminal.log.info("Waiting for the hosts in TF_CONFIG.")
    try:
        # No `timeout_seconds`: TensorFlow would keep a sleeping thread for each collective until that time is up.
        return tf.distribute.MultiWorkerMirroredStrategy()
    except (ValueError, TypeError, RuntimeError, tf.errors.OpError) as error:
        raise UsageError(f"Cannot join the cluster in TF_CONFIG: {error}. Mend it, or unset it for one host.") from None


class Towers:
    def __init__(self, count: int | None = None, *, cluster: bool = False) -> None:
        """`count` towers on this host; or, with `cluster`, those of all the hosts in TF_CONFIG if that is set."""
        # Recent GPUs would otherwise round float32 products to 10 bits, and disagree with an export served on a CPU.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        self._strategy = _cluster_strategy() if cluster and in_cluster() else _local_strategy(count)
        self.count: int = self._strategy.num_replicas_in_sync
        if count not in (None, self.count):
            raise UsageError(f"--towers is {count}, but the hosts in TF_CONFIG have {self.count} in all. Leave it out.")
        ranks = self._strategy.experimental_distribute_values_from_function(
            lambda place: place.replica_id_in_sync_group
        )
        self.ranks: tuple[int, ...] = self._strategy.experimental_local_results(ranks)  # of this host's towers
        self.devices: dict[int, str] = dict(zip(self.ranks, self._strategy.extended.worker_devices, strict=True))

    @property
    def chief(self) -> bool:
        """Whether this host is the one that writes what all share."""
        return 0 in self.ranks

    def run(self, work: Callable[[int], T]) -> T:
        """Trace `work(rank)` for each tower of this host, inside a `tf.function`. Gives the first tower's result."""
        results = {}

        def on_tower() -> None:
            rank = int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
            results[rank] = work(rank)

        self._strategy.run(on_tower)
        return results[self.ranks[0]]

    @staticmethod
    def total(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Within `run`: each float32 tensor summed over the towers, all in one exchange. Gradients pass through it."""
        context = tf.distribute.get_replica_context()
        if context.num_replicas_in_sync == 1:
            return list(tensors)
        flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
        summed = context.all_reduce("SUM", flat)
        pieces = tf.split(summed, [tf.size(tensor) for tensor in tensors])
        return [tf.reshape(piece, tf.shape(tensor)) for piece, tensor in zip(pieces, tensors, strict=True)]

    def gather(self, tensor: tf.Tensor) -> tf.Tensor:
        """Within `run`: the towers' rows, end to end in rank order."""
        return tensor if self.count == 1 else tf.distribute.get_replica_context().all_gather(tensor, 0)

    def meet(self) -> None:
        """Wait for the other hosts."""
        if self.count > len(self.ranks):
            self._strategy.reduce("SUM", self._strategy.run(lambda: tf.ones([])), axis=None).numpy()

    def agree(self, *facts: object) -> None:
        """Like `meet`. Each host works out every step for itself, so with other `facts` it would drift off unseen."""
        if self.count > len(self.ranks):
            own = np.frombuffer(hashlib.sha256(repr(facts).encode()).digest(), np.uint8).astype(np.float32)
            summed = self._strategy.reduce("SUM", self._strategy.run(lambda: tf.constant(own)), axis=None)
            if (summed.numpy() != own * self.count).any():
                raise UsageError(
                    "The hosts differ in their data, settings, flags or last checkpoint. Run the same command on "
                    "each, with one dataset version and one shared --out."
                )

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Put into words the two ways in which sound code fails on the towers."""
        try:
            yield
        except tf.errors.ResourceExhaustedError as error:
            raise UsageError("A tower ran out of memory. Lower --batch-size, or use --shard-tables.") from error
        except tf.errors.OpError as error:
            if self.count == len(self.ranks):
                raise
            raise CtrmillError(
                "Lost contact with another host. Start all hosts again with --resume to go on from the last "
                f"checkpoint. TensorFlow said: {error.message.strip()[-300:]}"
            ) from error
