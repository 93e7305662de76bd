"""Writes what release 0.2.0 added: its kinds of field, its architectures, a search, and a nightly job's folder.

Run `python -m tests.released.keep_jobs FOLDER` with the release to be kept, and copy FOLDER.zip to
tests/released/jobs-N.zip. Choose a FOLDER whose path can be published.
"""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np

import ctrmill

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_model.py"
RECIPE = """
labels = ["click", "buy"]
label_values = {buy = ["f", "t"]}
targets = ["watch"]
optional = ["watch"]
missing = ["NULL"]
keys = ["user"]
time = "when"
min_count = 2
numbers = [{fields = ["price"]}]
categories = [{fields = ["user", "item"]}, {fields = ["slot"], ids = 4}]
lists = [{fields = ["history"], shares = "item", max_items = 3}]
times = [{fields = ["when"], format = "seconds", zone = "Europe/Paris", parts = ["weekday"]}]
vectors = [{fields = ["title"]}]
"""
JOB = """
logs = "days"
out = "nightly"
prepare = {recipe = "recipe.toml", forget_after = 1}
fit = {model = "lr", epochs = 1, batch_size = 32, tensorboard = false}
"""
COMMON = {"batch_size": 32, "learning_rate": 0.02, "validate_every": 10, "tensorboard": False}
DEEP = COMMON | {"embedding_dim": 4, "hidden_units": [4]}
HEADS = DEEP | {"head_units": [2]}
SHARDED = {"towers": 2, "shard_tables": True}
MODELS = {  # by architecture: its settings and flags
    "finalmlp": (DEEP | {"second_hidden_units": [2], "gate_units": [2], "fusion_heads": 2}, {}),
    "dlrm": (DEEP | {"bottom_units": [2], "embedding_dims": {"slot": 2}, "label": "watch"}, {}),
    "din": (DEEP | {"attention_units": [2], "table_dtype": "bfloat16"}, SHARDED),
    "shared-bottom": (HEADS, {}),
    "mmoe": (HEADS | {"experts": 2}, {}),
    "ple": (HEADS | {"shared_experts": 1}, {}),
    "kept-plugin": (COMMON | {"embedding_dim": 2, "units": 3}, {}),
}
SEARCH = {"model": "lr", "epochs": 1, "batch_size": 32, "set": {"tensorboard": False}}


def write_day(path, day):
    """Each day has new users and items, and loses some."""
    random = np.random.default_rng(day)
    lines = ["when,click,buy,watch,price,user,item,slot,history,title"]
    for row in range(300):
        items = [f"i{random.integers(8) + 2 * day}" for _ in range(random.integers(1, 5))]
        slot = random.integers(4)
        click = random.random() < 0.1 + 0.25 * slot
        cells = [1_704_067_200 + 86_400 * day + 280 * row, int(click), "ft"[int(click and random.random() < 0.4)]]
        cells += [f"{random.lognormal(3):.1f}" if click else "", f"{random.lognormal():.2f}"]
        cells += ["NULL" if random.random() < 0.1 else f"u{random.integers(10) + 3 * day}", items[0], slot]
        cells += ["|".join(items[1:]), " ".join(f"{each:.2f}" for each in random.normal(size=2))]
        lines.append(",".join(map(str, cells)))
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


def prepare_both(folder, out):
    """A version that is split by time, and its child, which has forgotten some of its values."""
    flags = {"recipe": folder / "recipe.toml", "split_by": "time", "forget_after": 1}
    first = ctrmill.prepare(folder / "days" / "day_0.csv", out=out, **flags)
    return first, ctrmill.prepare(folder / "days" / "day_1.csv", out=out, parent=first.path)


def next_night(folder):
    shutil.copy(folder / "day_2.csv", folder / "days")
    return ctrmill.daily(folder / "job.toml")


def main(folder):
    folder.mkdir(parents=True)
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "job.toml").write_text(JOB)
    plugin = folder / "plugin.py"
    plugin.write_text(EXAMPLE.read_text().replace('@register("example")', '@register("kept-plugin")'))
    for day, name in enumerate(("days/day_0.csv", "days/day_1.csv", "day_2.csv")):
        write_day(folder / name, day)
    first, second = prepare_both(folder, folder / "store")
    for name, (settings, flags) in MODELS.items():
        run = ctrmill.fit(
            second.path, out=folder / name, model=name, set=settings, max_steps=10, plugin=plugin, **flags
        )
        ctrmill.predict(run.path, folder / "day_2.csv", out=folder / f"{name}.parquet")
    ctrmill.fit(second.path, out=folder / "warm", warm_start=folder / "ple", max_steps=3)
    auc = ctrmill.evaluate(folder / "warm", by="user", gauc="user").auc
    (folder / "warm" / "report.html").unlink()
    ctrmill.tune(second.path, out=folder / "search", trials=2, **SEARCH)
    ctrmill.daily(folder / "job.toml")
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    shutil.make_archive(folder, "zip", folder)

    # What this release makes of the archived files, and later ones must too.
    resumed = {name: ctrmill.fit(second.path, out=folder / name, resume=True, max_steps=14).valid for name in MODELS}
    (night,) = next_night(folder).nights
    expected = {"versions": [first.version, second.version], "auc": auc}
    expected["resumed"] = {name: found.rmse or found.logloss for name, found in resumed.items()}
    expected["night"] = {key: getattr(night, key) for key in ("status", "version", "ids", "served_auc", "export")}
    with zipfile.ZipFile(folder.with_suffix(".zip"), "a") as archive:
        archive.writestr("expected.json", json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
