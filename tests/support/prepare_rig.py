"""A small log whose rows carry their own numbers, and ways to look into the versions made from it."""

import hashlib
import random
from pathlib import Path

import pyarrow.parquet as pq

import ctrmill
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.store.manifest import SPLITS
from ctrmill.formats.store.versions import open_version

RECIPE = """
columns = ["row", "y", "n", "c", "tags", "w"]
labels = ["y"]
keys = ["row"]
weight = "w"
min_count = 3
numbers = [{fields = ["n"]}]
categories = [{fields = ["c"]}]
lists = [{fields = ["tags"]}]
"""


def line(row, y=0, n=1, c="a", tags="", w=1):
    return f"{row}\t{y}\t{n}\t{c}\t{tags}\t{w}\n"


def lines(count, first=0, click_rate=0.3):
    """Long-tailed values with many ties, some of them beyond ASCII, and lists of any length."""
    dice = random.Random(first)

    def value():
        return "" if dice.random() < 0.1 else dice.choice("vé字") + tail()

    def tail():
        return str(int(dice.paretovariate(0.5))) * dice.choice((1, 1, 9))

    return [
        line(
            row,
            int(dice.random() < click_rate),
            dice.choice(("", round(dice.gauss(5, 50), 3))),
            value(),
            "|".join(tail() for _ in range(dice.randrange(4))),
            dice.choice((1, 0.5)),
        )
        for row in range(first, first + count)
    ]


def save(path, content):
    path.write_text("".join(content), encoding="utf-8")
    return path


def prepare(folder, logs, **flags):
    """Prepares into `folder`/store, by `RECIPE` unless told otherwise."""
    if not flags.keys() & {"recipe", "parent", "vocabulary"}:
        flags["recipe"] = save(folder / "recipe.toml", RECIPE)
    return open_version(ctrmill.prepare(logs, out=flags.pop("out", folder / "store"), **flags).path)


def read(version, split):
    return Batch.concat([batch for part in version.manifest.splits[split].parts for batch in version.read(part)])


def numbers(version, split):
    """The numbers that a split's rows carry, in order."""
    return [int(key) for key in read(version, split).keys[0].to_pylist()] if version.manifest.splits[split].rows else []


def vocabulary(version, field="c"):
    """Each value's id and count."""
    rows = pq.read_table(Path(version.path, "vocabulary.parquet")).to_pylist()
    return {row["value"]: (row["id"], row["count"]) for row in rows if row["field"] == field and row["value"]}


def counts(version, field="c"):
    rows = pq.read_table(Path(version.path, "counts")).to_pylist()
    return {row["value"]: row["count"] for row in rows if row["field"] == field}


def summary(version, field="c"):
    return next(each for each in version.manifest.fields if each.name == field)


def digests(folder):
    """Every file that is not hidden, by its path from `folder`."""
    found = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in found}


def stored(version):
    """The digests of the parts and the vocabulary."""
    return {name: each for name, each in digests(version.path).items() if name.startswith((*SPLITS, "vocabulary"))}
