"""Joins the hosts that TF_CONFIG names, and exchanges arrays with them outside the training step."""

import hashlib
import json
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import CtrmillError, UsageError
from ctrmill.formats.core.storage.locks import heartbeat
from ctrmill.train.devices import ports
from ctrmill.train.devices.collectives import DeviceGroup

SILENCE_SECONDS = 3600
LOST = "Lost contact with another host. Start all hosts again with --resume to go on from the last checkpoint."

Message = Sequence[NDArray[Any]]  # flat arrays of 8-byte numbers


def in_cluster() -> bool:
    return bool(os.environ.get("TF_CONFIG"))


def _members(config: str) -> tuple[list[str], int, str]:
    """Parse TF_CONFIG into every host's address, this host's place among them, and its devices' prefix."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        cluster, task = (json.loads(config)[key] for key in ("cluster", "task"))
        role, index = task["type"], int(task["index"])
        addresses = cluster.get("chief", []) + cluster.get("worker", [])
        numbers = [int(address.rpartition(":")[2]) for address in addresses]
        if role in ("chief", "worker") and 0 <= index < len(cluster[role]) and all(0 < n < 2**16 for n in numbers):
            before = len(cluster.get("chief", [])) if role == "worker" else 0
            return addresses, before + index, f"/job:{role}/replica:0/task:{index}"
    # Given a mistyped key or another role, TensorFlow would let each host train alone.
    raise UsageError(
        f"TF_CONFIG does not name this host as one of a cluster's workers: {config:.300}. Unset it, or write it as "
        '{"cluster": {"worker": ["first:2222", "second:2222"]}, "task": {"type": "worker", "index": 0}}.'
    )


@contextmanager
def _own_signal_handlers() -> Iterator[None]:
    """Restore the handler of SIGTERM after the block. TensorFlow's server sets one that ends nothing."""
    before = signal.getsignal(signal.SIGTERM)
    yield
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


class Channel:
    """Exchanges arrays between hosts, through their CPUs. A channel serves one thread at a time."""

    def __init__(self, group: DeviceGroup) -> None:
        self._group, self.count = group, group.size
        (self.index,) = group.devices

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        """Send message i to host i, and return each host's. Messages may differ only in their arrays' lengths."""
        if self.count == 1:
            return list(messages)
        packed = [np.concatenate([[*map(len, own)], *(array.view(np.int64) for array in own)]) for own in messages]
        with self._group.scope("exchange"), tf.device(self._group.devices[self.index]):
            longest = tf.constant([max(map(len, packed))], tf.int64)
            (longest,) = self._group.all_reduce(self.index, [longest], "Max")
            sent = np.zeros((self.count, 1 << int(longest[0]).bit_length()), np.int64)  # each new size costs a key
            for row, words in zip(sent, packed, strict=True):
                row[: len(words)] = words
            received = self._group.all_to_all(self.index, tf.constant(sent)).numpy()
        like, found = messages[0], []
        for row in received:
            arrays = np.split(row[len(like) :], np.cumsum(row[: len(like)]))
            found.append([array.view(own.dtype) for array, own in zip(arrays, like, strict=False)])
        return list(found)

    def gather(self, message: Message) -> list[Message]:
        """Send `message` to all hosts, and give the message of each."""
        return self.exchange([message] * self.count)


class Hosts:
    """This host's place in the cluster, and its channels to the others. With no cluster, they return at once."""

    def __init__(self, prefix: str = "", place: int = 0, count: int = 1) -> None:
        self.prefix, self.count = prefix, count
        self.cpu = f"{prefix}/device:CPU:0"
        self.group = DeviceGroup("hosts", [self.cpu], place, count)  # for the step's own exchanges
        self.main, self.training, self.scoring = (
            Channel(DeviceGroup(name, [self.cpu], place, count)) for name in ("main", "training", "scoring")
        )
        self.index = self.main.index
        self._progressed = time.monotonic()

    @property
    def chief(self) -> bool:
        """Whether this host writes the files that all share."""
        return self.index == 0

    def meet(self) -> None:
        """Wait for the other hosts."""
        self.main.gather([np.zeros(1)])

    def agree(self, **facts: object) -> None:
        """Raise `UsageError` if the hosts differ in one of the facts, since each would train another model."""
        own = [np.frombuffer(hashlib.sha256(repr(fact).encode()).digest(), np.int64) for fact in facts.values()]
        theirs = self.main.gather(own)
        for index, name in enumerate(facts):
            if any((digests[index] != own[index]).any() for digests in theirs):
                raise UsageError(
                    f"The hosts differ in their {name.replace('_', ' ')}. Run the same command on each, with one "
                    "dataset version and one shared --out."
                )

    def note_progress(self) -> None:
        """Restart the `watchdog`'s clock."""
        self._progressed = time.monotonic()

    def watchdog(self) -> AbstractContextManager[None]:
        """End this process after an hour with no progress. A peer that hangs would leave it waiting for ever."""

        def check() -> None:
            if time.monotonic() - self._progressed > SILENCE_SECONDS:
                terminal.stderr.print(f"error: Nothing has happened for {SILENCE_SECONDS} seconds. {LOST}")
                os._exit(CtrmillError.exit_code)

        self.note_progress()
        return heartbeat(check, SILENCE_SECONDS / 60) if self.count > 1 else nullcontext()


alone = cache(Hosts)


@cache
def join() -> tuple[Hosts, object]:
    """Wait for the hosts in TF_CONFIG, and connect. Keep the second result, which holds the connections open."""
    addresses, place, prefix = _members(os.environ["TF_CONFIG"])
    terminal.log.info("Waiting for the hosts in TF_CONFIG.")
    with ports.joining(addresses, place):
        try:
            with _own_signal_handlers():
                strategy = tf.distribute.MultiWorkerMirroredStrategy()
        except (ValueError, TypeError, RuntimeError, tf.errors.OpError) as error:
            raise UsageError(f"Cannot join the cluster in TF_CONFIG: {error}. Mend it, or unset it.") from None
        return Hosts(prefix, place, len(addresses)), strategy
