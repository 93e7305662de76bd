"""The shared layers, on numbers small enough to check by hand."""

import numpy as np
import pytest
import tensorflow as tf

from ctrmill.train.layers.attention import TargetAttention
from ctrmill.train.layers.experts import ExpertGate
from ctrmill.train.layers.interaction import BilinearFusion, CrossNetwork, dot_products, second_order


def floats(values):
    return tf.constant(values, tf.float32)


def give(dense, kernel, bias=None):
    dense.build()
    dense.set_weights([np.float32(each) for each in (kernel, bias) if each is not None])


def test_dot_products_of_each_pair():
    assert dot_products(floats([[[1, 2], [3, 4], [0, -1]]])).numpy().tolist() == [[11, -2, -4]]


def test_a_low_rank_cross_layer():
    cross = CrossNetwork(("a", "b"), 1, 1, lambda: "float32")
    down, up = cross.factors[0]
    give(down, [[1], [1]])  # 1 + 2 = 3
    give(up, [[1, 2]], [0, 1])  # (3, 7)
    assert cross(floats([[1, 2]])).numpy().tolist() == [[1 * 3 + 1, 2 * 7 + 2]]


def test_bilinear_fusion_pairs_only_the_pieces_of_one_head():
    fusion = BilinearFusion(4, 2, 2)
    fusion.kernel.assign([[[1], [0]], [[1], [-1]]])
    assert fusion(floats([[1, 2, 3, 4]]), floats([[10, 100]])).numpy().tolist() == [[1 * 10 + (3 - 4) * 100]]


def test_a_gate_mixes_experts_by_softmax():
    gate = ExpertGate(("a",), 2, "gate")
    give(gate.shares, [[0, np.log(3)]])  # a quarter, and three quarters
    np.testing.assert_allclose(gate([floats([[1]])], [floats([[4, 0]]), floats([[0, 8]])]), [[1, 6]], 1e-6)


@pytest.mark.parametrize(("softmax", "expected"), [(False, 2 * 1 + 4 * 2), (True, (1 + 2 * np.e**2) / (1 + np.e**2))])
def test_attention_weighs_items_and_ignores_padding(softmax, expected):
    attention = TargetAttention(1, [1], softmax, "attention")
    give(attention.hidden[0], [[0], [1]], [0])  # an item's weight is its product with the candidate: 2 and 4
    give(attention.query, [[0]])
    give(attention.last, [[1]], None if softmax else [0])
    items, present = floats([[[1], [2], [99]], [[99], [99], [99]]]), tf.constant([[True, True, False], [False] * 3])
    np.testing.assert_allclose(attention(floats([[2], [2]]), items, present), [[expected], [0]], 1e-6)


@pytest.mark.parametrize(("units", "softmax"), [((5,), False), ((5, 3), True)])
def test_attention_over_a_shared_list_is_that_over_its_copies(units, softmax):
    random, layer = np.random.default_rng(0), TargetAttention(4, units, softmax, "attention")
    candidates, items = (tf.constant(random.normal(size=(rows, 4)), tf.float32) for rows in (3, 6))
    present = tf.range(6) < 4
    copies = tf.tile(items[None], [3, 1, 1]), tf.tile(present[None], [3, 1])
    layer(candidates, *copies)
    for weight in layer.weights:
        weight.assign(random.normal(size=weight.shape))
    np.testing.assert_allclose(layer.over_one_list(candidates, items, present), layer(candidates, *copies), atol=1e-4)


@pytest.mark.parametrize("dim", [2, 40])
def test_second_order_terms_are_the_sum_over_pairs_at_any_width(dim):
    a, b, c = np.random.default_rng(0).normal(size=(3, 1, dim))
    found = second_order(floats([[2]]), floats(a), floats(np.hstack([b, c])))
    np.testing.assert_allclose(found, 2 * a * b + 2 * a * c + b * c, atol=1e-5)
