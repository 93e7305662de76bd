"""Each transform's NumPy form against its TensorFlow twin."""

from dataclasses import fields

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from ctrmill.formats.features import cells
from ctrmill.formats.features.transforms import TRANSFORMS
from ctrmill.train.inference.export.transforms import TWINS, stacked

SETTINGS = {"default": 7.5, "fit_max": 40.0, "clamp": True, "quantiles": 5}
REQUIRED = {"quantiles"}
AWKWARD = [np.nan, np.inf, -np.inf, 1e39, 3e38, -3e38, -3, -0.5, -0.0, 0, 2, 2.5, 1e-9]


def test_every_transform_has_a_twin():
    assert TWINS.keys() == TRANSFORMS.keys()


@pytest.mark.parametrize("trained", [300, 0])
@pytest.mark.parametrize("keys", [REQUIRED, SETTINGS.keys()], ids=["bare", "set"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_twin_gives_what_its_transform_does(name, keys, trained):
    kind, random = TRANSFORMS[name], np.random.default_rng(0)
    transform = kind(**{each.name: SETTINGS[each.name] for each in fields(kind) if each.name in keys})
    fitted = transform.fit(transform.summarize(random.lognormal(2, 2, trained) - 3, np.ones(trained, np.int64)))
    raw = np.concatenate([AWKWARD, transform.examples(fitted, random, 200)])
    expected = transform.apply(cells.numbers(pa.array(raw)), fitted)
    found = TWINS[name](transform, tf.constant(raw[None]), stacked([fitted])).numpy()[0]
    if transform.makes == "category":
        assert [text.decode() for text in found] == expected.to_pylist()
    else:
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-6)
