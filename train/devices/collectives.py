"""All-reduce and all-to-all among a group of devices: over NCCL between GPUs, and TensorFlow's own between CPUs.

Every member must make the same calls in the same order, with tensors of the same size.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

_TAGS_PER_HOST = 1024


def _key(*words: object) -> int:
    return zlib.crc32(repr(words).encode()) >> 2


class Group:
    """`devices` are this host's members, and each of the `hosts` has as many. Members are numbered by their rank."""

    def __init__(self, name: str, devices: Sequence[str], host: int = 0, hosts: int = 1) -> None:
        self.size = len(devices) * hosts
        self._key = _key(name, self.size, "GPU" in devices[0])
        self._calls = Counter[str]()
        self._scope = ""
        self._tokens = {}  # a device's collectives all take its token, which keeps them in the order of the program
        for device in devices:
            with tf.device(device):
                self._tokens[device] = tf.Variable(0.0, trainable=False)
        tags = {device: host * _TAGS_PER_HOST + index for index, device in enumerate(devices)}
        order = self._order(tags) if self.size > 1 else [*tags.values()]
        self.devices = dict(sorted((order.index(tag), device) for device, tag in tags.items()))  # by rank
        self.hosts = tuple(tag // _TAGS_PER_HOST for tag in order)  # of every member, by rank

    def _order(self, tags: Mapping[str, int]) -> list[int]:
        """The members' tags in the order that TensorFlow gives them, which follows their names and their wiring."""

        def exchange() -> list[tf.Tensor]:
            with self.scope("order"):
                return [self._all_to_all(device, tf.fill([self.size], float(tag))) for device, tag in tags.items()]

        return [int(tag) for tag in tf.function(exchange, autograph=False)()[0].numpy().ravel()]

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Goes around the collectives of one function. Members match them by this name and their order."""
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
                communication_hint="nccl" if "GPU" in device else "ring",
                is_stateless=True,
                **options,
            )

    def _all_to_all(self, device: str, tensor: tf.Tensor) -> tf.Tensor:
        return self._run(tf.raw_ops.CollectiveAllToAllV2, device, tf.reshape(tensor, [self.size, -1]))

    def all_to_all(self, rank: int, tensor: tf.Tensor) -> tf.Tensor:
        """Cuts the first axis into equal blocks and sends block i to member i. Gives the blocks received, by sender."""
        if self.size == 1:
            return tensor
        with tf.device(self.devices[rank]):
            return tf.reshape(self._all_to_all(self.devices[rank], tensor), tf.shape(tensor))

    def all_reduce(self, rank: int, tensors: Sequence[tf.Tensor], merge: str = "Add") -> list[tf.Tensor]:
        """Each tensor summed over the members, all in one exchange. They must be of one type."""
        if self.size == 1 or not tensors:
            return list(tensors)
        device = self.devices[rank]
        with tf.device(device):
            flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
            merged = self._run(tf.raw_ops.CollectiveReduceV2, device, flat, merge_op=merge, final_op="Id")
            pieces = tf.split(merged, tf.stack([tf.size(tensor) for tensor in tensors]), num=len(tensors))
            return [tf.reshape(piece, tf.shape(tensor)) for piece, tensor in zip(pieces, tensors, strict=True)]
