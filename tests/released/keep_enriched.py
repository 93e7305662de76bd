"""Writes a nightly job that uses `enrich`, after two of its three days.

Run `python -m tests.released.keep_enriched FOLDER` with the release to be kept, and copy FOLDER.zip to
tests/released/enriched-N.zip. Choose a FOLDER whose path can be published.
"""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import ctrmill

JOB = """
logs = "impressions"
out = "nightly"
enrich = {spec = "spec.toml"}
prepare = {recipe = "recipe.toml"}
fit = {model = "lr", epochs = 2, batch_size = 64, tensorboard = false}
"""
LAST_DAY = "day_002.csv"
NIGHT_KEYS = "status", "rows", "click_rate", "ids", "served_auc", "export"


def next_night(folder):
    for table in ("impressions", "clicks"):
        shutil.copy(folder / "later" / table / LAST_DAY, folder / table)
    (night,) = ctrmill.daily(folder / "job.toml").nights
    return {key: getattr(night, key) for key in NIGHT_KEYS}


def main(folder):
    ctrmill.synth(rows=1800, days=3, kind="events", out=folder)
    for table in ("impressions", "clicks"):
        (folder / "later" / table).mkdir(parents=True)
        shutil.move(folder / table / LAST_DAY, folder / "later" / table)
    (folder / "job.toml").write_text(JOB)
    ctrmill.daily(folder / "job.toml")
    shutil.make_archive(folder, "zip", folder)

    # What this release makes of the archived files, and later ones must too.
    with zipfile.ZipFile(folder.with_suffix(".zip"), "a") as archive:
        archive.writestr("expected.json", json.dumps({"night": next_night(folder)}, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
