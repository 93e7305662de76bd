"""Recipes, fitted and applied, against plain Python."""

import math
import random
import statistics
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.features import summaries
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import load_recipe
from ctrmill.formats.features.totals import Totals
from ctrmill.formats.features.vocabulary import hash_values
from tests.support.logs_rig import SMALL, prepare, read, recipe_of, save

CLIPS = [20, 600, 100, 50, 64000, 500, 100, 50, 500, 10, 10, 10, 50]


def tabbed(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def column_log(path, values, numbers=None):
    return save(path, tabbed((0, n, c) for n, c in zip(numbers or [1] * len(values), values, strict=True)))


@pytest.fixture(scope="module")
def criteo(tmp_path_factory):
    rng = random.Random(0)

    def number():
        return "" if rng.random() < 0.2 else int(rng.lognormvariate(2, 2)) - 3

    def category():
        return "" if rng.random() < 0.1 else f"{int(rng.paretovariate(0.7)) * 2654435761 % 2**32:08x}"

    rows = [[rng.randrange(2), *(number() for _ in range(13)), *(category() for _ in range(26))] for _ in range(400)]
    return rows, save(tmp_path_factory.mktemp("criteo") / "log", tabbed(rows))


def oracle_ids(columns, threshold, start=0, reserved=2):
    result = []
    for column in columns:
        counts = Counter(value for value in column if value != "")
        kept = sorted((value for value in counts if counts[value] >= threshold), key=lambda v: (-counts[v], v))
        ids = {"": start} | {value: start + reserved + place for place, value in enumerate(kept)}
        result.append([ids.get(value, start + reserved - 1) for value in column])
        start += reserved + len(kept)
    return np.array(result).T.tolist(), start


def test_deepfm_recipe_gives_the_published_row(tmp_path):
    numbers = [[0, -3, *[0] * 11], CLIPS, [1, 1, 5, 0, 1382, 4, 15, 2, 181, 1, 2, "", 2]]
    log = save(tmp_path / "log", tabbed([0, *row, *["a"] * 26] for row in numbers))
    dense = prepare(log, load_recipe("criteo-deepfm"), tmp_path).batch.dense
    assert dense[2].tolist() == np.float32([
        0.05, 0.006633, 0.05, 0, 0.021594, 0.008, 0.15, 0.04, 0.362, 0.1, 0.2, 0, 0.04
    ]).tolist()  # fmt: skip


def test_deepfm_recipe_agrees_with_plain_python(criteo, tmp_path):
    rows, log = criteo
    done = prepare(log, load_recipe("criteo-deepfm", 5), tmp_path, piece_bytes=30_000)
    columns, batch = list(zip(*rows, strict=True)), done.batch
    assert batch.labels[:, 0].tolist() == list(columns[0])
    assert (batch.sparse.tolist(), done.version.manifest.ids) == oracle_ids(columns[14:], 5, reserved=1)
    for found, column, clip in zip(batch.dense.T, columns[1:14], CLIPS, strict=True):
        clipped = [min(x, clip) for x in column if x != ""]
        low, high = min(clipped), max(clipped)
        assert found.tolist() == pytest.approx([0 if x == "" else (x - low) / (high - low) for x in column], 1e-7, 1e-6)


def test_default_recipe_agrees_with_plain_python(criteo, tmp_path):
    rows, log = criteo
    columns, batch = list(zip(*rows, strict=True)), prepare(log, load_recipe("criteo", 5), tmp_path).batch
    assert batch.sparse.tolist() == oracle_ids(columns[14:], 5)[0]
    for found, column in zip(batch.dense.T, columns[1:14], strict=True):
        logs = [math.copysign(math.log1p(abs(x or 0)), x or 0) for x in column]
        mean, spread = statistics.fmean(logs), statistics.pstdev(logs)
        assert found.tolist() == pytest.approx([(x - mean) / spread for x in logs], abs=1e-6)
    assert all(np.float32(f"{value:.6f}") == value for value in batch.dense.flat)


def test_bars_recipe_agrees_with_plain_python(criteo, tmp_path):
    rows, log = criteo
    columns, batch = list(zip(*rows, strict=True)), prepare(log, load_recipe("criteo-bars"), tmp_path).batch
    buckets = [[str(int(math.log(x) ** 2) if x != "" and x > 2 else x or 0) for x in c] for c in columns[1:14]]
    assert (batch.dense.shape, batch.sparse.tolist()) == ((400, 0), oracle_ids(buckets + columns[14:], 10)[0])


def test_wide_and_deep_recipe_starts_at_one_and_ends_with_its_crosses(criteo, tmp_path):
    rows, log = criteo
    done, columns = prepare(log, load_recipe("criteo-wdl"), tmp_path), list(zip(*rows, strict=True))
    crosses = [[f"{row[at]}|{row[at + 1]}" if row[at] or row[at + 1] else "" for row in rows] for at in (14, 16)]
    assert done.batch.sparse.tolist() == oracle_ids(columns[14:] + crosses, 6, start=1)[0]
    later = read(save(tmp_path / "later", tabbed([[0, 1e9, -1e9, *rows[0][3:]]])), load_recipe("criteo-wdl"))
    assert done.encode(later.blocks).dense[0, :2].tolist() == [1, 0]


def test_crosses_cannot_collide(tmp_path):
    recipe = recipe_of(
        "min_count = 1\ncategories = [{fields = ['a', 'b', 'c']}]\ncrosses = [{fields = ['a', 'b', 'c']}]"
    )
    values = ["", "|", "\\", "x", "x|", "\\|", "x\\"]
    rows = [(a, b, c, 0) for a in values for b in values for c in values]
    ids = prepare(save(tmp_path / "log", tabbed(["abcz", *rows])), recipe, tmp_path).batch.sparse[:, 3]
    assert len(set(ids)) == len(rows)


@pytest.mark.parametrize("transform", ["none", "log", "standard", "log-standard", "min-max", "log-min-max"])
def test_dense_values_are_finite_and_no_column_vanishes(transform, tmp_path):
    recipe = recipe_of(f"numbers = [{{fields = ['wild', 'constant', 'empty', 'tiny'], transform = '{transform}'}}]")
    rows = [(wild, 7, "", tiny) for wild, tiny in zip((-3, "NaN", "1e39", 3e38), (0, 0, 5e-324, 0), strict=True)]
    done = prepare(save(tmp_path / "log", tabbed([recipe.inputs, *rows])), recipe, tmp_path)
    later = read(save(tmp_path / "later", tabbed([recipe.inputs, [-3e38] * 4])), recipe)
    dense = done.encode(done.blocks + later.blocks).dense
    assert dense.shape == (5, 4)
    assert np.isfinite(dense).all()
    assert [(field.missing, field.unreadable) for field in done.fields.values()] == [(1, 1), (0, 0), (4, 0), (0, 0)]


def test_missing_rare_and_zero_differ_and_counts_add_up(tmp_path):
    done = prepare(column_log(tmp_path / "log", ["a", "a", "b", "", "00000000", "00000000"]), SMALL, tmp_path)
    assert done.batch.sparse[:, 0].tolist() == [3, 3, 1, 0, 2, 2]
    assert [(row["value"], row["count"]) for row in done.vocabulary] == [("", 1), (None, 1), ("00000000", 2), ("a", 2)]
    assert done.fields["c"].coverage == pytest.approx(4 / 6)


def test_ids_and_scaling_do_not_depend_on_the_cuts(criteo, tmp_path):
    one, many = (prepare(criteo[1], load_recipe("criteo", 2), tmp_path, piece_bytes=size) for size in (10**6, 19_000))
    assert one.version.manifest == many.version.manifest


def test_rows_outside_the_mask_are_not_counted(tmp_path):
    (block,) = read(column_log(tmp_path / "log", ["a", "", "held", ""], [1, 1, 99, ""]), SMALL).blocks
    train = np.array([True, True, False, False])
    values, counts = block.counts("c", train)
    assert (values.to_pylist(), counts.tolist()) == (["a"], [1])
    assert Totals.of(block, SMALL, train) == Totals.of(block.filter(train), SMALL)


def fitted(recipe, *parts):
    tables = (pa.record_batch({"number:n": pa.array(part, pa.float64())}) for part in parts)
    return sum((Totals.of(Block(table), recipe) for table in tables), Totals()).fit(recipe)["n"]


STANDARD = recipe_of("numbers = [{fields = ['n'], transform = 'standard'}]")
QUARTILES = recipe_of("numbers = [{fields = ['n'], transform = 'quantiles', quantiles = 4}]")


@given(st.lists(st.floats(-1e38, 1e38), min_size=1), st.integers(0, 20))
def test_the_mean_is_exact_at_any_cut(values, at):
    assert fitted(STANDARD, values) == fitted(STANDARD, values[at:], values[:at])
    assert fitted(STANDARD, values)["shift"] == statistics.mean(values)


def test_a_small_spread_of_large_numbers_is_kept():
    assert fitted(STANDARD, [1e15, 1e15 + 2]) == {"shift": 1e15 + 1, "scale": 1}


def test_quantiles_are_even_and_bounded_and_ignore_the_cuts(monkeypatch):
    monkeypatch.setattr(summaries, "MAX_BINS", 512)
    values = np.append(np.random.default_rng(0).normal(1.7e9, 1e4, 20_000), [-5, 0])
    edges = fitted(QUARTILES, values)["edges"]
    assert edges == fitted(QUARTILES, *np.array_split(np.sort(values), 70))["edges"]
    assert [np.mean(values < edge) for edge in edges] == pytest.approx([0.25, 0.5, 0.75], abs=0.01)
    assert len(summaries.Histogram.of(values, np.ones(len(values), np.int64)).bins) <= 512


def test_lists_buckets_defaults_and_limits(tmp_path):
    recipe = recipe_of("""
        min_count = 1
        keys = ["top"]
        numbers = [{fields = ["n"], transform = "quantiles", quantiles = 2}]
        categories = [{fields = ["top"], max_values = 1, default = "x"}, {fields = ["hashed"], hash_buckets = 10}]
        lists = [{fields = ["tags"], separator = " "}]
    """)
    rows = [("n", "top", "hashed", "tags"), (1, "", "é", "b a  b"), (9, "x", "", ""), ("", "y", "é", "a b")]
    done = prepare(save(tmp_path / "log", tabbed(rows)), recipe, tmp_path)
    bucket = 7 + hash_values(pa.array(["é"]))[0] % 10
    assert done.batch.sparse.tolist() == [[1, 5, bucket], [2, 5, 6], [0, 4, bucket]]
    assert done.batch.lists[0].to_pylist() == [[19, 20, 19], [], [20, 19]]
    assert done.batch.keys[0].to_pylist() == ["", "x", "y"]
    assert [row["id"] for row in done.vocabulary] == list(range(21))


@given(st.lists(st.text(max_size=300), min_size=1, max_size=4))
def test_the_hash_is_the_documented_sum(values):
    prime = 2**31 - 1
    expected = [sum(b * pow(950_706_376, i % 256 + 1, prime) for i, b in enumerate(v.encode())) % prime for v in values]
    assert hash_values(pa.array(["skipped", *values])[1:]).tolist() == expected


def test_the_hash_spreads_consecutive_ids():
    for buckets in (100, 1024):
        counts = np.bincount(hash_values(pa.array(range(100 * buckets)).cast(pa.string())) % buckets, minlength=buckets)
        assert counts.std() < 15  # 10 at random


def test_a_few_values_are_found_in_a_large_vocabulary(tmp_path):
    done = prepare(column_log(tmp_path / "log", [f"é{n}" for n in range(50)] * 2), SMALL, tmp_path)
    (block,) = read(column_log(tmp_path / "later", ["é0", "a", "ü", "é9", ""]), SMALL).blocks
    assert done.encode([block]).sparse[:, 0].tolist() == [2, 1, 1, 51, 0]


def test_a_child_keeps_old_ids_and_appends_new_ones(tmp_path):
    recipe = replace(SMALL, lists=recipe_of("lists = [{fields = ['t']}]").lists, columns=("y", "n", "c", "t"))

    def day(name, values, parent=None):
        log = save(tmp_path / f"{name}.tsv", tabbed((0, len(name) * i, c, "t") for i, c in enumerate(values)))
        return prepare(log, recipe, tmp_path / name, parent)

    first = day("first", "aaabbcd")
    second = day("second", "bbbbcee", first)
    assert [(row["value"], row["count"]) for row in second.vocabulary] == [
        *[("", 0), (None, 1), ("a", 3), ("b", 6)],
        *[("", 0), (None, 0), ("t", 14)],
        *[("c", 2), ("e", 2)],
    ]
    assert (second.fields["c"].ranges, second.fields["c"].rare) == (((0, 4), (7, 9)), 0)
    assert second.encode(first.blocks).dense.tolist() == first.batch.dense.tolist()
    third = day("third", "ab", second)
    encodings = [done.version.manifest.encoding for done in (first, second, third)]
    assert [a == b for a, b in pairwise(encodings)] == [False, True]


def test_the_encoding_follows_ids_and_scaling_but_not_counts(tmp_path):
    def encoding(values, number=1):
        log = column_log(tmp_path / "log", values, [number] * len(values))
        return prepare(log, SMALL, tmp_path).version.manifest.encoding

    assert encoding("aabb") == encoding("aaabbz")
    assert len({encoding("aabb"), encoding("aabbb"), encoding("aacc"), encoding("aabb", 2)}) == 4


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("labels = ['y']\nnumbers = [{fields = ['y']}]", "the label 'y' is also a field"),
        ("categories = [{fields = ['c'], min_cuont = 2}]", "did you mean 'min_count'"),
        ("categories = [{fields = ['c1..c3', 'c2']}]", "'c2' is listed 2 times"),
        ("categories = [{fields = ['c1..c999999999']}]", "at most 10,000"),
        ("categories = [{fields = ['c'], hash_buckets = 9, min_count = 2}]", "hash_buckets excludes"),
        ("numbers = [{fields = ['n'], transform = 'quantiles'}]", "set quantiles"),
        ("numbers = [{fields = ['n', 'm']}]\ncrosses = [{fields = ['n', 'm']}]", "'n' is crossed"),
        ("columns = ['a']\nnumbers = [{fields = ['n']}]", "columns lacks n"),
        ("labels = ['y']", "needs a field"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(toml, cause):
    with pytest.raises(UsageError, match=cause):
        recipe_of(toml)


def test_an_empty_list_counts_as_one_missing_item(tmp_path):
    recipe = recipe_of('labels = ["click"]\nmin_count = 2\n[[lists]]\nfields = ["tags"]\nseparator = "|"')
    log = save(tmp_path / "log.csv", "click,tags\n1,a|b\n0,\n0,a\n1,\n")
    totals = Totals.of(read(log, recipe).blocks[0], recipe, np.array([True, True, True, False]))
    assert (totals.values["tags"], totals.missing["tags"]) == (4, 1)
