"""Skip-gram's examples and loss, against plain loops; and its training on towers."""

import math
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

import ctrmill
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.train.data.fields import Fields
from ctrmill.train.models import registry
from tests.support import corpus, rows

SMALL = {"embedding_dim": 8, "window": 3, "segment": 4, "batch_size": 64, "shuffle_buffer": 1000, "subsample": 0.01}


def built(version, **settings):
    settings = registry.check_settings({"architecture": "word2vec", **SMALL, **settings})
    model = registry.build(settings, Fields.of(version.manifest))
    model.read_counts(version)
    return model


def examples(model, sequences):
    return model.make_examples(corpus.batch(sequences), np.random.default_rng(0))


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Five words, with the ids 2 to 6, whose counts are in no order; and a thousand rare ones."""
    counts = {"a": 16, "b": 1296, "c": 81, "d": 625, "e": 256}
    sentences = [[word] * count for word, count in counts.items()] + [[f"r{number}" for number in range(1000)]]
    return corpus.version(tmp_path_factory.mktemp("store"), sentences, min_count=2), np.array([*counts.values()])


def test_negatives_follow_the_stored_counts_and_are_never_a_reserved_id(skewed):
    version, counts = skewed
    model = built(version, subsample=0.0, shared_negatives=64)
    drawn = examples(model, [[2, corpus.RARE, corpus.MISSING] * 4000]).sparse
    assert drawn.min() == 2
    negatives = drawn[:, -64:].ravel()
    np.testing.assert_allclose(np.bincount(negatives)[2:] / len(negatives), counts**0.75 / 440, atol=0.006)


def test_common_words_are_thinned_as_in_the_original(skewed):
    version, counts = skewed
    model = built(version, subsample=0.02)
    kept = Counter(model.arrays(examples(model, [[2, 3, 4, 5, 6] * 20_000]))["words"].ravel().tolist())
    shares = counts / counts.sum()
    expected = np.minimum((np.sqrt(shares / 0.02) + 1) * 0.02 / shares, 1)
    np.testing.assert_allclose([kept[id] / 20_000 for id in range(2, 7)], expected, atol=0.012)


def test_the_loss_has_each_pair_once_none_across_sequences_and_no_accidental_hit(skewed):
    """With 5 words and 64 negatives, every pair meets its own neighbour among them."""
    model, random = built(skewed[0], subsample=0.0, negatives=64, shared_negatives=64), np.random.default_rng(1)
    sequences = [random.integers(1, 7, length).tolist() for length in (1, 0, 2, 17, 3, 1, 9)]
    vectors, contexts = random.normal(size=(2, 7, 8)).astype(np.float32)
    batch = examples(model, sequences)
    arrays = model.arrays(batch)
    arrays |= {"vectors:words": vectors[arrays["words"]], "contexts:targets": contexts[arrays["targets"]]}
    inputs = {name: tf.constant(values) for name, values in arrays.items()}
    found = 4 * np.sum(model.row_losses(inputs, model.forward(inputs)))

    expected, place = 0.0, 0
    for sequence in ([id for id in each if id != corpus.RARE] for each in sequences):
        for at, word in enumerate(sequence):
            scores, negatives = contexts @ vectors[word], batch.sparse[place // 4, -64:]
            for reach in (1, 2, 3):  # the original draws one of these
                for other in sequence[max(at - reach, 0) : at] + sequence[at + 1 : at + 1 + reach]:
                    noise = sum(math.log1p(math.exp(scores[id])) for id in negatives if id != other)
                    expected += (math.log1p(math.exp(-scores[other])) + noise) / 3
            place += 1
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    version = corpus.version(folder / "store", corpus.topics(300))

    def train(name, **flags):
        ctrmill.fit(version.path, out=folder / name, model="word2vec", set=SMALL, epochs=2, tensorboard=False, **flags)
        return rows.weights(folder / name)

    return train


@pytest.fixture(scope="module")
def alone(fit):
    return fit("alone")


@pytest.mark.slow
@pytest.mark.parametrize(("towers", "shard"), [(2, False), (3, True)])
def test_one_tower_and_several_give_the_same_vectors(fit, alone, towers, shard):
    assert np.abs(alone["vectors"]).max() > 0.5
    rows.assert_same(alone, fit(f"on-{towers}", towers=towers, shard_tables=shard), 1e-4)


@pytest.mark.slow
def test_a_resumed_run_gives_the_same_vectors(fit, alone):
    fit("resumed", max_steps=17)
    rows.assert_same(alone, fit("resumed", resume=True))


def test_other_data_is_refused(tmp_path):
    clicks = rows.version(tmp_path / "clicks", [rows.rows(10)])
    with pytest.raises(UsageError, match="--recipe text"):
        ctrmill.fit(clicks.path, out=tmp_path / "a", model="word2vec")
    rare = corpus.version(tmp_path / "rare", [["a", "b"]], min_count=2)
    with pytest.raises(DataError, match="Lower --min-count"):
        ctrmill.fit(rare.path, out=tmp_path / "b", model="word2vec")
