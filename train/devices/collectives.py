"""All-reduce and all-to-all among a group of devices, through NCCL or TensorFlow's own transport.

Every member must make the same calls in the same order, with tensors of the same size.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from ctrmill.formats.core.errors import CtrmillError, UsageError

# Without NCCL, TensorFlow keys a block by its two ranks' digits. In one process, "1" + "11" would meet "11" + "1".
_MOST_WITHOUT_NCCL = 11


def _key(*words: object) -> int:
    return zlib.crc32(repr(words).encode()) >> 2


def _is_gpu(device: str) -> bool:
    return "GPU" in device


class DeviceGroup:
    """Devices that exchange tensors, numbered by rank. Each of the `hosts` has as many as this host's `devices`."""

    def __init__(self, name: str, devices: Sequence[str], host: int = 0, hosts: int = 1) -> None:
        self.size = len(devices) * hosts
        self._key = _key(name, self.size, _is_gpu(devices[0]))
        self._reduce_hint = "nccl" if _is_gpu(devices[0]) else "ring"
        # TensorFlow's NCCL all-to-all reaches only the GPUs of its own process, and raises nothing if there are more.
        self._all_to_all_hint = self._reduce_hint if hosts == 1 else "ring"
        if self._all_to_all_hint == "ring" and len(devices) > _MOST_WITHOUT_NCCL:
            raise UsageError(
                f"A process can have at most {_MOST_WITHOUT_NCCL} towers on CPUs or in a cluster, not {len(devices)}. "
                "Lower --towers, or share the GPUs among several processes in TF_CONFIG."
            )
        self._calls = Counter[str]()
        self._scope = ""
        self._tokens = {}  # a device's collectives all take its token, which keeps them in the order of the program
        for device in devices:
            with tf.device(device):
                self._tokens[device] = tf.Variable(0.0, trainable=False)
        tags = {device: host * len(devices) + index for index, device in enumerate(devices)}
        order = self._order(tags) if self.size > 1 else [*tags.values()]
        self.devices = dict(sorted((order.index(tag), device) for device, tag in tags.items()))  # by rank
        self.hosts = tuple(tag // len(devices) for tag in order)  # of every member, by rank

    def _order(self, tags: Mapping[str, int]) -> list[int]:
        """Find every member's tag, in the order of TensorFlow's ranks, which follows their names and their wiring.

        It fails unless each member's block for each other arrives there once, and in its place.
        """
        everyone = np.arange(self.size)
        orders = self._trial("order", {device: [tag] * self.size for device, tag in tags.items()})
        order = orders[next(iter(tags))]
        self._require([sorted(each) for each in orders.values()], [everyone] * len(tags))
        ranks = {device: order.index(tag) for device, tag in tags.items()}
        found = self._trial("proof", {device: rank * self.size + everyone for device, rank in ranks.items()})
        self._require([*found.values()], [everyone * self.size + rank for rank in ranks.values()])
        return order

    def _trial(self, name: str, sent: Mapping[str, ArrayLike]) -> dict[str, list[int]]:
        """Send each member one number from each of this host's devices. Gives what each of those received."""

        def exchange() -> dict[str, tf.Tensor]:
            with self.scope(name):
                return {device: self._all_to_all(device, np.asarray(own, np.float32)) for device, own in sent.items()}

        found = tf.function(exchange, autograph=False)()
        return {device: found[device].numpy().astype(int).ravel().tolist() for device in sent}

    def _require(self, received: ArrayLike, expected: ArrayLike) -> None:
        if not np.array_equal(received, expected):
            raise CtrmillError(
                f"A trial exchange among {self.size} devices did not deliver each block once: this host received "
                f"{received!s:.200}. Training would mix up rows, so it has not started. Use fewer hosts or --towers, "
                f"and report this with TensorFlow's version, {tf.__version__}."
            )

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Name the collectives that one function makes in this block. Members match them by name and order."""
        self._scope = name
        self._calls.clear()
        yield

    def _run(self, op: Callable[..., Any], device: str, tensor: tf.Tensor, **options: str) -> tf.Tensor:
        self._calls[device] += 1
        site = _key(self._key, self._scope, self._calls[device], op.__name__, tensor.dtype.name)
        with tf.device(device):
            # No `timeout_seconds`: TensorFlow would keep a sleeping thread for each call until that time is up.
            return op(
                input=tensor,
                group_size=self.size,
                group_key=self._key,
                instance_key=site + tf.size(tensor),  # TensorFlow refuses a key that it has seen with another shape
                ordering_token=[self._tokens[device].handle],
                is_stateless=True,
                **options,
            )

    def _all_to_all(self, device: str, tensor: tf.Tensor) -> tf.Tensor:
        blocks = tf.reshape(tensor, [self.size, -1])
        return self._run(tf.raw_ops.CollectiveAllToAllV2, device, blocks, communication_hint=self._all_to_all_hint)

    def all_to_all(self, rank: int, tensor: tf.Tensor) -> tf.Tensor:
        """Cut the first axis into equal blocks, send block i to member i, and return those received, by sender."""
        if self.size == 1:
            return tensor
        with tf.device(self.devices[rank]):
            return tf.reshape(self._all_to_all(self.devices[rank], tensor), tf.shape(tensor))

    def all_reduce(self, rank: int, tensors: Sequence[tf.Tensor], merge: str = "Add") -> list[tf.Tensor]:
        """Sum each tensor over the members, all in one exchange. They must be of one type."""
        if self.size == 1 or not tensors:
            return list(tensors)
        device = self.devices[rank]
        with tf.device(device):
            flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
            options = {"merge_op": merge, "final_op": "Id", "communication_hint": self._reduce_hint}
            merged = self._run(tf.raw_ops.CollectiveReduceV2, device, flat, **options)
            pieces = tf.split(merged, tf.stack([tf.size(tensor) for tensor in tensors]), num=len(tensors))
            return [tf.reshape(piece, tf.shape(tensor)) for piece, tensor in zip(pieces, tensors, strict=True)]
