"""What the trainer takes of a machine, and its trial of the exchange among one host's towers."""

import subprocess
from types import SimpleNamespace

import pytest
import tensorflow as tf

import ctrmill
from ctrmill.formats.core.errors import CtrmillError
from ctrmill.train.devices.collectives import DeviceGroup
from ctrmill.train.engine import memory
from tests.support.processes import python

POOLS = """

from ctrmill.formats.core.compute import machine
from ctrmill.train.engine import runtime
machine.available_cores = lambda: 3
runtime.start()
import tensorflow as tf
pools = tf.config.threading
print(pools.get_intra_op_parallelism_threads(), pools.get_inter_op_parallelism_threads())
pools.set_intra_op_parallelism_threads(0)
runtime.start(1), runtime.start()  # as in a Spark task
print(pools.get_intra_op_parallelism_threads())
"""


@pytest.mark.slow
def test_thread_pools_follow_the_quota_unless_the_user_has_sized_them(monkeypatch):
    monkeypatch.setenv("TF_NUM_INTEROP_THREADS", "5")
    assert subprocess.check_output(python(POOLS), text=True).split() == ["3", "0", "1"]  # 0 leaves it to the variable


def test_only_the_towers_gpus_count_for_memory(monkeypatch):
    limits = {"CPU:0": 1, "GPU:0": 80, "GPU:1": 40, "GPU:2": 2}
    found = [SimpleNamespace(name=f"/device:{name}", memory_limit=limit) for name, limit in limits.items()]
    monkeypatch.setattr(memory.device_lib, "list_local_devices", lambda: found)
    devices = {2 + index: f"/job:worker/replica:0/task:1/device:GPU:{index}" for index in range(2)}
    assert memory._free_bytes(SimpleNamespace(on_gpu=True, devices=devices)) == 40


def test_an_exchange_that_swaps_blocks_is_caught_though_every_tag_arrives(monkeypatch):
    real = DeviceGroup._all_to_all
    monkeypatch.setattr(
        DeviceGroup, "_all_to_all", lambda group, device, sent: real(group, device, tf.reverse(sent, [0]))
    )
    with pytest.raises(CtrmillError, match="did not deliver each block once"):
        DeviceGroup("swapping", ["/device:CPU:0", "/device:CPU:1"])


def test_more_towers_than_tensorflows_exchange_can_tell_apart_are_refused():
    with pytest.raises(ctrmill.UsageError, match="at most 11 towers"):
        DeviceGroup("many", [f"/device:CPU:{index}" for index in range(12)])
