"""Writes a tiny generated store and run with this release, for every later release to open.

Run `python -m tests.released.keep FOLDER` when a layout version changes, and copy FOLDER to tests/released/layout-N.
What is there already is never rewritten. Manifests record their logs' paths, so choose a FOLDER that can be published.
"""

import json
import shutil
import sys
from pathlib import Path

import ctrmill

SETTINGS = {"width": 2, "hidden": [4], "batch_norm": True, "table_l2": 1e-3, "batch_size": 32, "tensorboard": False}


def main(folder: Path) -> None:
    days = ctrmill.synth(rows=200, kind="funnel", days=3, out=folder / "days").files
    first = ctrmill.prepare(days[0], out=folder / "data", recipe="funnel", min_count=2)
    second = ctrmill.prepare(days[1], out=folder / "data", parent=first.path, format="parquet")
    for format in ("ofrecord", "text"):
        ctrmill.convert(first.path, folder / format, format=format)
    versions = [first.path, second.path]
    ctrmill.fit(versions, out=folder / "run", set=SETTINGS, max_steps=12, towers=2, shard_tables=True)
    ctrmill.rank(folder / "run", method=["weight"])
    logloss = ctrmill.evaluate(folder / "run").logloss
    ctrmill.predict(folder / "run", days[2], out=folder / "scores.csv")
    (folder / "run" / "report.html").unlink()

    later = Path(shutil.copytree(folder, folder.with_name(folder.name + "-later")))
    third = ctrmill.prepare(days[2], out=later / "data", parent=second.path)
    resumed = ctrmill.fit(versions, out=later / "run", resume=True, max_steps=15)
    shutil.rmtree(later)
    expected = {"versions": [first.version, second.version], "logloss": logloss}
    expected |= {"third_day_ids": third.ids, "resumed_logloss": resumed.valid.logloss}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
