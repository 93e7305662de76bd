"""Several towers, on logical CPU devices, against one."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import ctrmill
from ctrmill.train.devices.towers import Towers
from ctrmill.train.engine.network import Network
from ctrmill.train.models import registry
from ctrmill.train.models.linear import LogisticRegression
from tests.support.networks import EVERYTHING, network, traced_step
from tests.support.rows import SCHEMA, assert_same, fields, rows, version, weights


@pytest.fixture(scope="module")
def one_tower(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    return ctrmill.fit(data.path, out=out, model="deepfm", batch_size=64, epochs=2, set=EVERYTHING), weights(out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("towers", "shard", "changes"),
    [
        (2, False, {}),
        (3, True, {}),
        (2, False, {"table_device": "cpu"}),
        (1, False, {"compile": True}),
        (2, False, {"compile": True}),
        (2, True, {"compile": True}),
    ],
)
def test_the_weights_do_not_depend_on_the_towers_or_on_compiling(data, one_tower, tmp_path, towers, shard, changes):
    settings = EVERYTHING | changes | {"batch_size": 64, "epochs": 2}
    fitted = ctrmill.fit(data.path, out=tmp_path, model="deepfm", set=settings, towers=towers, shard_tables=shard)
    assert fitted.towers == towers
    assert fitted.valid.logloss == pytest.approx(one_tower[0].valid.logloss, abs=1e-5)
    assert_same(weights(tmp_path), one_tower[1], 2e-5)


@pytest.mark.parametrize("sizes", [(9,), (5, 1, 0)])
def test_towers_with_only_padding_change_nothing(tmp_path, sizes):
    tiny = version(tmp_path / "store", [rows(size, size) for size in sizes])
    for towers in (1, 4):
        fitted = ctrmill.fit(tiny.path, out=tmp_path / str(towers), model="lr", batch_size=8, epochs=2, towers=towers)
        assert fitted.steps == 2 * -(-sum(sizes) // 8)
    assert_same(weights(tmp_path / "1"), weights(tmp_path / "4"), 1e-6)


def test_a_shut_gate_gives_the_mean_of_the_whole_batch_on_any_towers():
    class Shut(LogisticRegression):
        def arrays(self, batch):
            return super().arrays(batch) | {"gates": np.zeros((len(batch), len(SCHEMA.fields)), np.float32)}

    batch = rows(7)
    for towers in (1, 3):
        net = Network(partial(Shut, registry.check_settings({"architecture": "lr"}), fields()), Towers(towers))
        net.assign("numeric.linear.weights", np.ones(2, np.float32))
        np.testing.assert_allclose(net.logits(net.stage(batch)), batch.dense.sum(1).mean(), atol=1e-6)


def test_sharding_divides_the_bytes_on_each_device():
    def held(shard):
        found = {}
        for table in network(4, shard, ids=1000).tables.values():
            for variable in tf.nest.flatten(table.variables):
                found[variable.device] = found.get(variable.device, 0) + variable.numpy().nbytes
        return list(found.values())

    row = (4 + 1) * 3 * 4  # vectors and linear weights, with Adam's two slots
    assert held(False) == [1001 * row] * 4  # one row is spare
    assert held(True) == [251 * row] * 4


@pytest.mark.parametrize(("towers", "shard", "stray"), [(1, False, 80), (3, True, 80), (2, False, -1)])
def test_an_id_outside_the_table_is_an_error_before_any_device_sees_it(towers, shard, stray):
    batch = rows(6)
    batch.sparse[5, 1] = stray
    with pytest.raises(ctrmill.DataError, match=f"id {stray}, which is outside the 80 rows"):
        network(towers, shard).stage(batch)


def test_no_operation_of_a_step_grows_with_the_table():
    """Tables are reached only by gathering and scattering rows, so a step costs the same at any size."""
    made = network(1, ids=100_003, **EVERYTHING)
    graph = traced_step(made).graph
    handles = {id(variable.handle) for table in made.tables.values() for variable in table.variables[0].values()}
    users = [user for outer, inner in graph.captures if id(outer) in handles for user in inner.consumers()]
    # A scatter leaves behind a read of its variable, which nothing uses and TensorFlow never runs.
    working = [user.type for user in users if user.type != "ReadVariableOp" or user.outputs[0].consumers()]
    assert sorted(working) == ["ResourceGather"] * 8 + ["ResourceScatterUpdate"] * 8


def has_gpu_kernel(op):
    def takes(constraint):
        value = op.node_def.attr[constraint.name]
        return set(value.list.type or [value.type]) <= set(constraint.allowed_values.list.type)

    registered = kernels.get_registered_kernels_for_op(op.type).kernel
    return any(kernel.device_type in ("GPU", "DEFAULT") and all(map(takes, kernel.constraint)) for kernel in registered)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        EVERYTHING | {"dropout": 0.1},
        {"architecture": "dcnv2", "precision": "bfloat16", "optimizer": "adagrad", "cross_layers": 1},
        {
            "architecture": "wide-deep",
            "table_optimizer": "rowwise-adagrad",
            "optimizer": "sgd",
            "table_l2": 1e-3,
            "loss": "listwise",
        },
    ],
)
def test_every_operation_on_a_tower_has_a_gpu_kernel(settings):
    made = network(2, True, schema=replace(SCHEMA, crosses=("c",), keys=("query",), group="query"), **settings)
    placed = [op for op in traced_step(made).graph.get_operations() if op.device.endswith("CPU:1")]
    assert {"ResourceGather", "MatMul", "ResourceScatterUpdate"} <= {op.type for op in placed}
    assert {(op.type, op.name) for op in placed if not has_gpu_kernel(op)} == set()
    gathers = [op for op in placed if op.type in ("ResourceGather", "ResourceScatterUpdate")]
    assert {op.inputs[1].dtype for op in gathers} == {tf.int64}


def test_the_kernel_check_can_fail():
    graph = tf.function(tf.strings.lower).get_concrete_function(tf.constant("A")).graph
    assert not all(map(has_gpu_kernel, graph.get_operations()))


def test_starting_weights_do_not_depend_on_sharding():
    whole, sharded = network(1, ids=70_000), network(3, True, ids=70_000)
    for made in (whole, sharded):
        made.randomise()
    expected = whole.tables["vectors"].variables[0]["weights"].numpy()[:-1]
    assert expected.std() > 0.005
    for rank, variables in sharded.tables["vectors"].variables.items():
        np.testing.assert_array_equal(variables["weights"].numpy()[:-1], expected[rank::3])
