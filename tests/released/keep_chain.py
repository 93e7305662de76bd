"""Writes what 0.3.0 added: `enrich`'s state, a server's journal, the default model, lists, classes and retrieval.

Run `python -m tests.released.keep_chain FOLDER` with the release to be kept, and copy FOLDER.zip to
tests/released/chain-N.zip. Choose a FOLDER whose path can be published.
"""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pyarrow as pa

import ctrmill
from ctrmill.etl.enrich.live.store import now
from ctrmill.formats.logs.decoding.json_values import columns_of
from ctrmill.jobs.server.running import open_store
from tests.released import keep_enriched
from tests.support import baskets, searches

JOB = keep_enriched.JOB.replace('model = "lr"', "set = {hidden_units = [4], embedding_dim = 2}")
LISTWISE = {"loss": "listwise", "hidden_units": [4], "embedding_dim": 2, "tensorboard": False}
SASREC = {"embedding_dim": 4, "history": 5, "blocks": 1, "batch_size": 100, "tensorboard": False}
LISTS = searches.RECIPE | {"classes": ["site"], "categories": []}
EVENT = {"request": "live", "time": "2024-01-03T00:00:01Z", "user": "691ffa2f", "item": "74e55b9c"}


def live_features(folder):
    return open_store(str(folder / "spec.toml"), str(folder / "state"), None)


def answers(folder):
    """What a release makes of the stored files. It changes them."""
    found = {}
    for name in ("covisit", "sasrec"):
        best = ctrmill.recommend(folder / name, folder / "events.csv", top=1)
        found[name] = best["score"].to_pylist()[:20]
    scores = ctrmill.predict(folder / "lists", folder / "searches.csv")[:20]
    found |= {
        f"lists.{each.name}": scores[each.name].to_pylist() for each in scores.schema if each.type == pa.float32()
    }
    resumed = ctrmill.fit(folder / "searches", out=folder / "lists", resume=True, max_steps=8)
    found["resumed"] = resumed.valid.logloss
    later = EVENT | {"request": "later", "time": "2024-01-03T06:00:00Z"}  # whose counts include the journal's event
    features = live_features(folder).current().values(columns_of([later]), (), now(), everything=True)
    found["features"] = {name: str(own[0]) for name, own in features.items() if "time" not in name}
    return found | {"night": keep_enriched.next_night(folder)}


def main(folder):
    ctrmill.synth(rows=1800, days=3, kind="events", out=folder)
    for table in ("impressions", "clicks"):
        (folder / "later" / table).mkdir(parents=True)
        shutil.move(folder / table / keep_enriched.LAST_DAY, folder / "later" / table)
    (folder / "job.toml").write_text(JOB)
    ctrmill.daily(folder / "job.toml")
    ctrmill.enrich(folder / "impressions", spec=folder / "spec.toml", state=folder / "state", out=folder / "enriched")
    shutil.rmtree(folder / "enriched")
    live_features(folder).add(None, [EVENT], columns_of([EVENT]))

    data = ctrmill.prepare(
        searches.saved(searches.searches(40), folder / "searches.csv"), recipe=LISTS, out=folder / "searches"
    )
    ctrmill.fit(data.path, out=folder / "lists", max_steps=5, set=LISTWISE)
    events = baskets.save(folder / "events.csv", baskets.draw(60))
    data = ctrmill.prepare(events, recipe="sequences", split_by="last-events", out=folder / "events")
    ctrmill.fit(data.path, out=folder / "covisit", model="covisit")
    ctrmill.fit(data.path, out=folder / "sasrec", model="sasrec", set=SASREC, max_steps=3)
    shutil.make_archive(folder, "zip", folder)
    with zipfile.ZipFile(folder.with_suffix(".zip"), "a") as archive:
        archive.writestr("expected.json", json.dumps(answers(folder), indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
