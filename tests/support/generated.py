"""The logs of `ctrmill synth` as dataset versions, with no Spark."""

import numpy as np

import ctrmill
from ctrmill.formats.features.recipe import load_recipe
from ctrmill.formats.synthetic.writer import BLOCK
from tests.support.logs_rig import prepare
from tests.support.rows import version


def encoded(folder, kind, count, recipe, min_count=None):
    """A manifest with no splits, and all the rows in order."""
    log = ctrmill.synth(rows=count, out=folder / "log.tsv", kind=kind)
    prepared = prepare(log.path, load_recipe(recipe, min_count), folder)
    return prepared.version.manifest, prepared.batch


def stored(folder, manifest, *splits):
    """The path of a version that has one part in each split given."""
    kept = {key: getattr(manifest, key) for key in ("schema", "ids", "fields", "encoding", "recipe", "statistics")}
    return version(folder, *([batch] for batch in splits), **kept).path


def probabilities(log):
    """Each row's true probability in a `SyntheticLog`, by label. That of `conversion` is given a click."""
    blocks = [log.draw(start).logits for start in range(0, log.rows, BLOCK)]
    return {name: 1 / (1 + np.exp(-np.concatenate([block[name] for block in blocks]))) for name in blocks[0]}
