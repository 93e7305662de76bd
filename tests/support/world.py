from functools import cache

import pytest

import ctrmill
from ctrmill.formats.store.versions import open_version
from tests.support import shop


class World:
    """One day of the shop, prepared in the log's order, and the runs that tests ask for."""

    def __init__(self, folder):
        self.folder, self.rows = folder, shop.table(2000)
        self.log = shop.write(folder / "day.csv", self.rows)
        (folder / "recipe.toml").write_text(shop.RECIPE, encoding="utf-8")
        self.data = self.prepare(self.log, recipe=folder / "recipe.toml")
        self.later = shop.write(folder / "later.csv", shop.table(1500, seed=1))
        self.run = cache(self._run)

    def prepare(self, log, **flags):
        return ctrmill.prepare(log, out=self.folder / "store", split="1,0,0", shuffle=False, parts=1, **flags).path

    def _run(self, model="deepfm", drop=(), towers=None, **settings):
        from ctrmill.train.runs.plan import TrainRequest
        from ctrmill.train.training import train

        small = {key: value for key, value in shop.SMALL.items() if key not in UNUSED.get(model, ())}
        out = self.folder / f"run-{self.run.cache_info().misses}"
        request = TrainRequest(
            versions=[open_version(self.data)],
            out=out,
            model=model,
            overrides=small | settings,
            drop=drop,
            towers=towers,
            shard_tables=bool(towers),
        )
        return train(request).run.folder.path


UNUSED = {"lr": ("embedding_dim", "hidden_units"), "fm": ("hidden_units",)}


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("shop"))
