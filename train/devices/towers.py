"""Chooses the devices that train together. Each is a tower: it runs the same function on its share of every batch.

Nothing else in the trainer knows whether the towers are logical CPUs, GPUs, or on other hosts.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from numbers import Integral

import tensorflow as tf

from ctrmill.formats.core.errors import CtrmillError, UsageError
from ctrmill.train.devices import gpus, hosts
from ctrmill.train.devices.collectives import DeviceGroup
from ctrmill.train.settings import Device, TableDevice

CPU_DEVICES = 8  # made at the start, as TensorFlow cannot add any later. They share one thread pool and cost nothing
MAX_TOWERS = 256

_NETWORK_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)

_group = cache(DeviceGroup)


def reserve_cpu_devices(count: int = CPU_DEVICES) -> None:
    """Split the CPU into at least `count` logical devices. It has an effect only before TensorFlow's first use."""
    with suppress(RuntimeError):  # TensorFlow has started already, with whatever it was given
        devices = [tf.config.LogicalDeviceConfiguration()] * max(count, CPU_DEVICES)
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)


class Towers:
    def __init__(self, count: int | None = None, device: Device = "auto", *, cluster: bool = False) -> None:
        """Pick `count` devices; by default all GPUs, or one CPU. With `cluster`, they span TF_CONFIG's hosts."""
        if count is not None and not (isinstance(count, Integral) and 1 <= count <= MAX_TOWERS):
            raise UsageError(f"--towers must be from 1 to {MAX_TOWERS}, not {count!r}.")
        reserve_cpu_devices(count or 1)
        found = gpus.count(device, warn=cluster)
        self.on_gpu = found > 0
        self.hosts = hosts.join()[0] if cluster and hosts.in_cluster() else hosts.alone()
        if count and count % self.hosts.count:
            raise UsageError(f"--towers is {count}, which {self.hosts.count} hosts cannot share equally. Leave it out.")
        each = count // self.hosts.count if count else found or 1
        if each > (available := found or len(tf.config.list_logical_devices("CPU"))):
            raise UsageError(
                f"--towers is {count}, but this host has {found} GPUs. Ask for fewer."
                if found
                else f"{each} towers need {each} logical CPUs, and TensorFlow was started with {available}. "
                "Call ctrmill before any other use of TensorFlow in this process."
            )
        self.hosts.agree(number_or_kind_of_devices=(each, self.on_gpu))
        self._names = tuple(f"{'GPU' if found else 'CPU'}:{index}" for index in range(each))
        devices = tuple(f"{self.hosts.prefix}/device:{name}" for name in self._names)
        self.group = _group(f"towers{self.hosts.prefix and ' of hosts'}", devices, self.hosts.index, self.hosts.count)
        self.count, self.devices = self.group.size, self.group.devices
        self.ranks = tuple(self.devices)  # of this host's towers

    @property
    def names(self) -> tuple[str, ...]:
        """This host's devices, as messages show them."""
        return tuple(f"{name} ({gpus.name(at)})" if self.on_gpu else name for at, name in enumerate(self._names))

    def holders(self, device: TableDevice) -> DeviceGroup:
        """Give the devices that hold a table's rows: all towers, or each host's CPU."""
        return self.hosts.group if device == "cpu" else self.group

    def __str__(self) -> str:
        return ", ".join(self.names) + (f", on each of {self.hosts.count} hosts" if self.hosts.count > 1 else "")

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Turn a tower's lack of memory, or a lost host, into an error that says what to do."""
        try:
            with self.hosts.watchdog():
                yield
        except tf.errors.ResourceExhaustedError as error:
            raise UsageError(
                "A tower ran out of memory. Lower --batch-size, or use --shard-tables or --set table_device=cpu."
            ) from error
        except _NETWORK_ERRORS as error:
            if self.hosts.count == 1:
                raise
            raise CtrmillError(f"{hosts.LOST} TensorFlow said: {error.message.strip()[-300:]}") from error


@contextmanager
def tensor_float_32(allowed: bool) -> Iterator[None]:
    """Set for a block whether GPUs may round the inputs of float32 products to 10 bits, which is faster."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(allowed)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
