"""The step that GPUs take, on logical CPUs: what it compiles, waits for and exchanges."""

import numpy as np
import pytest
import tensorflow as tf

import ctrmill
from ctrmill.train.data.parts import in_memory
from ctrmill.train.devices import collectives
from ctrmill.train.engine.loop import Loop
from tests.support.networks import EVERYTHING, network, traced_step
from tests.support.rows import assert_same, rows, weights

# Outside XLA, these only move, cut and join tensors whose sizes the host knows already.
NO_WAIT = {"Placeholder", "Const", "Identity", "NoOp", "PartitionedCall", "StatefulPartitionedCall", "AddN", "AddV2"}
NO_WAIT |= {"Shape", "Size", "Pack", "Reshape", "ConcatV2", "SplitV", "EnsureShape", "StridedSlice", "ReadVariableOp"}
NO_WAIT |= {"CollectiveReduceV2", "CollectiveAllToAllV2"}


def test_on_one_device_the_step_is_one_xla_program():
    assert traced_step(network(1, compile=True, **EVERYTHING)).function_def.attr["_XlaMustCompile"].b


@pytest.mark.slow
@pytest.mark.parametrize("batch_norm", [False, True])
def test_on_towers_only_exchanges_lie_outside_xla_and_no_size_comes_from_a_device(batch_norm):
    graph = traced_step(network(2, True, compile=True, **EVERYTHING | {"batch_norm": batch_norm})).graph
    outside = [op for op in graph.get_operations() if not op.node_def.attr["_XlaCompile"].b]
    assert {op.type for op in outside} <= NO_WAIT
    calls = [op for op in outside if op.type.endswith("PartitionedCall")]
    assert len(calls) > 8
    assert all(op.get_attr("_XlaMustCompile") for op in calls)
    # A GPU keeps int32 on the host and int64 on the device. So a size in int64, or an int32 result, means a wait.
    assert {op.outputs[0].dtype for op in outside if op.type in ("Shape", "Size", "Pack")} == {tf.int32}
    assert {out.dtype for op in calls for out in op.outputs} <= {tf.float32, tf.float64}


def test_the_loop_reads_nothing_back_between_logs(monkeypatch):
    made, read = network(1, batch_size=10, log_every=15, validate_every=1000), []
    loop, numpy = Loop(made, in_memory(rows(500)), max_steps=40), type(tf.constant(0)).numpy
    monkeypatch.setattr(type(tf.constant(0)), "numpy", lambda tensor: read.append(loop.state.step) or numpy(tensor))
    loop.run()
    assert set(read) == {1, 15, 30, 40}


@pytest.mark.parametrize(("towers", "shard"), [(1, False), (4, True)])
def test_an_epoch_with_lists_has_a_handful_of_shapes(towers, shard):
    """XLA compiles once for each."""
    made, shapes = network(towers, shard, ids=5000, compile=True), set()
    for step, size in enumerate([256] * 200 + [31]):
        batch = rows(size, step)
        batch.sparse[:, 2] = np.random.default_rng(step).zipf(1.2, size) % 5000
        shapes.add(tuple(tuple(tensor.shape) for tensor in made.stage(batch, True).tensors))
    assert len(shapes) <= 4


@pytest.mark.slow
def test_what_a_tower_hands_to_collectives_hardly_grows_with_the_towers(monkeypatch):
    run, handed = collectives.DeviceGroup._run, {}

    def counted(group, op, device, tensor, **options):
        if device.endswith("CPU:0"):
            counter.assign_add(tf.size(tensor) * tensor.dtype.size)
        return run(group, op, device, tensor, **options)

    for towers in (2, 8):
        made, counter = (
            network(towers, True, ids=1_000_000, batch_norm=True, embedding_dim=16, optimizer="sgd"),
            tf.Variable(0, trainable=False),
        )
        batch = rows(2048 * towers)
        batch.sparse[:] = (np.array([1e3, 1e5, 1e6]) ** np.random.default_rng(0).random((len(batch), 3))) - 1
        with monkeypatch.context() as patch:
            patch.setattr(collectives.DeviceGroup, "_run", counted)
            made.step(made.stage(batch, True))
        handed[towers] = int(counter)
    assert handed[2] > 100_000 and handed[8] < 1.5 * handed[2]


@pytest.mark.slow
def test_a_compiled_run_resumes_to_the_very_same_weights(data, tmp_path):
    changes = EVERYTHING | {"compile": True, "table_dtype": "bfloat16", "batch_size": 64, "tensorboard": False}
    assert ctrmill.fit(data.path, out=tmp_path / "whole", set=changes, max_steps=12).compiled
    ctrmill.fit(data.path, out=tmp_path / "cut", set=changes, max_steps=7)
    fitted = ctrmill.fit(data.path, out=tmp_path / "cut", resume=True, max_steps=12)
    assert_same(weights(tmp_path / "cut"), weights(tmp_path / "whole"))
    assert ctrmill.evaluate(tmp_path / "cut", split="valid").logloss == pytest.approx(fitted.best.logloss, abs=1e-7)
