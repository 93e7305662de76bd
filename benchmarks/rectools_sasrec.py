"""Prints how many events a second RecTools' SASRec trains on. It runs in an environment of its own: `make rectools`.

It reads only each user's last 201 events, so only those are counted. Its first epoch, with the set-up, is not timed.
"""

import sys
import time

import pandas as pd
from pytorch_lightning import Trainer
from rectools.dataset import Dataset
from rectools.models import SASRecModel

LENGTH = 200


def trainer() -> Trainer:
    return Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)


events = pd.read_csv(sys.argv[1]).sort_values("time", kind="stable")
events = events[events.groupby("user").cumcount(ascending=False) >= 2]
table = pd.DataFrame({"user_id": events.user, "item_id": events.item, "weight": 1.0})
table["datetime"] = pd.to_datetime(range(len(table)), unit="s")
sizes = {"n_blocks": 2, "n_heads": 2, "n_factors": 64, "session_max_len": LENGTH}
model, dataset = SASRecModel(loss="softmax", get_trainer_func=trainer, **sizes), Dataset.construct(table)
model.fit(dataset)
start = time.perf_counter()
model.fit_partial(dataset, min_epochs=1, max_epochs=1)
print((events.groupby("user").size() - 1).clip(upper=LENGTH).sum() / (time.perf_counter() - start))
