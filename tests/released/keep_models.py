"""Writes generated stores with every transform, and a run of every architecture, for every later release to open.

Run `python tests/released/keep_models.py FOLDER` with the release to be kept, and copy FOLDER.zip to
tests/released/models-N.zip. It uses only the API of the first release. Choose a FOLDER whose path can be published.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

import ctrmill

RECIPE = """
labels = ["click", "buy"]
keys = ["user"]
weight = "weight"
min_count = 2
numbers = [
    {fields = ["n0"], transform = "none"},
    {fields = ["n1"], transform = "log", default = 1},
    {fields = ["n2"], transform = "standard"},
    {fields = ["n3"], transform = "log-standard", default = 0},
    {fields = ["n4"], transform = "min-max", fit_max = [4], clamp = true},
    {fields = ["n5"], transform = "log-min-max"},
    {fields = ["n6"], transform = "log-squared", min_count = 3},
    {fields = ["n7"], transform = "quantiles", quantiles = 4},
]
categories = [
    {fields = ["user", "item"]},
    {fields = ["site"], default = "other", max_values = 5},
    {fields = ["query"], hash_buckets = 7},
]
lists = [{fields = ["tags"], max_items = 3}, {fields = ["words"], separator = ";", hash_buckets = 5}]
crosses = [{fields = ["site", "n6"]}, {fields = ["user", "item"], name = "pair", hash_buckets = 11}]
"""
COMMON = {"batch_size": 32, "rate": 0.02, "validate_every": 10, "tensorboard": False}
DEEP = {"width": 3, "hidden": [5, 4]}
MODELS = {  # by run: its preset, settings and flags
    "lr": ("lr", {"optimizer": "sgd"}, {}),
    "fm": ("fm", {"width": 3, "optimizer": "adagrad"}, {}),
    "deepfm": ("deepfm", DEEP | {"batch_norm": True, "table_l2": 1e-3}, {"towers": 2, "shard_tables": True}),
    "wide-deep": ("wide-deep", DEEP | {"dropout": 0.0, "table_l2": 1e-3}, {"towers": 3, "shard_tables": True}),
    "dcnv2": ("dcnv2", DEEP | {"cross_layers": 2, "optimizer": "rowwise-adagrad", "clip_norm": 1.0}, {}),
    "esmm": ("esmm", DEEP, {}),
}
FORMATS = ("tfrecord", "ofrecord", "text", "parquet")


def write_log(path, seed):
    random = np.random.default_rng(seed)

    def word(stem, count):
        return "" if random.random() < 0.1 else f"{stem}{random.zipf(1.5) % count + seed}"

    lines = ["click,buy,weight,n0,n1,n2,n3,n4,n5,n6,n7,user,item,site,query,tags,words"]
    for _ in range(160):
        numbers = random.lognormal(0.5, 1, 8).round(2) - 0.5
        click = random.random() < 0.2 + 0.5 * (numbers[0] > 1)
        cells = [int(click), int(click and random.random() < 0.4), random.integers(1, 3)]
        cells += ["" if random.random() < 0.1 else f"{number:.2f}" for number in numbers]
        cells += [word(stem, 12) for stem in "uisq"]
        cells += [mark.join(word("t", 9) for _ in range(random.integers(5))) for mark in "|;"]
        lines.append(",".join(map(str, cells)))
    path.write_text("\n".join(lines) + "\n")


def prepare_all(folder, out):
    """Each store's name, and the version that is prepared into it from the logs in `folder`."""
    recipe, first = folder / "recipe.toml", folder / "day_0.csv"
    made = {name: ctrmill.prepare(first, out=out / name, recipe=recipe, format=name, parts=2) for name in FORMATS}
    made["child"] = ctrmill.prepare(folder / "day_1.csv", out=out / "child", parent=made["tfrecord"].path)
    made["sampled"] = ctrmill.prepare(first, out=out / "sampled", recipe=recipe, negative_rate=0.5, decimal="point")
    made["words"] = ctrmill.prepare(folder / "text.txt", out=out / "words", recipe="text", min_count=1)
    return made


def main(folder):
    folder.mkdir(parents=True)
    (folder / "recipe.toml").write_text(RECIPE)
    for day in range(3):
        write_log(folder / f"day_{day}.csv", day)
    sentences = np.random.default_rng(0).zipf(1.4, (60, 8)) % 20
    (folder / "text.txt").write_text("".join(" ".join(f"w{word}" for word in row) + "\n" for row in sentences))
    made = prepare_all(folder, folder)
    data = dict.fromkeys([*MODELS, "slim-deepfm", "slim-wide-deep"], "tfrecord") | {"esmm": "sampled"}
    for name, (model, settings, flags) in MODELS.items():
        ctrmill.fit(made[data[name]].path, out=folder / name, model=model, set=COMMON | settings, max_steps=10, **flags)
    for name in ("deepfm", "wide-deep"):
        ctrmill.slim(folder / name, out=folder / f"slim-{name}", keep=11, method="weight", max_steps=3)
    words = {"width": 4, "batch_size": 64, "subsample": 0, "tensorboard": False}
    ctrmill.fit(made["words"].path, out=folder / "word2vec", model="word2vec", set=words, max_steps=10)

    later, runs = Path(shutil.copytree(folder, folder.with_name(folder.name + "-later"))), {}
    for name, store in data.items():
        ctrmill.predict(folder / name, folder / "day_2.csv", out=folder / f"{name}.parquet")
        grown = made["sampled" if name == "esmm" else "child"].path
        warm = ctrmill.fit(grown, out=later / f"warm-{name}", warm_start=later / name, max_steps=3)
        resumed = ctrmill.fit(made[store].path, out=later / name, resume=True, max_steps=14)
        runs[name] = {"data": store, "warm_logloss": warm.valid.logloss, "resumed_logloss": resumed.valid.logloss}
    cosines = {}
    for key, steps in (("stored", 10), ("resumed", 14)):
        ctrmill.fit(made["words"].path, out=later / "word2vec", resume=True, max_steps=steps)
        cosines[key] = {each.token: each.cosine for each in ctrmill.similar(later / "word2vec", "w1").neighbours}
    shutil.rmtree(later)
    versions = {name: each.version for name, each in made.items()}
    expected = {"pyarrow": pa.__version__, "versions": versions, "runs": runs, "cosines": cosines}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.make_archive(folder, "zip", folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
